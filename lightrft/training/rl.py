"""The RL trainer. `RLTrainer.step` is one step of GRPO, PPO or any other preset.

For one token of a completion:
- its mask is `Completion.action_mask`, set when it was sampled or appended. Only actions are scored.
- its position comes from `models/packing.py`, where each completion continues from the end of its prompt.
- its advantage comes from `ExperienceBuilder.make`, which gives its group's rewards to `Algorithm.compute_advantages`.
- its loss is `Algorithm.policy_loss` times its `loss_weight`, in `update.py`.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from lightrft.algorithms.advantages import is_mixed
from lightrft.algorithms.algorithm import Algorithm
from lightrft.data.dataset import Dataset
from lightrft.evaluation.cache import CachedEngine
from lightrft.evaluation.results import grading_of
from lightrft.evaluation.sampling import evaluate
from lightrft.models.checkpoints.shards import full_tensor
from lightrft.models.policy import Policy
from lightrft.rewards.manager import RewardManager
from lightrft.rollout import add_text
from lightrft.runs.checkpoint import NamedTensors, read_state, read_tensors
from lightrft.runs.folder import RunFolder
from lightrft.training.batches import MiniBatch, gather_groups
from lightrft.training.experience import ExperienceBuilder, critic_metrics, group_rewards
from lightrft.training.guards import CollapseGuard, GapGuard
from lightrft.training.learner import Learner
from lightrft.training.optimizer import load_weights_into
from lightrft.training.rollouts import Rollout, RolloutManager, can_keep_prefills
from lightrft.training.stopwatch import Stopwatch
from lightrft.training.trainer import Trainer
from lightrft.training.update import update
from lightrft.types import Group, Metrics, completions_of, experiences_of
from lightrft.utils import distributed
from lightrft.utils.console import log, warn
from lightrft.utils.shared_errors import shared_errors


@dataclass
class Step:
    """One step's number, and the timings and metrics that its phases add."""

    number: int
    timer: Stopwatch
    metrics: Metrics = field(default_factory=dict)


class RLTrainer(Trainer):
    """Samples groups of completions, scores them, and updates the policy on them."""

    learner: Learner[Policy]

    def __init__(
        self,
        learner: Learner[Policy],
        algorithm: Algorithm,
        rollouts: RolloutManager,
        rewards: RewardManager,
        run: RunFolder,
        eval_set: Dataset | None,
    ) -> None:
        super().__init__(learner, run, eval_set)
        self.algorithm, self.rollouts, self.rewards = algorithm, rollouts, rewards
        self.experience_builder = ExperienceBuilder(self.config, algorithm, learner, rollouts.dataset)
        run.grading = lambda group: grading_of(group, rewards)
        rollouts.keeps_prefills = can_keep_prefills(rollouts, algorithm) and not rewards.speech_models
        self.gap_guard, self.collapse_guard = GapGuard(rollouts), CollapseGuard(rewards, self.config)
        self.unchecked_rollout: Rollout | None = None  # from `step` until `check`
        self.held_out_failures = rewards.failure_values()
        self.start_identity: dict[str, Any] | None = None  # with one, the completions at step 0 are cached

    def step(self, number: int) -> Metrics:
        """Sample a batch of groups, and update the policy on it."""
        step = Step(number, Stopwatch(self.learner.policy.device))
        prompts = self.rollouts.prompts(number, step.timer)
        rollout = self.rollouts.generate(number, prompts, step.timer)
        groups = self.score(step, rollout.groups)
        step.metrics |= self.collapse_guard.add(rollout.groups)
        sampled, kept = self.filter(step, groups)
        minibatches = self.make_experience(step, sampled, kept)
        self.update(step, minibatches)
        return self.finish(step, rollout, sampled, kept)

    def score(self, step: Step, local_groups: list[Group]) -> list[Group]:
        """Decode and reward this rank's completions. Returns the groups of all ranks."""
        with step.timer("reward"):
            with shared_errors():
                add_text(local_groups, self.learner.policy)
                self.rewards.score(local_groups, together=True)
            return gather_groups(local_groups)

    def filter(self, step: Step, sampled: list[Group]) -> tuple[list[Group], list[Group]]:
        """Dynamic sampling: drop groups by the filter, and sample more. Returns all groups, and those that train."""
        if self.algorithm.preset.filter == "all":
            return sampled, sampled
        wanted, max_refills, refills = self.config.rollout.prompts, self.algorithm.settings.max_refills, 0
        kept = self._apply_filter(sampled)
        while len(kept) < wanted and refills < max_refills:
            refills += 1
            more = self.score(step, self.rollouts.refill(step.number, refills, step.timer))
            sampled = sampled + more
            kept += self._apply_filter(more)
        if len(kept) < wanted and (max_refills or not kept):
            warn(
                f"Step {step.number} trains on {len(kept)} of {wanted} groups: no more passed the filter in "
                f"{1 + refills} batches. The rows may be too easy or too hard; algorithm.max_refills bounds the search."
            )
        step.metrics |= {"refills": refills, "filtered_groups": len(sampled) - len(kept), "groups": len(kept[:wanted])}
        return sampled, kept[:wanted]

    def _apply_filter(self, groups: list[Group]) -> list[Group]:
        scored = zip(groups, group_rewards(groups), strict=True)
        return [group for group, rewards in scored if len(rewards) > 0 and self.algorithm.keeps(rewards)]

    def make_experience(self, step: Step, sampled: list[Group], kept: list[Group]) -> list[MiniBatch]:
        """Compute log-probs, values and advantages for the groups that train."""
        minibatches = self.experience_builder.make(kept, step.timer)
        step.metrics |= critic_metrics(sampled)
        return minibatches

    def update(self, step: Step, minibatches: list[MiniBatch]) -> None:
        """Take the step's optimiser steps."""
        with step.timer("update"):
            # A step with no advantage must keep its gradient of 0, by which a run that learns nothing is noticed.
            experiences = (each for minibatch in minibatches for each in experiences_of(completions_of(minibatch)))
            keeps_timestamps = self.timestamp_keeper and any(each.advantages.any() for each in experiences)
            before_step = partial(self.keep_timestamps, step.number) if keeps_timestamps else dict
            temperature = self.config.rollout.temperature
            step.metrics |= update(self.learner, self.algorithm, minibatches, temperature, before_step)

    def finish(self, step: Step, rollout: Rollout, sampled: list[Group], kept: list[Group]) -> Metrics:
        """Log samples, move the KL coefficient and the reference, and return the step's metrics."""
        self.unchecked_rollout = rollout
        self.run.log_samples(step.number, kept or sampled)
        metrics, kl, reference = step.metrics, self.algorithm.settings.kl, self.learner.reference
        if kl.target and metrics["kl"] is not None:
            metrics["kl_coef"] = self.algorithm.kl_coef
            self.algorithm.adapt_kl(metrics["kl"], len(completions_of(kept)))
        if reference and kl.refresh_every and step.number % kl.refresh_every == 0:
            reference.refresh(self.learner.policy)

        completions = completions_of(sampled)
        metrics["flat_groups"] = fmean(not is_mixed(rewards) for rewards in group_rewards(sampled))
        metrics["tokens"] = sum(completion.action_count for completion in completions)
        metrics["staleness"] = rollout.staleness
        if rollout.probe_gap is not None:
            metrics["probe_gap"] = rollout.probe_gap
        metrics = self.rewards.summarize(completions) | metrics | step.timer.phases
        metrics |= self.rewards.summarize_sources(completions)
        if not self.rewards.has_weights:  # with a teacher alone, every completion's reward is a 0 that says nothing
            unused = [f"source/{completion.data_source}/reward" for completion in completions]
            metrics |= {name: None for name in ("reward", "flat_groups", *unused) if name in metrics}
        return metrics

    def first_failure(self) -> str | None:
        """The error of a reward that has failed, or else the fault of a clip that went to no reward."""
        for name, why in self.rewards.first_failures.items():
            return f"'{name}' first failed on {why}"
        return self.rewards.first_fault and f"The first clip with a fault was one of {self.rewards.first_fault}."

    def check(self, number: int, metrics: Metrics) -> None:
        """Stop the run if the sampler and the trainer keep disagreeing, or if the policy has collapsed."""
        rollout, self.unchecked_rollout = self.unchecked_rollout, None  # or its media would live through the next
        assert rollout
        self.gap_guard.check(metrics["logprob_gap"], rollout, number)
        self.collapse_guard.check(is_last=number == self.rollouts.steps)

    def evaluate(self, number: int) -> Metrics:
        """Sample and score the held-out rows."""
        if self.eval_set is None:
            return {}
        with self.rollouts.synced_engine(number) as engine:
            if number == 0 and self.start_identity:
                engine = CachedEngine(engine, self.start_identity)
            metrics, answers = evaluate(
                self.eval_set, engine, self.learner.policy, self.rewards, self.config, self.held_out_failures
            )
        self.rollouts.engine.sleep()
        if isinstance(engine, CachedEngine) and (reused := sum(distributed.gather(engine.reused_rows))):
            log(f"Step 0 reuses an earlier run's completions for {reused:,} held-out rows, and scores them anew.")
        self.run.log_answers(number, answers)
        return metrics

    def state(self, number: int) -> tuple[dict[str, NamedTensors], dict[str, Any]]:
        """A resume also needs the KL coefficient, the rewards' ranges, a reference that moves, and stale samples."""
        tensors, _ = super().state(number)
        if sampled_ahead := self.rollouts.state(number):
            tensors["rollouts"] = iter(sampled_ahead.items())
        if reference_weights := self._reference_weights():
            tensors["reference"] = ((name, full_tensor(weight)) for name, weight in reference_weights.items())
        return tensors, {"kl_coef": self.algorithm.kl_coef, "reward_ranges": self.held_out_failures.ranges}

    def restore(self, checkpoint: Path) -> None:
        if reference_weights := self._reference_weights():
            load_weights_into(reference_weights, read_tensors(checkpoint, "reference"))
        super().restore(checkpoint)
        self.rollouts.restore(read_tensors(checkpoint, "rollouts"))
        state = read_state(checkpoint)
        self.algorithm.kl_coef = state["kl_coef"]
        self.held_out_failures.ranges = state.get("reward_ranges", {})  # release 0.2 stored none

    def _reference_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds. A reference that never moves has none: it is the model that was loaded."""
        reference = self.learner.reference
        moves = self.algorithm.settings.kl.refresh_every
        return reference.stored_weights(self.learner.policy) if reference and moves else {}
