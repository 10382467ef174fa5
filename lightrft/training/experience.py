"""From rewards to advantages: each scored completion gets its `Experience`, and the groups become mini-batches.

An experience has one entry for each action, so the tokens that the action mask leaves out are in no term of the loss.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from lightrft.algorithms.advantages import explained_variance, gdpo
from lightrft.algorithms.algorithm import Algorithm
from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.errors import UserError
from lightrft.models.families.base import Family
from lightrft.models.out_of_memory import retrying
from lightrft.models.policy import Policy
from lightrft.rewards.failures import failure_values_of, has_failed, training_rewards
from lightrft.runs.checkpoint import CRITIC
from lightrft.training.batches import MiniBatch, balance, share_experience, store_columns
from lightrft.training.learner import Learner, NetworkName
from lightrft.training.stopwatch import Stopwatch
from lightrft.training.teacher import open_teacher
from lightrft.types import Completion, Experience, Group, Metrics, by_prompt, completions_of, experiences_of

_MARGIN = 1e-4  # more than float32 rounds an advantage by


class ExperienceBuilder:
    """Computes reference and old log-probs, values, advantages and loss weights. It holds the teacher."""

    def __init__(self, config: Config, algorithm: Algorithm, learner: Learner[Policy], dataset: Dataset | None) -> None:
        """`dataset` is where a rank finds the media of a group that it takes over. Without it, no group moves."""
        self.config, self.algorithm, self.learner, self.dataset = config, algorithm, learner, dataset
        check_reference_cache(config, algorithm, learner.policy.family)
        self.teacher = open_teacher(config, learner.policy.family)

    def make(self, groups: list[Group], timer: Stopwatch, first_needs_old: bool = False) -> list[MiniBatch]:
        """Set the `experience` of scored completions, and return the groups of each optimiser step.

        A failed reply ranks last, and one that met an outage is left out. The first mini-batch gets no `old_logprobs`
        unless it needs them, because its update's own pass gives the same.
        """
        groups = with_training_reward(groups)
        if not groups:
            return []
        with timer("data"):
            minibatches = self._split(by_prompt(groups))
        self._run_models(minibatches, timer)
        self._compute_advantages(groups)

        # Completions that do not train have had their say in the baseline of their group.
        minibatches = [kept for minibatch in minibatches if (kept := filter_completions(minibatch, self._trains))]
        if not minibatches:
            return []
        self._adjust_advantages(groups, trained=[each for batch in minibatches for each in completions_of(batch)])
        for minibatch in minibatches:
            self._set_loss_weights(completions_of(minibatch))
        if self.algorithm.needs_advantage:
            minibatches = list(map(_without_zero_advantage, minibatches))
        if not self.algorithm.needs_old:
            for minibatch in minibatches if first_needs_old else minibatches[1:]:
                with timer("old_policy"):
                    self.add_old_logprobs(minibatch)
        return minibatches

    def _split(self, groups: list[Group]) -> list[MiniBatch]:
        """Cut the groups into mini-batches, each spread evenly over the ranks."""
        count = min(self.algorithm.preset.minibatches, len(groups))
        splits = [groups[index * len(groups) // count : (index + 1) * len(groups) // count] for index in range(count)]
        if self.dataset:
            for split in splits:
                balance(split, self.dataset.prompt)
        return splits

    def _run_models(self, minibatches: list[MiniBatch], timer: Stopwatch) -> None:
        """Run the reference, the policy, the critic and the teacher over each completion, before any update.

        Each mini-batch is cut into the micro-batches that its update will have, so that bfloat16 rounds both alike.
        """
        for minibatch in minibatches:
            for completion in completions_of(minibatch):
                completion.experience = Experience.from_completion(completion)
            with timer("reference"):
                if self.learner.reference:
                    self.add_ref_logprobs(minibatch)
            if self.algorithm.needs_old:
                with timer("old_policy"):
                    self.add_old_logprobs(minibatch)
            if self.learner.critic:
                with timer("critic"):
                    self.add_values(minibatch)
            if self.teacher:
                with timer("teacher"):
                    self.teacher.add_logprobs(minibatch, self.dataset, self.learner.micro_batch_tokens)

    def _compute_advantages(self, groups: list[Group]) -> None:
        """Turn each group's rewards into the advantage of each action, and with a critic its return."""
        completions = completions_of(groups)
        is_gdpo = self.algorithm.preset.advantage == "gdpo"
        rewards = _gdpo_rewards(groups) if is_gdpo else torch.cat(group_rewards(groups))
        # A failed clip pays the whole over-long penalty, or a long valid clip could fall as low as a silent one.
        limit = self.algorithm.max_new_tokens
        lengths = [limit if each.speech and has_failed(each) else each.longest_reply for each in completions]
        failed = torch.tensor(list(map(has_failed, completions)))
        rewards = self.algorithm.shape_rewards(rewards, torch.tensor(lengths), failed)
        for group, shaped in zip(groups, rewards.split([len(group.completions) for group in groups]), strict=True):
            before = [experiences_of(completion.sequences) for completion in group.completions]
            sequences = [sequence for completion in group.completions for sequence in completion.sequences]
            for sequence, after in zip(sequences, self.algorithm.compute_advantages(shaped, before), strict=True):
                sequence.experience = after

    def _trains(self, completion: Completion) -> bool:
        return completion.trains and not (self.algorithm.settings.mask_truncated and completion.truncated)

    def _adjust_advantages(self, groups: list[Group], trained: list[Completion]) -> None:
        """Whiten over all that trains in the step, add the teacher's term, and keep failed replies last."""
        for sequence, whitened in zip(trained, self.algorithm.whiten_and_mask(experiences_of(trained)), strict=True):
            sequence.experience = self.algorithm.add_teacher_term(whitened)
        for group in groups:
            self._rank_failures_last(group)
        for sequence in trained:
            sequence.advantage = _mean_advantage([sequence])
        for completion in completions_of(groups):
            completion.advantage = fmean(sequence.advantage for sequence in completion.sequences)

    def _rank_failures_last(self, group: Group) -> None:
        """Lower each failed completion's advantages, if their mean is above that of a valid one in its group.

        Its reward is the lowest, but a critic, a KL penalty, a teacher or a user's estimator can undo that order.
        """
        valid: list[list[Completion]] = []  # of each completion, the sequences that train
        failed: list[list[Completion]] = []
        for completion in group.completions:
            if sequences := list(filter(self._trains, completion.sequences)):
                (failed if has_failed(completion) else valid).append(sequences)
        if not (valid and failed):
            return
        lowest = min(map(_mean_advantage, valid))
        for sequences in failed:
            excess = _mean_advantage(sequences) - lowest
            if excess > 0 or (excess == 0 and sequences[0].speech):  # a failed clip may not even tie
                for sequence, experience in zip(sequences, experiences_of(sequences), strict=True):
                    sequence.update_experience(advantages=experience.advantages - (excess + _MARGIN))

    def _set_loss_weights(self, completions: list[Completion]) -> None:
        """Weigh the actions of one update by `algorithm.aggregation`, so that its loss is a plain sum."""
        weights = self.algorithm.loss_weights([completion.action_count for completion in completions])
        for completion, weight in zip(completions, weights, strict=True):
            completion.update_experience(loss_weight=torch.full((completion.action_count,), weight))

    def add_ref_logprobs(self, groups: list[Group]) -> None:
        """Set `ref_logprobs` in each completion's experience."""
        self._add_outputs(groups, "reference", {"ref_logprobs": "ref_logprobs"})

    def add_old_logprobs(self, groups: list[Group]) -> None:
        """Set `old_logprobs` and `old_entropy`, by the policy as it is now."""
        self._add_outputs(groups, "policy", {"old_logprobs": "logprobs", "old_entropy": "entropy"})

    def add_values(self, groups: list[Group]) -> None:
        """Set `values`, by the critic."""
        self._add_outputs(groups, "critic", {"values": "values"})

    @torch.no_grad()
    def _add_outputs(self, groups: list[Group], network: NetworkName, fields: dict[str, str]) -> None:
        """Run a network, and set each of the experience's `fields` to the output that it names, on every rank."""
        learner = self.learner

        def forward_passes() -> None:
            for micro_batch in learner.micro_batches(groups):
                output = learner.model(micro_batch, [network], self.config.rollout.temperature)
                store_columns(micro_batch, {field: output[name] for field, name in fields.items()})

        retrying(forward_passes, partial(learner.reduce_memory, groups))
        share_experience(groups)


def critic_metrics(groups: list[Group]) -> Metrics:
    """The critic's mean value and explained variance on these groups. Empty without a critic."""
    experiences = experiences_of(completions_of(by_prompt(groups)))
    joined = Experience.cat(experiences) if experiences else None
    if joined is None or joined.values is None or joined.returns is None:
        return {}
    variance = explained_variance(joined.values, joined.returns)
    return {f"{CRITIC}value": float(joined.values.mean()), f"{CRITIC}explained_variance": variance}


def check_reference_cache(config: Config, algorithm: Algorithm | None, family: Family) -> None:
    """Refuse `model.reference_cache_gb` where it could have no effect. DPO has a reference, and no `algorithm`."""
    obstacles = {
        "there is no KL term": algorithm and not algorithm.kl_coef,
        "algorithm.kl.refresh_every moves the reference": algorithm and algorithm.settings.kl.refresh_every,
        "the model takes the per-sample fallback": not config.model.share_prompts or family.fallback_reason(),
        "the model has recurrent layers": family.state_bytes,
        "ranks with sharded weights must all run the same passes": config.train.shards_weights,
    }
    for obstacle, holds in obstacles.items():
        if holds and config.model.reference_cache_gb:
            raise UserError(f"model.reference_cache_gb has no effect, because {obstacle}. Remove it.")


def with_training_reward(groups: list[Group]) -> list[Group]:
    """Copies of a batch's groups without the completions that have no reward to train with."""
    rewards = training_rewards(completions_of(groups))
    return filter_completions(groups, lambda completion: completion in rewards)


def group_rewards(groups: list[Group]) -> list[Tensor]:
    """The rewards [completions] in float64 that each of a batch's groups trains with."""
    rewards = training_rewards(completions_of(groups))
    known = ([rewards[completion] for completion in group.completions if completion in rewards] for group in groups)
    return [torch.tensor(values, dtype=torch.float64) for values in known]


def _gdpo_rewards(groups: list[Group]) -> Tensor:
    """GDPO's rewards [completions], from each completion's separate scores."""
    completions = completions_of(groups)
    worst = failure_values_of(completions)

    def score_of(completion: Completion, name: str, weight: float) -> float | None:
        if completion.weights.get(name) != weight:  # a term of another source's rewards
            return math.nan
        if has_failed(completion):
            return worst.value(name, completion.data_source)
        return completion.rewards.get(name, math.nan)

    if terms := list(dict.fromkeys(term for completion in completions for term in completion.weights.items())):
        scores = [[score_of(completion, *term) for term in terms] for completion in completions]
    else:  # a custom loop has set the rewards itself
        scores, terms = [[completion.reward] for completion in completions], [("reward", 1.0)]
    weights = [weight for _, weight in terms]
    rewards, factors = (torch.tensor(values, dtype=torch.float64) for values in (scores, weights))
    return gdpo(rewards, factors, [len(group.completions) for group in groups])


def filter_completions(groups: list[Group], is_kept: Callable[[Completion], bool]) -> list[Group]:
    """Copies of the groups with only the completions that are kept. A group that is left with none is dropped."""
    narrowed = (replace(group, completions=list(filter(is_kept, group.completions))) for group in groups)
    return [group for group in narrowed if group.completions]


def _mean_advantage(sequences: list[Completion]) -> float:
    return fmean(float(experience.advantages.double().mean()) for experience in experiences_of(sequences))


def _without_zero_advantage(groups: list[Group]) -> list[Group]:
    """Drop the groups that give no gradient.

    If that is all of them, keep one, so that the optimiser still steps and the sampler is still compared.
    """
    kept = [group for group in groups if any(each.advantages.any() for each in experiences_of(group.completions))]
    return kept or groups[:1]
