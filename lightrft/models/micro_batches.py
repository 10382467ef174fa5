"""Micro-batches. A pack holds prompts, each once and with some of its completions, up to a token budget."""

from lightrft.types import Completion, Group


def fed_tokens(completion: Completion) -> list[int]:
    """A completion's last token is predicted but predicts nothing, so the decoder never sees it."""
    return completion.token_ids[:-1]


def size_of(group: Group) -> int:
    return len(group.prompt.token_ids) + sum(len(fed_tokens(completion)) for completion in group.completions)


def make_micro_batches(groups: list[Group], budget: int) -> list[list[Group]]:
    """First-fit packing, largest first. Only a single sample that is over `budget` makes a pack that is."""
    pieces = [piece for group in groups for piece in _split(group, budget)]
    micro_batches: list[list[Group]] = []
    room: list[int] = []
    for piece in sorted(pieces, key=size_of, reverse=True):
        size = size_of(piece)
        at = next((index for index, free in enumerate(room) if size <= free), len(micro_batches))
        if at == len(micro_batches):
            micro_batches.append([])
            room.append(budget)
        micro_batches[at].append(piece)
        room[at] -= size
    return micro_batches


def lay_out(micro_batch: list[Group]) -> tuple[list[Group], list[int]]:
    """What the decoder is fed, and for each of the pack's completion tokens the place whose output predicts it.

    Completions of a group that feed the same tokens are fed once.
    """
    fed_groups, places, at = [], [], 0
    for group in micro_batch:
        at += len(group.prompt.token_ids)
        prompt_end, distinct = at - 1, []
        starts: dict[tuple[int, ...], int] = {}
        for completion in group.completions:
            fed = tuple(fed_tokens(completion))
            if fed not in starts:
                distinct.append(completion)
                starts[fed], at = at, at + len(fed)
            places += [prompt_end, *range(starts[fed], starts[fed] + len(fed))]
        fed_groups.append(Group(group.prompt, distinct))
    return fed_groups, places


def _split(group: Group, budget: int) -> list[Group]:
    """A group that is over the budget becomes several, each with the prompt again."""
    pieces, used = [Group(group.prompt, [])], len(group.prompt.token_ids)
    for completion in group.completions:
        size = len(fed_tokens(completion))
        if size and used + size > budget and pieces[-1].completions:
            pieces.append(Group(group.prompt, []))
            used = len(group.prompt.token_ids)
        pieces[-1].completions.append(completion)
        used += size
    return pieces
