"""Reinforcement learning: prompts -> samples -> rewards -> advantages -> packs -> loss -> step."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lightrft.algorithms.algorithm import Algorithm
from lightrft.console import warn
from lightrft.data.dataset import Dataset
from lightrft.evaluation.sampling import evaluate
from lightrft.models.shards import whole
from lightrft.rewards.scoring import Rewards
from lightrft.rollout import add_text
from lightrft.training.batches import shared
from lightrft.training.checkpoint import read_state, read_tensors
from lightrft.training.experience import ExperienceMaker, rewards_of, summarize
from lightrft.training.guards import GapGuard
from lightrft.training.learner import Learner
from lightrft.training.optimizer import CRITIC, Named, load_weights_into
from lightrft.training.rollouts import Rollouts
from lightrft.training.run_folder import RunFolder
from lightrft.training.stopwatch import Stopwatch
from lightrft.training.trainer import Metrics, Trainer
from lightrft.training.update import update
from lightrft.types import Group, completions_of


class RLTrainer(Trainer):
    def __init__(
        self,
        learner: Learner,
        algorithm: Algorithm,
        rollouts: Rollouts,
        rewards: Rewards,
        run: RunFolder,
        eval_set: Dataset | None,
    ) -> None:
        self.learner, self.algorithm, self.rollouts, self.rewards = learner, algorithm, rollouts, rewards
        self.run, self.config, self.eval_set = run, run.config, eval_set
        self.experience = ExperienceMaker(self.config, algorithm, learner, rollouts.dataset)
        self.gap_guard = GapGuard(rollouts)

    def step(self, step: int) -> Metrics:
        timed, algorithm = Stopwatch(self.learner.policy.device), self.algorithm
        self.batch = batch = self.rollouts.take(step, timed)
        sampled, kept, filtering = self._fill(step, self._rewarded(batch.groups, timed), timed)
        metrics = self.learn(step, sampled, kept, timed)
        self.run.log_samples(step, kept or sampled)

        completions = completions_of(sampled)
        if algorithm.settings.kl.target and metrics["kl"] is not None:
            metrics["kl_coef"] = algorithm.kl_coef
            algorithm.adapt_kl(metrics["kl"], len(completions_of(kept)))
        if self.experience.reference and (every := algorithm.settings.kl.refresh_every) and step % every == 0:
            self.experience.reference.refresh()
        counts = {"tokens": sum(len(own.token_ids) for own in completions), "staleness": batch.staleness}
        probe = {} if batch.probe_gap is None else {"probe_gap": batch.probe_gap}
        return (
            self.rewards.summarize(completions)
            | summarize(sampled)
            | metrics
            | filtering
            | timed.phases
            | counts
            | probe
        )

    def learn(self, step: int, sampled: list[Group], kept: list[Group], timed: Stopwatch) -> Metrics:
        minibatches = self.experience.minibatches(kept, timed)
        with timed("update"):
            return update(self.learner, self.algorithm, minibatches, self.config)

    def _rewarded(self, own: list[Group], timed: Stopwatch) -> list[Group]:
        """Every rank's groups, with their text and rewards."""
        with timed("reward"):
            add_text(own, self.learner.policy)
            self.rewards.score(own, together=True)
            return shared(own)

    def _fill(self, step: int, sampled: list[Group], timed: Stopwatch) -> tuple[list[Group], list[Group], Metrics]:
        """Dynamic sampling: all that was sampled, the groups that train, and the counts."""
        if self.algorithm.preset.filter == "all":
            return sampled, sampled, {}
        wanted, most, refills = self.config.rollout.prompts, self.algorithm.settings.max_refills, 0
        kept = self._filtered(sampled)
        while len(kept) < wanted and refills < most:
            refills += 1
            more = self._rewarded(self.rollouts.refill(step, refills, timed), timed)
            sampled, kept = sampled + more, kept + self._filtered(more)
        if len(kept) < wanted and (most or not kept):
            warn(
                f"Step {step} trains on {len(kept)} of {wanted} groups: no more passed the filter in {1 + refills} "
                "batches. The rows may be too easy or too hard; algorithm.max_refills bounds the search."
            )
        counts = {"refills": refills, "filtered_groups": len(sampled) - len(kept), "groups": len(kept[:wanted])}
        return sampled, kept[:wanted], counts

    def _filtered(self, groups: list[Group]) -> list[Group]:
        return [own for own in groups if len(rewards := rewards_of(own.completions)) and self.algorithm.keeps(rewards)]

    def check(self, step: int, metrics: Metrics) -> None:
        self.gap_guard.check(metrics["logprob_gap"], self.batch, step)
        del self.batch  # its media would otherwise live through the next rollout

    def evaluate(self, step: int) -> Metrics:
        if self.eval_set is None:
            return {}
        with self.rollouts.current(step) as engine:
            metrics, answers = evaluate(self.eval_set, engine, self.learner.policy, self.rewards, self.config)
        engine.sleep()
        self.run.log_answers(step, answers)
        return metrics

    def stored(self) -> tuple[dict[str, Named], dict[str, Any]]:
        parts, _ = super().stored()
        moving = {"reference": self._reference_weights()} if self.algorithm.settings.kl.refresh_every else {}
        return parts | moving, {"kl_coef": self.algorithm.kl_coef}

    def _reference_weights(self) -> Named:
        assert self.experience.reference
        with self.experience.reference.active():
            yield from ((name, whole(weight)) for name, weight in self._policy_weights().items())

    def restore(self, checkpoint: Path) -> None:
        if self.experience.reference and self.algorithm.settings.kl.refresh_every:
            with self.experience.reference.active():
                load_weights_into(self._policy_weights(), read_tensors(checkpoint, "reference"))
        super().restore(checkpoint)
        self.algorithm.kl_coef = read_state(checkpoint)["kl_coef"]

    def _policy_weights(self) -> dict[str, Tensor]:
        return {name: own for name, own in self.learner.optimizer.weights.items() if not name.startswith(CRITIC)}
