"""The experience maker: sampled groups become the mini-batches of an update. It knows no modality."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lightrft import ranks
from lightrft.algorithms.advantages import explained_variance, is_mixed
from lightrft.algorithms.algorithm import Algorithm
from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.models.packing import Pack
from lightrft.models.reference import Reference
from lightrft.training.batches import balance, is_filler, own_packs
from lightrft.training.learner import Learner
from lightrft.training.memory.retry import retrying_passes
from lightrft.training.optimizer import CRITIC
from lightrft.training.stopwatch import Stopwatch
from lightrft.types import Completion, Group, actions_of, by_state, completions_of, episodes_of


class ExperienceMaker:
    def __init__(self, config: Config, algorithm: Algorithm, learner: Learner, dataset: Dataset) -> None:
        self.config, self.algorithm, self.learner, self.dataset = config, algorithm, learner, dataset
        policy, critic = partial(learner.policy, temperature=config.rollout.temperature), learner.critic
        # By the first of the columns that each gives.
        self.passes: dict[str, tuple[list[str], Callable[[Pack], tuple[Tensor, ...]]]] = {
            "reference": (["reference"], lambda pack: policy(pack)[:1]),
            "old": (["old", "entropy"], policy),
            "values": (["values"], lambda pack: (critic(pack),) if critic else ()),
        }
        refreshes = bool(algorithm.settings.kl.refresh_every)
        self.reference = Reference(learner.policy, refreshes) if algorithm.kl_coef else None

    def minibatches(self, groups: list[Group], timed: Stopwatch) -> list[list[Group]]:
        """`groups` have their rewards. A completion whose reward failed is left out of the baseline and the loss."""
        rivals = only(groups, lambda completion: completion.reward is not None)
        if not (groups := by_state(rivals)):
            return []
        count = min(self.algorithm.preset.minibatches, len(groups))
        parts = [groups[at * len(groups) // count : (at + 1) * len(groups) // count] for at in range(count)]
        with timed("data"):
            for part in parts:
                balance(part, self.dataset)
        with timed("reference"):
            self._score(parts)
        self._add_advantages(rivals)

        masks = self.algorithm.settings.mask_truncated
        parts = [only(part, lambda own: own.trains and not (masks and own.truncated)) for part in parts]
        parts = list(filter(None, parts))
        if trained := [completion for part in parts for completion in completions_of(part)]:
            self.algorithm.finish_batch([completion.per_token for completion in trained])
        for completion in trained:
            completion.advantage = float(completion.per_token["advantages"].double().mean())
        for episode in episodes_of(rivals):
            episode.advantage = fmean(action.advantage for action in actions_of(episode))
        for completions in map(completions_of, parts):
            weights = self.algorithm.weights([len(completion.token_ids) for completion in completions])
            for completion, weight in zip(completions, weights, strict=True):
                completion.weight = weight
        if self.algorithm.needs_advantage:
            # One stays even if flat: Adam's momentum still moves the weights, and the sampler is still compared.
            parts = [[group for group in part if _has_advantage(group)] or part[:1] for part in parts]
        with timed("reference"):
            for part in parts[1:] if not self.algorithm.needs_old else ():  # the first update's own pass is the old one
                self._fill(part, "old")
        return parts

    def measure(self, groups: list[Group], column: str) -> list[Group]:
        """Give groups that do not train their `old` log-probs or their `values`."""
        balance(groups, self.dataset)
        self._fill(groups, column)
        return groups

    def _score(self, parts: list[list[Group]]) -> None:
        """Give each token what the reference, the policy and the critic say of it before any update.

        Each mini-batch is packed as its update will pack it, so that bfloat16 rounds both alike.
        """
        if self.reference:
            with self.reference.active():
                for part in parts:
                    self._fill(part, "reference")
        for part in parts:
            for completion in completions_of(part):
                completion.per_token["sampled"] = torch.tensor(completion.logprobs)
            if self.algorithm.needs_old:
                self._fill(part, "old")
            if self.learner.critic:
                self._fill(part, "values")

    @torch.no_grad()
    def _fill(self, groups: list[Group], column: str) -> None:
        optimizer, (names, compute) = self.learner.optimizer, self.passes[column]
        places = {completion: at for at, completion in enumerate(completions_of(groups))}

        def attempt() -> dict[int, np.ndarray]:
            found: dict[int, np.ndarray] = {}
            for pack in own_packs(groups, self.config.train.micro_batch_tokens, optimizer.in_step):
                columns = torch.stack(optimizer.forward(partial(compute, pack))).cpu()  # [names, tokens]
                if not is_filler(pack):
                    completions = completions_of(pack)
                    parts = columns.split([len(completion.token_ids) for completion in completions], 1)
                    found |= {places[one]: part.numpy() for one, part in zip(completions, parts, strict=True)}
            return found

        found = retrying_passes(attempt, groups, self.learner, self.config.train)
        everyones = {at: part for share in ranks.gather(found) for at, part in share.items()}
        for completion, at in places.items():
            completion.per_token.update(zip(names, torch.from_numpy(everyones[at]), strict=True))

    def _add_advantages(self, groups: list[Group]) -> None:
        completions = completions_of(groups)
        lengths = torch.tensor([max(len(action.token_ids) for action in actions_of(own)) for own in completions])
        rewards = self.algorithm.shaped(rewards_of(completions), lengths)
        for group, own in zip(groups, rewards.split([len(group.completions) for group in groups]), strict=True):
            turns = [[action.per_token for action in actions_of(completion)] for completion in group.completions]
            self.algorithm.add_turn_advantages(own, turns)


def rewards_of(completions: list[Completion]) -> Tensor:
    return torch.tensor([own.reward for own in completions if own.reward is not None], dtype=torch.float64)


def summarize(groups: list[Group]) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {"flat_groups": fmean(not is_mixed(rewards_of(g.completions)) for g in groups)}
    if valued := [own.per_token for own in completions_of(by_state(groups)) if "returns" in own.per_token]:
        values, returns = (torch.cat([own[name] for own in valued]) for name in ("values", "returns"))
        metrics[f"{CRITIC}value"] = float(values.mean())
        metrics[f"{CRITIC}explained_variance"] = explained_variance(values, returns)
    return metrics


def _has_advantage(group: Group) -> bool:
    return any(completion.per_token["advantages"].any() for completion in group.completions)


def only(groups: list[Group], is_kept: Callable[[Completion], bool]) -> list[Group]:
    narrowed = (replace(group, completions=list(filter(is_kept, group.completions))) for group in groups)
    return [group for group in narrowed if group.completions]
