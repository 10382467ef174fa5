"""A step's groups across ranks. Every rank knows all their tokens and rewards; one holds each group's media."""

from collections import defaultdict

import torch
from easydict import EasyDict

from lightrft import ranks
from lightrft.data.dataset import Dataset
from lightrft.models.packing import Pack, make_packs, size_of
from lightrft.types import Completion, Group, Prompt

_WORTH_MOVING = 0.05  # of the heaviest rank's tokens: a move decodes the group's media again


def shared(own: list[Group]) -> list[Group]:
    """The whole batch, from each rank's `ranks.own` share of it."""
    groups = ranks.joined([Group(group.prompt.without_media(), group.completions, ranks.rank()) for group in own])
    for light, group in zip(ranks.own(groups), own, strict=True):
        light.prompt, light.completions = group.prompt, group.completions
    return groups


def even_out(sizes: list[int], owners: list[int], count: int) -> list[int]:
    """New owners among `count` ranks: the best single move from the heaviest to the lightest, while one pays."""
    owners = list(owners)
    loads = [sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in range(count)]
    while True:
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[heavy] - loads[light]
        gains = {at: min(size, gap - size) for at, size in enumerate(sizes) if owners[at] == heavy}
        best = max(gains, key=gains.__getitem__, default=None)
        if best is None or gains[best] <= _WORTH_MOVING * min(loads[heavy], max(sizes)):
            return owners
        owners[best], loads[heavy], loads[light] = light, loads[heavy] - sizes[best], loads[light] + sizes[best]


def balance(groups: list[Group], dataset: Dataset) -> None:
    """Give each rank about as many of these groups' tokens."""
    owners = even_out([size_of(group) for group in groups], [group.rank for group in groups], ranks.count())
    for group, owner in zip(groups, owners, strict=True):
        if owner == ranks.rank() != group.rank and group.prompt.index >= 0:  # every rank has an agent's states whole
            group.prompt = dataset.prompt(group.prompt.index)
        group.rank = owner


def own_packs(groups: list[Group], budget: int, in_step: bool) -> list[Pack]:
    """This rank's micro-batches. `in_step` adds fillers of no weight, until it has as many as any other rank."""
    packs = [make_packs([g for g in groups if g.rank == rank], budget) for rank in range(ranks.count())]
    own = packs[ranks.rank()]
    return own + [_filler() for _ in range(max(map(len, packs)) - len(own) if in_step else 0)]


def is_filler(pack: Pack) -> bool:
    return not pack[0].prompt.messages


def _filler() -> Pack:
    completion = Completion([0], per_token=defaultdict(lambda: torch.zeros(1)))
    return [Group(Prompt("filler", {}, [], "", [0], [], EasyDict()), [completion])]
