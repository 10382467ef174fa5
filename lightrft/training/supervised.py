"""Training on given replies, on the same packs: what `sft` and `reward-model` share."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from lightrft import ranks
from lightrft.config import Config
from lightrft.console import warn
from lightrft.data.dataset import Dataset, Rows
from lightrft.data.findings import accept
from lightrft.errors import UserError
from lightrft.models.families.base import Family
from lightrft.models.packing import Pack
from lightrft.training.batches import balance, is_filler, own_packs, shared
from lightrft.training.learner import load_learner
from lightrft.training.loop import run_training
from lightrft.training.memory import plan_run, workload_of
from lightrft.training.memory.retry import retrying_passes
from lightrft.training.parallel import start_ranks
from lightrft.training.preflight import open_inputs, revalidated, survey_for_replies
from lightrft.training.run_folder import RunFolder
from lightrft.training.trainer import Metrics, Trainer
from lightrft.types import Completion, Group, Prompt, completions_of


class SupervisedTrainer(Trainer):
    command: str
    run: RunFolder
    is_scorer = False

    def __init__(self, config: Config, family: Family, dataset: Dataset, eval_set: Dataset | None) -> None:
        self.config, self.family, self.dataset, self.eval_set = config, family, dataset, eval_set

    def replies(self, dataset: Dataset, prompt: Prompt) -> list[Completion]:
        """Raises a `UserError` for a row that is unfit."""
        raise NotImplementedError

    def count(self, groups: list[Group]) -> int:
        """What the loss is a mean over."""
        raise NotImplementedError

    def sums(self, pack: Pack) -> dict[str, Tensor]:
        """The pack's summed `loss`, and any other metric."""
        raise NotImplementedError

    def longest_reply(self, dataset: Dataset, prompt: Prompt) -> int:
        return max(len(reply.token_ids) for reply in self.replies(dataset, prompt))

    def budget(self, groups: list[Group]) -> int:
        return self.config.train.micro_batch_tokens

    def step(self, step: int) -> Metrics:
        size, seed = self.config.rollout.prompts, self.config.train.seed
        rows, upcoming = (self.dataset.rows_for_step(own, size, seed) for own in (step, step + 1))
        groups = self._groups(self.dataset, rows, upcoming)
        metrics = _means(self._pass(groups)) | self.learner.optimizer.step()
        self.run.log_samples(step, groups)
        return metrics | {"skipped_updates": int(not math.isfinite(metrics["grad_norm"]))}

    @torch.no_grad()
    def evaluate(self, step: int) -> Metrics:
        if self.eval_set is None:
            return {}
        rows, size = self.eval_set.usable, self.config.rollout.prompts
        totals: Counter[str] = Counter()
        for at in range(0, len(rows), size):
            totals.update(self._pass(self._groups(self.eval_set, rows[at : at + size])))
        return {name: value for name, value in _means(totals).items() if name != "tokens"}

    def _groups(self, dataset: Dataset, rows: Sequence[int], upcoming: Sequence[int] = ()) -> list[Group]:
        prompts = dataset.prompts(ranks.own(list(rows)), ranks.own(list(upcoming)))
        groups = shared([Group(prompt, self.replies(dataset, prompt)) for prompt in prompts])
        balance(groups, dataset)
        return groups

    def _pass(self, groups: list[Group]) -> Metrics:
        """The sums over all ranks. With gradients on, it also accumulates the mean loss's."""
        optimizer, count = self.learner.optimizer, self.count(groups)

        def attempt() -> Counter[str]:
            totals: Counter[str] = Counter()
            for pack in own_packs(groups, self.budget(groups), optimizer.in_step):
                sums = self.sums(pack)
                if torch.is_grad_enabled():
                    optimizer.backward(sums["loss"] * (not is_filler(pack)) / count)
                if not is_filler(pack):
                    totals.update({name: value.item() for name, value in sums.items()})
            return totals

        local_totals = retrying_passes(attempt, groups, self.learner, self.config.train)
        tokens = sum(len(reply.token_ids) for reply in completions_of(groups))
        return ranks.summed(local_totals) | {"count": count, "tokens": tokens}


def _means(sums: Metrics) -> Metrics:
    return {name: total / (1 if name == "tokens" else sums["count"]) for name, total in sums.items() if name != "count"}


def run_supervised(kind: type[SupervisedTrainer], config: Config, rows: Rows | None, eval_rows: Rows | None) -> Path:
    start_ranks(config := revalidated(config))
    if config.agent:
        raise UserError(f"{kind.command} reads rows of replies, not an agent's tasks. Set agent=null.")
    changed = config.model_dump(exclude_defaults=True, exclude={"rollout": {"prompts"}, "eval": {"every"}})
    parts = ("rewards", "reward_settings", "algorithm", "rollout", "eval")
    if unread := [f"{part}.{key}" for part in parts for key in changed.get(part, {})]:
        warn(f"{kind.command} samples nothing, so it does not read {', '.join(unread)}.")
    family, dataset, eval_set = open_inputs(config, rows, eval_rows)
    trainer = kind(config, family, dataset, eval_set)
    accept(*(found := survey_for_replies(kind.command, family, trainer.longest_reply, dataset, eval_set)))
    plan = plan_run(config, workload_of(kind.command, config, family, found))

    def loaded(run: RunFolder, steps: int) -> nullcontext[Trainer]:
        trainer.run, trainer.learner = run, load_learner(config, family, kind.is_scorer)
        return nullcontext(trainer)

    return run_training(config, dataset, {"command": kind.command}, plan, loaded)
