"""The update: packs through the policy and the critic, the loss, the optimiser."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lightrft import ranks
from lightrft.algorithms.algorithm import Algorithm, Tokens
from lightrft.config import Config
from lightrft.models.packing import Pack
from lightrft.training.batches import is_filler, own_packs
from lightrft.training.learner import Learner
from lightrft.training.memory.retry import retrying_passes
from lightrft.training.optimizer import CRITIC
from lightrft.types import Group, completions_of

_ALWAYS_LOGGED = ("loss", "kl", "entropy", "grad_norm", "logprob_gap")


def update(learner: Learner, algorithm: Algorithm, minibatches: list[list[Group]], config: Config) -> dict[str, Any]:
    """One optimiser step for each mini-batch of each epoch. Returns their mean metrics."""
    updates, skipped = [], 0
    for groups in minibatches * algorithm.settings.epochs:
        metrics = accumulate_gradient(learner, algorithm, groups, config)
        if metrics["update_kl"] > (algorithm.settings.kl.stop_at or math.inf):
            learner.optimizer.step(apply=False)
            break
        norms = learner.optimizer.step()
        skipped += not all(map(math.isfinite, norms.values()))
        updates.append(metrics | norms)
    means = {name: fmean(own[name] for own in updates) for first in updates[:1] for name in first}
    return dict.fromkeys(_ALWAYS_LOGGED) | means | {"updates": len(updates), "skipped_updates": skipped}


def accumulate_gradient(
    learner: Learner, algorithm: Algorithm, groups: list[Group], config: Config
) -> dict[str, float]:
    """Add this rank's part of one update's gradient. The metrics are those of all ranks."""
    without_old = [completion for completion in completions_of(groups) if "old" not in completion.per_token]

    def attempt() -> Counter[str]:
        for completion in without_old:  # an attempt that ran out of memory has given some of them theirs
            completion.per_token.pop("old", None)
        sums: Counter[str] = Counter()
        for pack in own_packs(groups, config.train.micro_batch_tokens, learner.optimizer.in_step):
            losses, measured = _losses(learner, algorithm, pack, config.rollout.temperature)
            learner.optimizer.backward(torch.stack(list(losses.values())).sum())
            if not is_filler(pack):
                totals = torch.stack([value.detach().sum().float() for value in (losses | measured).values()])
                sums.update(dict(zip(losses | measured, totals.tolist(), strict=True)))
        return sums

    sums = retrying_passes(attempt, groups, learner, config.train)
    tokens = sum(len(completion.token_ids) for completion in completions_of(groups))
    return {name: total if name.endswith("loss") else total / tokens for name, total in ranks.summed(sums).items()}


def _losses(learner: Learner, algorithm: Algorithm, pack: Pack, temperature: float) -> tuple[Tokens, Tokens]:
    """The pack's part of each loss, and what is measured on each token."""
    policy, critic, completions = learner.policy, learner.critic, completions_of(pack)
    has_bonus = bool(algorithm.settings.entropy.coef)
    (logprobs, entropy), values = learner.optimizer.forward(
        lambda: (tuple(policy(pack, temperature, has_bonus)), critic(pack) if critic else None)
    )
    sizes = [len(completion.token_ids) for completion in completions]
    if "old" not in completions[0].per_token:
        for completion, own in zip(completions, logprobs.detach().cpu().split(sizes), strict=True):
            completion.per_token["old"] = own
    known = _Columns([completion.per_token for completion in completions], policy.device)
    lengths = torch.tensor(sizes, device=policy.device)
    weights = torch.tensor([own.weight for own in completions], device=policy.device).repeat_interleave(lengths)

    loss, measured = algorithm.token_losses(logprobs, entropy, known, lengths)
    losses = {"loss": loss}
    if values is not None:
        losses[f"{CRITIC}loss"] = algorithm.value_losses(values, known, lengths)
    return {name: (own * weights).sum() for name, own in losses.items()}, measured


class _Columns(dict[str, Tensor]):
    """The completions' columns end to end, each joined when it is first read."""

    def __init__(self, parts: list[Tokens], device: torch.device) -> None:
        self.parts, self.device = parts, device

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, torch.cat([part[name] for part in self.parts]).to(self.device))
