"""A data set: rows that become prompts on demand, so that their media is never all in memory."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Protocol

from lightrft.config.data import DataConfig
from lightrft.data.media.audio import load_audio
from lightrft.data.media.image import load_image
from lightrft.data.media.video import load_video
from lightrft.data.order import mixed_rows_for_step, rows_for_step
from lightrft.data.rows import Row, parse_row
from lightrft.data.sources.catalog import from_python, open_source
from lightrft.data.sources.table import Lazy, Table
from lightrft.data.workers import Ahead
from lightrft.errors import UserError
from lightrft.types import Kind, Media, Message, Prompt

Rows = Sequence[Mapping[str, Any]]


class Reader(Protocol):
    """What a data set needs of a model's family. None of it takes weights."""

    kinds: tuple[Kind, ...]
    sample_rate: int
    longest_audio: float | None
    frame_pixels: int
    tokenizer: Any

    def build_prompt(
        self, row_id: str, row: dict[str, Any], messages: list[Message], media: list[Media], index: int = -1
    ) -> Prompt:
        """See `Family.build_prompt`."""


def source_names(source: Any, settings: DataConfig) -> list[str]:
    """What `data.train` or `data.eval` names. Rows in Python name nothing."""
    if isinstance(source, str | Path):
        return [str(source)]
    return list(source) if type(source) in (list, dict) and source in (settings.train, settings.eval) else []


class Dataset:
    holds_tasks = False

    def __init__(self, source: Any, name: str, settings: DataConfig, reader: Reader, held_out: bool = False) -> None:
        """`source` is rows, a name, `settings.train` or `settings.eval`. `held_out` prefers a test split."""
        self.settings, self.reader, names = settings, reader, source_names(source, settings)
        sources = [open_source(own, settings, held_out) for own in names] or [[from_python(source, name)]]
        self.tables = [table for tables in sources for table in tables]
        self.name = self.tables[0].name if len(self.tables) == 1 else ", ".join(names)
        self._starts = [0, *accumulate(len(table.rows) for table in self.tables)]
        ends = [self._starts[count] for count in accumulate(map(len, sources), initial=0)]
        self.sources = list(zip(names or [name], (range(*pair) for pair in pairwise(ends)), strict=True))
        if empty := [own for own, rows in self.sources if not rows]:
            raise UserError(f"{empty[0]} has no rows.")
        self.weights: list[float] = list(source.values()) if isinstance(source, dict) else []
        self.rows = Lazy(range(ends[-1]), self._raw)
        # `check` sets these, and narrows the first two when bad rows are skipped.
        self.usable: Sequence[int] = range(ends[-1])
        self.usable_by_source: list[Sequence[int]] = [rows for _, rows in self.sources]
        self.fingerprint = ""  # of the rows and their media
        self.has_media = False
        self._ahead = Ahead({}, 0)

    def place(self, index: int) -> tuple[Table, int]:
        """A row's table, and its index there."""
        at = bisect_right(self._starts, index) - 1
        return self.tables[at], index - self._starts[at]

    def row(self, index: int) -> Row:
        return parse_row(self.rows[index], self.settings)

    def rows_for_step(self, step: int, size: int, seed: int) -> list[int]:
        if self.weights:
            return mixed_rows_for_step(self.usable_by_source, self.weights, step, size, seed)
        return rows_for_step(self.usable, step, size, seed)

    def prompt(self, index: int) -> Prompt:
        return self._prepared(index, *self._decoded(index, self.row(index)))

    def prompts(self, rows: Sequence[int], upcoming: Sequence[int] = ()) -> list[Prompt]:
        """Workers decode these rows' media, and then that of `upcoming`, which they hold for a later call."""
        if not (self.settings.workers and self.has_media):
            return [self.prompt(index) for index in rows]
        held = self._ahead.results
        rest = self._start([index for index in rows if index not in held])
        try:
            results = held | rest.results
            prompts = [self._prepared(index, *results[index].result()) for index in rows]
        finally:
            rest.close()
        if upcoming:
            self.close()
            self._ahead = self._start(upcoming)
        return prompts

    def close(self) -> None:
        """Drop what is decoded ahead, and wait for its threads."""
        self._ahead.close()

    def _start(self, rows: Sequence[int]) -> Ahead:
        # Rows are read and tokenised on this thread: neither a user's sequence nor a tokenizer is safe on others.
        return Ahead({index: partial(self._decoded, index, self.row(index)) for index in rows}, self.settings.workers)

    def _raw(self, index: int) -> Any:
        table, at = self.place(index)
        return table.rows[at]

    def _decoded(self, index: int, row: Row) -> tuple[Row, list[Media]]:
        return row, [decode(*item, self.place(index)[0].base, self.reader, self.settings) for item in row.media]

    def _prepared(self, index: int, row: Row, media: list[Media]) -> Prompt:
        return self.reader.build_prompt(row.name(index), row.fields, row.messages, media, index)


def decode(kind: Kind, source: Any, base: Path, reader: Reader, settings: DataConfig) -> Media:
    if kind not in reader.kinds:
        raise UserError(
            f"the row has {kind}, but this model reads only {', '.join(('text', *reader.kinds))}. "
            f"data.columns.{kind}=null leaves that column out"
        )
    if kind == "image":
        return load_image(source, base)
    if kind == "audio":
        return load_audio(source, base, reader.sample_rate, reader.longest_audio, settings.crop_audio)
    # Twice the model's budget, so that its own processor still does the last resize.
    video = load_video(source, base, settings.video, 2 * reader.frame_pixels)
    if settings.video.sound:
        try:
            video.sound = decode("audio", source, base, reader, settings)
        except UserError as error:
            raise UserError(f"{error}, and data.video.sound is on") from None
        video.cropped = video.sound.cropped
    return video
