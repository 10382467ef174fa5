"""One pass over a data set, before any weights load, that names every row that would fail or mislead later."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightrft.data.check.cache import Passed
from lightrft.data.check.report import RECORD, ValidationReport
from lightrft.data.check.unused_media import check_no_media_is_passed_over
from lightrft.data.columns import dig, find_columns, path_to
from lightrft.data.dataset import Dataset
from lightrft.data.workers import in_parallel
from lightrft.errors import UserError
from lightrft.types import KINDS, Prompt
from lightrft.utils import distributed
from lightrft.utils.cache import digest
from lightrft.utils.console import log

# Gives the most tokens that may follow the prompt, or raises a `UserError`. A worker or a cache may answer for it.
RowCheck = Callable[[int, Prompt], int | None]
_CHUNK_ROWS = 32
_SECONDS_BETWEEN_NOTES = 30


def validate_rows(dataset: Dataset, row_check: RowCheck, rules: Any = None) -> ValidationReport:
    """Every rank takes a share of the rows, and gets all the findings. `rules` is as for `Passed`."""
    passed, total = Passed(dataset, rules, RECORD), len(dataset.rows)
    chunks = distributed.local_share([range(at, min(at + _CHUNK_ROWS, total)) for at in range(0, total, _CHUNK_ROWS)])
    share, noted = [], time.monotonic()
    for result in in_parallel(partial(_validate_rows, dataset, row_check, passed), chunks, dataset.settings.workers):
        share.append(result)
        if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
            noted = time.monotonic()
            log(f"Checked {len(share) / len(chunks):.0%} of the {total:,} rows of {dataset.name}")
    results = distributed.join_shares(share)
    records = np.concatenate([own for own, _ in results])
    problems = {index: reason for _, own in results for index, reason in own.items()}
    if distributed.rank() == 0:
        passed.save(records)
    dataset.has_media = any(records[kind].any() for kind in KINDS)
    return ValidationReport(dataset, np.delete(np.arange(total), list(problems)), records, problems)


def _validate_rows(
    dataset: Dataset, row_check: RowCheck, passed: Passed, rows: range
) -> tuple[np.ndarray, dict[int, str]]:
    records, problems = [], {}
    for index in rows:
        try:
            key = passed.key(index)  # before the files are read, so that a change in between is seen next time
            records.append(passed.get(key) or (key, *_examine(dataset, index, row_check)))
        except (UserError, OSError, UnicodeError) as error:
            problems[index] = str(error)
    return np.array(records, RECORD), problems


def _examine(dataset: Dataset, index: int, row_check: RowCheck) -> tuple[float, ...]:
    """The row's `RECORD`, after its key."""
    prompt = dataset.prompt(index)
    if not dataset.holds_tasks:
        check_no_media_is_passed_over(dataset, prompt)
    _check_length(prompt, dataset.settings.max_prompt_tokens)
    lengths, media = (len(prompt.token_ids), row_check(index, prompt) or 0), prompt.media
    content = digest([item.data for item in media]) if media else 0
    digests = digest(_identity(prompt, dataset.row(index).reply)), digest(prompt.messages, content), content
    counts = [sum(item.kind == kind for item in media) for kind in KINDS]
    counts += sum(item.cropped for item in media), sum(item.span is not None for item in media)
    clips = [item.sound or item for item in media if item.sound or item.kind == "audio"]
    sound = clips[0].stored_rate if clips else 0, sum(len(clip.data) / clip.rate for clip in clips)
    return *digests, *lengths, *counts, *sound


def columns_of(dataset: Dataset) -> set[str]:
    """The names that any row has, with ours for those that go by another."""
    names = {name for table in dataset.tables for name in table.columns}
    found = find_columns(tuple(names), tuple(dataset.settings.columns.items()))
    return names | {ours for ours, path in found.items() if _is_filled(dataset, path)}


def _is_filled(dataset: Dataset, path: tuple[str, ...]) -> bool:
    return len(path) == 1 or (bool(path) and any(dig(row, path) is not None for row in dataset.rows))


def check_columns(dataset: Dataset) -> None:
    names, settings = columns_of(dataset), dataset.settings
    stored = tuple({name for table in dataset.tables for name in table.columns})
    listing = f"Its columns are: {', '.join(sorted(stored))}."
    for ours, theirs in settings.columns.items():
        if theirs is not None and not _is_filled(dataset, path_to(theirs, stored)):
            raise UserError(f"data.columns.{ours} is '{theirs}', but {dataset.name} has no such column. {listing}")
    if names and "prompt" not in names and settings.template is None and not dataset.holds_tasks:
        raise UserError(
            f"{dataset.name} has no 'prompt' column. Name yours in data.columns.prompt, or set data.template. {listing}"
        )


def _check_length(prompt: Prompt, limit: int | None) -> None:
    if limit and len(prompt.token_ids) > limit:
        raise UserError(
            f"the prompt has {len(prompt.token_ids)} tokens with its media, over data.max_prompt_tokens ({limit})"
        )


def _identity(prompt: Prompt, reply: str | None) -> bytes:
    """What a resumed run must find unchanged: the text, the plain columns and the media, but not where it lies."""
    plain = {
        str(name): value
        for name, value in prompt.row.items()
        if not any(value is prompt.row.get(own) for own in ("prompt", *KINDS))
    }
    # Shapes, not samples: decoders and resamplers differ in their last bits from one release to the next.
    media = [(item.kind, np.shape(item.data), item.span) for item in prompt.media]
    facts = [prompt.messages, reply, sorted(plain.items()), media]
    return json.dumps(facts, skipkeys=True, default=lambda value: type(value).__name__).encode()
