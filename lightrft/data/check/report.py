"""What a check found, and how it is told."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightrft.data.dataset import Dataset
from lightrft.errors import UserError
from lightrft.types import KINDS
from lightrft.utils.console import log, warn

# Of a row that passed. `key` finds it in the cache, `identity` pins it for a resume, and `question` and `media` find
# it in another set. `seconds` is its sound in all, and `rate` that of its first clip as stored.
_DIGESTS = ("key", "identity", "question", "media")
_COUNTS = ("tokens", "reply_tokens", *KINDS, "cropped", "segments", "rate")
RECORD = np.dtype([*((name, "u8") for name in _DIGESTS), *((name, "u4") for name in _COUNTS), ("seconds", "f4")])
_MOST_LISTED = 50


@dataclass
class ValidationReport:
    dataset: Dataset
    usable: np.ndarray  # the indices of the rows that passed
    records: np.ndarray  # of those rows
    problems: dict[int, str]  # by index

    @property
    def longest(self) -> int:
        """The most tokens of any sample."""
        return int((self.records["tokens"] + self.records["reply_tokens"]).max(initial=0))

    def listing(self, most: int | None = None) -> str:
        lines = [f"  {label(self.dataset, index)}: {self.problems[index]}" for index in list(self.problems)[:most]]
        if left := len(self.problems) - len(lines):
            lines.append(f"  and {left:,} more, which `lightrft check` lists")
        count = f"{len(self.problems):,} of {len(self.dataset.rows):,} rows of {self.dataset.name}"
        return "\n".join([f"{count} have problems:", *lines])

    def summary(self) -> str:
        if self.dataset.holds_tasks:
            return f"{self.dataset.name}: {len(self.usable):,} tasks"
        kinds = {kind: self.records[kind] > 0 for kind in KINDS}
        counts: dict[str, Any] = {kind: own.sum() for kind, own in kinds.items()}
        counts |= {"text alone": (~np.any(list(kinds.values()), 0)).sum()}
        counts |= {"a segment from start to end": np.count_nonzero(self.records["segments"])}
        parts = [f"{count:,} with {kind}" for kind, count in counts.items() if count]
        return ", ".join([f"{self.dataset.name}: {len(self.usable):,} rows", *parts])

    def details(self) -> Iterator[str]:
        dataset, heard = self.dataset, self.records[self.records["seconds"] > 0]
        for (name, rows), weight in zip(dataset.sources, dataset.weights, strict=False):
            yield f"{name}: {len(rows):,} rows, {weight / sum(dataset.weights):.1%} of the draws"
        if len(heard):
            yield f"seconds of sound a row: {_spread(heard['seconds'], '.2f')}; {heard['seconds'].sum() / 3600:.2f} h"
            rates = Counter(heard["rate"].tolist()).most_common()
            yield "stored at: " + ", ".join(f"{rate:,} Hz ({count:,})" for rate, count in rates)
        if len(self.records) and not dataset.holds_tasks:
            yield f"prompt tokens, media expanded: {_spread(self.records['tokens'], ',.0f')}"


def _spread(values: np.ndarray, form: str) -> str:
    marks = zip(("least", "median", "95%", "most"), np.percentile(values, [0, 50, 95, 100]), strict=True)
    return ", ".join(f"{name} {value:{form}}" for name, value in marks)


def label(dataset: Dataset, index: int) -> str:
    table, at = dataset.place(index)
    row = table.rows[at]
    name = row.get(dataset.settings.columns.get("id") or "id") if hasattr(row, "get") else None
    return f"row {at + 1}" + f" of {table.name}" * (len(dataset.tables) > 1) + ("" if name is None else f" (id {name})")


def accept(*sets: ValidationReport) -> None:
    """Stop on any problem, or with `data.skip_bad_rows` list those rows and leave them out."""
    if bad := [own for own in sets if own.problems and not (len(own.usable) and own.dataset.settings.skip_bad_rows)]:
        remedy = ["Mend them, or set data.skip_bad_rows=true."] if all(len(own.usable) for own in bad) else []
        raise UserError("\n".join([*(own.listing(_MOST_LISTED) for own in bad), *remedy]))
    for found in sets:
        dataset, usable = found.dataset, found.usable.tolist()
        if found.problems:
            warn(f"Skipping {found.listing().replace(' have problems:', ':', 1)}")
        dataset.usable = usable
        bounds = (found.usable.searchsorted([rows.start, rows.stop]) for _, rows in dataset.sources)
        dataset.usable_by_source = [usable[first:last] for first, last in bounds]
        if dataset.weights and not all(dataset.usable_by_source):
            raise UserError(f"No row of {dataset.sources[dataset.usable_by_source.index([])][0]} is left to mix in.")
        mix = [(weight, len(rows)) for weight, rows in zip(dataset.weights, dataset.usable_by_source, strict=False)]
        dataset.fingerprint = hashlib.sha256(found.records["identity"].tobytes() + repr(mix).encode()).hexdigest()
        log(found.summary())
    warn_of(*sets)


def warn_of(*sets: ValidationReport) -> None:
    """What is allowed, but may not be meant. Every set after the first is held out from it."""
    for found in sets:
        if cropped := found.records["cropped"].sum():
            warn(f"{cropped:,} clips of {found.dataset.name} are cropped to {found.dataset.reader.longest_audio:g} s.")
    for found in sets[1:]:
        same = np.isin(found.records["question"], sets[0].records["question"])
        shared = np.isin(found.records["media"], sets[0].records["media"]) & (found.records["media"] != 0) & ~same
        for rows, how in ((found.usable[same], "are also in"), (found.usable[shared], "have the media of a row in")):
            if len(rows):
                some = ", ".join(label(found.dataset, index) for index in rows[:10].tolist()) + ", ..." * (
                    len(rows) > 10
                )
                warn(f"{len(rows):,} held-out rows of {found.dataset.name} {how} {sets[0].dataset.name}: {some}")
