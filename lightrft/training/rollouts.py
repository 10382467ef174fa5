"""Which weights sample which step: the newest, unless `rollout.sync_every` or `rollout.overlap` asks for older ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch

from lightrft import ranks
from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.data.order import derive_seed, group_seeds
from lightrft.rollout.engine import Engine
from lightrft.training.learner import Learner
from lightrft.training.stopwatch import Stopwatch
from lightrft.types import Group, Prompt, by_state, completions_of

_PROBE_TOKENS = 16


@dataclass
class Batch:
    groups: list[Group]  # this rank's
    staleness: int  # steps trained since the weights that sampled it
    probe_gap: float | None  # for a stale batch, the gap of a small fresh sample, if the engine was synced just now


class Rollouts:
    """Each rank samples its own share of the rows."""

    def __init__(self, config: Config, dataset: Dataset, learner: Learner, engine: Engine, steps: int) -> None:
        self.config, self.dataset, self.engine, self.steps = config, dataset, engine, steps
        self.policy, self.optimizer = learner.policy, learner.optimizer
        self.synced: int | None = None  # the steps that the engine's weights have been trained
        self.started: dict[int, tuple[int, Callable[[], list[Group]]]] = {}  # by step: `synced` then, and its groups

    def take(self, step: int, timed: Stopwatch) -> Batch:
        if step not in self.started:
            self._start(step, step - 1, timed)
        with timed("sample"):
            version, wait = self.started.pop(step)
            batch = Batch(wait(), step - 1 - version, None)
        following = self._window(step).stop
        if self.config.rollout.overlap and following <= self.steps and following not in self.started:
            if batch.staleness:
                with timed("sync"):
                    batch.probe_gap = self.probe(batch.groups[0].prompt, step - 1)
            self._start(following, step - 1, timed)
        self.engine.sleep()
        return batch

    def refill(self, step: int, attempt: int, timed: Stopwatch) -> list[Group]:
        """One more batch for `step`, from the newest weights. Its rows have an order of their own, so that no
        later step depends on how many refills there were."""
        number = (step - 1) * self.config.algorithm.max_refills + attempt
        with self.current(step - 1, timed) as engine:
            wait = self._begin(engine, number, derive_seed(self.config.train.seed, "refill"), timed)
            with timed("sample"):
                groups = wait()
        self.engine.sleep()
        return groups

    @contextmanager
    def current(self, trained: int, timed: Stopwatch | None = None) -> Iterator[Engine]:
        """The engine, with the weights that the policy has now, after `trained` steps."""
        with ExitStack() as held:
            with timed("sync") if timed else nullcontext():
                if self.synced != trained:
                    for _, wait in self.started.values():  # what is under way ends on the weights that it began with
                        wait()
                    self.engine.sync()
                    self.synced = trained
                if not self.engine.has_own_weights:
                    held.enter_context(self.optimizer.gathered())
            yield self.engine

    @torch.no_grad()
    def probe(self, prompt: Prompt, trained: int) -> float:
        """The widest log-prob gap, among the ranks, of a few tokens that are sampled now."""
        rollout = self.config.rollout
        short = rollout.model_copy(update={"samples": 2, "max_new_tokens": min(_PROBE_TOKENS, rollout.max_new_tokens)})
        with self.current(trained) as engine:
            groups = by_state(engine.sample([prompt], [derive_seed("probe", trained)], short))
        self.engine.sleep()
        sampled = torch.tensor([value for own in completions_of(groups) for value in own.logprobs])
        scored = self.optimizer.forward(lambda: self.policy(groups, rollout.temperature).logprobs)
        return max(ranks.gather(float((scored.cpu() - sampled).abs().mean())))

    def _window(self, step: int) -> range:
        """`step` and the later ones that are sampled from the same weights."""
        return range(step, min(step + -step % self.config.rollout.sync_every, self.steps) + 1)

    def _start(self, first: int, trained: int, timed: Stopwatch) -> None:
        """A whole window at once, so that no engine has to keep old weights, and evaluation may sync at any time."""
        with self.current(trained, timed) as engine:
            for step in self._window(first):
                self.started[step] = trained, cache(self._begin(engine, step, self.config.train.seed, timed))

    def _begin(self, engine: Engine, number: int, seed: int, timed: Stopwatch) -> Callable[[], list[Group]]:
        rollout = self.config.rollout
        with timed("data"):
            rows, upcoming = (self.dataset.rows_for_step(own, rollout.prompts, seed) for own in (number, number + 1))
            is_step = seed == self.config.train.seed  # whether another refill follows is not known
            prompts = self.dataset.prompts(ranks.own(rows), ranks.own(upcoming) if is_step else ())
        with timed("sample"):
            return engine.start(prompts, ranks.own(group_seeds(rows, number, seed)), rollout)
