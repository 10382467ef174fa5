"""Passes over micro-batches that survive running out of memory."""

from collections.abc import Callable
from typing import TypeVar

import torch

from lightrft.config.train import TrainConfig
from lightrft.models.out_of_memory import retrying, smaller_micro_batch
from lightrft.training.learner import Learner
from lightrft.types import Group
from lightrft.utils import distributed

T = TypeVar("T")


def retrying_passes(attempt: Callable[[], T], groups: list[Group], learner: Learner, settings: TrainConfig) -> T:
    """Run `attempt`, which takes this rank through its micro-batches of `groups` and talks to no other rank.

    After running out of memory it starts again from no gradient, with micro-batches half as large, and once they
    are down to one sample, with checkpointing. The rest of the run keeps those settings.
    """

    def shrink() -> str | None:
        if learner.optimizer.in_lockstep:  # the other ranks are waiting inside this very pass
            return None
        if torch.is_grad_enabled():
            learner.optimizer.discard_gradients()
        local_groups = [group for group in groups if group.rank == distributed.rank()]
        if tokens := smaller_micro_batch(local_groups, settings.micro_batch_tokens):
            settings.micro_batch_tokens = tokens
            return f"train.micro_batch_tokens={tokens}"
        networks = filter(None, (learner.policy, learner.critic)) if torch.is_grad_enabled() else ()
        enabled = [network.enable_checkpointing() for network in networks]
        return "train.gradient_checkpointing=true" if any(enabled) else None

    return retrying(attempt, shrink)
