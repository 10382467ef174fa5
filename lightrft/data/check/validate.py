"""Validate a data set in one pass, before any weights load, and name every row that would fail or mislead later."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightrft.data.check.cache import ValidationCache
from lightrft.data.check.report import RECORD, ValidationReport
from lightrft.data.check.unused_media import check_unused_media
from lightrft.data.columns import column_path, find_columns, get_nested
from lightrft.data.dataset import Dataset
from lightrft.data.workers import in_parallel
from lightrft.errors import UserError
from lightrft.types import KINDS, Prompt
from lightrft.utils import distributed
from lightrft.utils.cache import digest
from lightrft.utils.console import log

# Returns the most tokens that may follow the prompt, or raises a `UserError`. It may run in a worker, or be cached.
RowCheck = Callable[[int, Prompt], int | None]
_CHUNK_ROWS = 32
_PROGRESS_SECONDS = 30


def validate_rows(dataset: Dataset, row_check: RowCheck, rules: Any = None) -> ValidationReport:
    """Validate every row. Each rank takes a share, and all get the full report. For `rules`, see `ValidationCache`."""
    cache, total = ValidationCache(dataset, rules, RECORD), len(dataset.rows)
    chunks = [range(start, min(start + _CHUNK_ROWS, total)) for start in range(0, total, _CHUNK_ROWS)]
    local_chunks = distributed.local_share(chunks)
    validate_chunk = partial(_validate_chunk, dataset, row_check, cache)
    local_results, logged_at = [], time.monotonic()
    for result in in_parallel(validate_chunk, local_chunks, dataset.settings.workers):
        local_results.append(result)
        if time.monotonic() - logged_at > _PROGRESS_SECONDS:
            logged_at = time.monotonic()
            log(f"Checked {len(local_results) / len(local_chunks):.0%} of the {total:,} rows of {dataset.name}")
    results = distributed.join_shares(local_results)
    records = np.concatenate([chunk_records for chunk_records, _ in results])
    problems = {index: reason for _, chunk_problems in results for index, reason in chunk_problems.items()}
    if distributed.rank() == 0:
        cache.save(records)
    dataset.has_media = any(records[kind].any() for kind in KINDS)
    return ValidationReport(dataset, np.delete(np.arange(total), list(problems)), records, problems)


def _validate_chunk(
    dataset: Dataset, row_check: RowCheck, cache: ValidationCache, rows: range
) -> tuple[np.ndarray, dict[int, str]]:
    records, problems = [], {}
    for index in rows:
        try:
            key = cache.key(index)  # before the files are read, so that a change in between is seen next time
            records.append(cache.get(key) or (key, *_validate_row(dataset, index, row_check)))
        except (UserError, OSError, UnicodeError) as error:
            problems[index] = str(error)
    return np.array(records, RECORD), problems


def _validate_row(dataset: Dataset, index: int, row_check: RowCheck) -> tuple[float, ...]:
    """Decode and check one row, and return its `RECORD` without the key."""
    prompt = dataset.prompt(index)
    if not dataset.holds_tasks:
        check_unused_media(dataset, prompt)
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
    """Return the columns that any row has, plus the standard ones that go by another name."""
    names = {name for table in dataset.tables for name in table.columns}
    paths = find_columns(tuple(names), tuple(dataset.settings.columns.items()))
    return names | {column for column, path in paths.items() if _is_filled(dataset, path)}


def _is_filled(dataset: Dataset, path: tuple[str, ...]) -> bool:
    return len(path) == 1 or (bool(path) and any(get_nested(row, path) is not None for row in dataset.rows))


def check_columns(dataset: Dataset) -> None:
    """Raise if `data.columns` names a missing column, or if nothing gives the rows a prompt."""
    names, settings = columns_of(dataset), dataset.settings
    stored = tuple({name for table in dataset.tables for name in table.columns})
    listing = f"Its columns are: {', '.join(sorted(stored))}."
    for column, source_column in settings.columns.items():
        if source_column is not None and not _is_filled(dataset, column_path(source_column, stored)):
            raise UserError(
                f"data.columns.{column} is '{source_column}', but {dataset.name} has no such column. {listing}"
            )
    if names and "prompt" not in names and settings.template is None and not dataset.holds_tasks:
        raise UserError(
            f"{dataset.name} has no 'prompt' column. Name yours in data.columns.prompt, or set data.template. {listing}"
        )


def _check_length(prompt: Prompt, limit: int | None) -> None:
    if limit and len(prompt.token_ids) > limit:
        raise UserError(
            f"the prompt has {len(prompt.token_ids)} tokens with its media, over data.max_prompt_tokens ({limit}). "
            "Raise that, or set it to null"
        )


def _identity(prompt: Prompt, reply: str | None) -> bytes:
    """Serialize what a resumed run must find unchanged: the text, the other columns and the media, but no path."""
    plain = {
        str(name): value
        for name, value in prompt.row.items()
        if not any(value is prompt.row.get(column) for column in ("prompt", *KINDS))
    }
    # Shapes, not samples: decoders and resamplers differ in their last bits from one release to the next.
    media = [(item.kind, np.shape(item.data), item.span) for item in prompt.media]
    content = [prompt.messages, reply, sorted(plain.items()), media]
    return json.dumps(content, skipkeys=True, default=lambda value: type(value).__name__).encode()
