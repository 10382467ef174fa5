"""The processes of one run. Without torchrun there is one, and nothing here communicates."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from lightrft.errors import RunError, UserError

T = TypeVar("T")
_SMALL = 2**20  # elements
_SETTLING_SECONDS = 1.0


def start(device: torch.device, timeout: float = 3600.0) -> None:
    """Join torchrun's processes, or without it be a group of one. The group lasts as long as the process."""
    if dist.is_initialized():
        return
    if is_one_machine() and sys.platform == "linux":
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **alone)
    atexit.register(_leave, device)


def _leave(device: torch.device) -> None:
    # A rank can abort as it exits, most likely when a gloo thread frees its last tensor after the interpreter ends.
    time.sleep(_SETTLING_SECONDS)
    # NCCL's teardown may wait for the other ranks, and keep a failed one from ending.
    if device.type == "cpu" and dist.is_initialized():
        dist.destroy_process_group()


def is_one_machine() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE", "1")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. All must call it, so it is a barrier too."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce(tensors: list[torch.Tensor]) -> None:
    """Sum each over the ranks, in place. Small ones travel together."""
    for tensor in (own for own in tensors if own.numel() > _SMALL):
        dist.all_reduce(tensor)
    if small := [own for own in tensors if own.numel() <= _SMALL]:
        dist.all_reduce(flat := torch.cat([own.flatten() for own in small]))
        for tensor, total in zip(small, flat.split([own.numel() for own in small]), strict=True):
            tensor.copy_(total.view_as(tensor))


def sum_metrics(own: Mapping[str, float]) -> dict[str, float]:
    shares = gather(own)
    return {name: sum(share.get(name, 0) for share in shares) for share in shares for name in share}


def local_share(items: list[T]) -> list[T]:
    """This rank's share, dealt in turn."""
    return items[rank() :: world_size()]


def join_shares(share: list[T]) -> list[T]:
    """The inverse of `local_share`: every rank's share, in the first order."""
    shares = gather(share)
    return [shares[at % world_size()][at // world_size()] for at in range(sum(map(len, shares)))]


def run_on_rank0(task: Callable[[], T], together: Callable[[], object] = lambda: None) -> T:
    """The first rank runs `task`, and every rank gets its result or its error.

    `together` finishes the collectives that `task` takes part in: on the other ranks, and on the first if it failed.
    """
    outcome: Any = None
    try:
        outcome = task() if rank() == 0 else None
    except (UserError, RunError) as error:
        outcome = error
    if world_size() > 1:
        together()
    if isinstance(outcome := gather(outcome)[0], UserError | RunError):
        raise outcome
    return cast(T, outcome)
