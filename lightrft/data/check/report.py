"""The report of a validation: its problems, its statistics, and whether the run may go on."""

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

# A valid row's record. `key` finds it in the cache, `identity` pins it for a resume, and `question` and `media` find
# it in another set. `seconds` is its sound in all, and `rate` that of its first clip as stored.
_DIGESTS = ("key", "identity", "question", "media")
_COUNTS = ("tokens", "reply_tokens", *KINDS, "cropped", "segments", "rate")
RECORD = np.dtype([*((name, "u8") for name in _DIGESTS), *((name, "u4") for name in _COUNTS), ("seconds", "f4")])
_MOST_LISTED = 50


@dataclass
class ValidationReport:
    """The result of validating one data set: a record for each valid row, and a reason for each other."""

    dataset: Dataset
    usable: np.ndarray  # the indices of the rows that passed
    records: np.ndarray  # of those rows
    problems: dict[int, str]  # by index

    @property
    def longest(self) -> int:
        """The length in tokens of the longest prompt with its reply."""
        return int((self.records["tokens"] + self.records["reply_tokens"]).max(initial=0))

    def listing(self, most: int | None = None) -> str:
        """List the rows that have problems, or the first `most` of them."""
        lines = [f"  {label(self.dataset, index)}: {self.problems[index]}" for index in list(self.problems)[:most]]
        if left := len(self.problems) - len(lines):
            lines.append(f"  and {left:,} more, which `lightrft check` lists")
        count = f"{len(self.problems):,} of {len(self.dataset.rows):,} rows of {self.dataset.name}"
        return "\n".join([f"{count} have problems:", *lines])

    def summary(self) -> str:
        """Count the valid rows by their media, in one line."""
        if self.dataset.holds_tasks:
            return f"{self.dataset.name}: {len(self.usable):,} tasks"
        masks = {kind: self.records[kind] > 0 for kind in KINDS}
        counts: dict[str, Any] = {kind: mask.sum() for kind, mask in masks.items()}
        counts |= {"text alone": (~np.any(list(masks.values()), 0)).sum()}
        counts |= {"a segment from start to end": np.count_nonzero(self.records["segments"])}
        parts = [f"{count:,} with {kind}" for kind, count in counts.items() if count]
        return ", ".join([f"{self.dataset.name}: {len(self.usable):,} rows", *parts])

    def details(self) -> Iterator[str]:
        """Yield lines on the mix, the clips' lengths and sampling rates, and the prompts' lengths."""
        dataset, audible = self.dataset, self.records[self.records["seconds"] > 0]
        for (name, rows), weight in zip(dataset.sources, dataset.weights, strict=False):
            yield f"{name}: {len(rows):,} rows, {weight / sum(dataset.weights):.1%} of the draws"
        if len(audible):
            seconds = audible["seconds"]
            yield f"seconds of sound a row: {_percentiles(seconds, '.2f')}; {seconds.sum() / 3600:.2f} h"
            rates = Counter(audible["rate"].tolist()).most_common()
            yield "stored at: " + ", ".join(f"{rate:,} Hz ({count:,})" for rate, count in rates)
        if len(self.records) and not dataset.holds_tasks:
            yield f"prompt tokens, media expanded: {_percentiles(self.records['tokens'], ',.0f')}"


def _percentiles(values: np.ndarray, form: str) -> str:
    marks = zip(("least", "median", "95%", "most"), np.percentile(values, [0, 50, 95, 100]), strict=True)
    return ", ".join(f"{name} {value:{form}}" for name, value in marks)


def label(dataset: Dataset, index: int) -> str:
    """Name a row in a message: its number in its file, and its id."""
    table, position = dataset.place(index)
    row = table.rows[position]
    name = row.get(dataset.settings.columns.get("id") or "id") if hasattr(row, "get") else None
    return (
        f"row {position + 1}"
        + f" of {table.name}" * (len(dataset.tables) > 1)
        + ("" if name is None else f" (id {name})")
    )


def accept(*reports: ValidationReport) -> None:
    """Raise on any problem, or with `data.skip_bad_rows` leave those rows out. Then set each set's fingerprint."""
    failed = [report for report in reports if report.problems and not _can_skip(report)]
    if failed:
        lines = [report.listing(_MOST_LISTED) for report in failed]
        if all(len(report.usable) for report in failed):
            lines.append("Fix them, or set data.skip_bad_rows=true.")
        raise UserError("\n".join(lines))
    for report in reports:
        dataset, usable = report.dataset, report.usable.tolist()
        if report.problems:
            warn(f"Skipping {report.listing().replace(' have problems:', ':', 1)}")
        dataset.usable = usable
        bounds = (report.usable.searchsorted([rows.start, rows.stop]) for _, rows in dataset.sources)
        dataset.usable_by_source = [usable[first:last] for first, last in bounds]
        if dataset.weights and not all(dataset.usable_by_source):
            raise UserError(f"No row of {dataset.sources[dataset.usable_by_source.index([])][0]} is left to mix in.")
        mix = [(weight, len(rows)) for weight, rows in zip(dataset.weights, dataset.usable_by_source, strict=False)]
        dataset.fingerprint = hashlib.sha256(report.records["identity"].tobytes() + repr(mix).encode()).hexdigest()
        log(report.summary())
    warn_about_data(*reports)


def _can_skip(report: ValidationReport) -> bool:
    return report.dataset.settings.skip_bad_rows and len(report.usable) > 0


def warn_about_data(*reports: ValidationReport) -> None:
    """Warn of cropped clips, and of held-out rows that are in the training set, which is the first report's."""
    for report in reports:
        dataset, cropped = report.dataset, report.records["cropped"].sum()
        if cropped:
            warn(f"{cropped:,} clips of {dataset.name} are cropped to {dataset.reader.longest_audio:g} s.")
    for report in reports[1:]:
        same = np.isin(report.records["question"], reports[0].records["question"])
        shared = np.isin(report.records["media"], reports[0].records["media"]) & (report.records["media"] != 0) & ~same
        for rows, how in ((report.usable[same], "are also in"), (report.usable[shared], "have the media of a row in")):
            if len(rows):
                labels = [label(report.dataset, index) for index in rows[:10].tolist()]
                some = ", ".join(labels) + (", ..." if len(rows) > 10 else "")
                warn(f"{len(rows):,} held-out rows of {report.dataset.name} {how} {reports[0].dataset.name}: {some}")
