"""The same questions without their media: a model that still scores is answering from the text."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np

from lightrft.data.check.report import ValidationReport
from lightrft.data.dataset import Dataset
from lightrft.errors import UserError
from lightrft.types import Media, Prompt
from lightrft.utils.console import warn

STATES = ("intact", "blank", "swapped")
MediaKey = tuple[tuple[str, ...], int]  # a row's kinds of media in order, and a digest of their content


def media_keys(found: ValidationReport) -> dict[int, MediaKey]:
    digests = zip(found.usable.tolist(), found.records["media"].tolist(), strict=True)
    return {row: (tuple(kind for kind, _ in found.dataset.row(row).media), digest) for row, digest in digests}


def choose_donors(keys: dict[int, MediaKey], seed: int, name: str) -> dict[int, int]:
    """For each row, one with other media of the same kinds. At random, since neighbours often share their answer."""
    holders: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
    for row, (kinds, digest) in keys.items():
        holders[kinds].setdefault(digest, row)
    following: dict[MediaKey, int] = {}
    for kinds, own in holders.items():
        ring = random.Random(seed).sample(list(own.values()), len(own))
        if kinds and len(ring) > 1:
            following |= {keys[row]: ring[at - 1] for at, row in enumerate(ring)}
    donors = {row: following[key] for row, key in keys.items() if key in following}
    if not donors:
        raise UserError(f"--blind needs two rows with different media of the same kind, and {name} has none.")
    if alone := sum(bool(kinds) for kinds, _ in keys.values()) - len(donors):
        warn(f"{alone:,} rows have no other row with as many items of each kind to swap with, and are blanked instead.")
    return donors


def prompts_with(
    state: str, dataset: Dataset, rows: list[int], donors: dict[int, int], upcoming: list[int]
) -> list[Prompt]:
    def changed(prompt: Prompt) -> Prompt:
        is_swapped = state == "swapped" and prompt.index in donors
        media = dataset.prompt(donors[prompt.index]).media if is_swapped else [_blank(item) for item in prompt.media]
        text, token_ids, inputs = dataset.reader.prepare(prompt.messages, media)
        return replace(prompt, text=text, token_ids=token_ids, media=media, model_kwargs=inputs)

    return [prompt if state == "intact" else changed(prompt) for prompt in dataset.prompts(rows, upcoming)]


def _blank(item: Media) -> Media:
    """Silence or black, of the same size."""
    return replace(item, data=np.zeros_like(item.data), sound=item.sound and _blank(item.sound))
