"""The data set: rows that become prompts on demand, so that their media is never all in memory."""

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
from lightrft.data.workers import Prefetcher
from lightrft.errors import UserError
from lightrft.types import Kind, Media, Message, Prompt

Rows = Sequence[Mapping[str, Any]]


class Reader(Protocol):
    """What a data set needs from a model's `Family`. None of it loads weights."""

    kinds: tuple[Kind, ...]
    sample_rate: int
    longest_audio: float | None
    frame_pixels: int
    tokenizer: Any

    def build_prompt(
        self, row_id: str, row: dict[str, Any], messages: list[Message], media: list[Media], index: int = -1
    ) -> Prompt:
        """Tokenize a row's messages and turn its media into model kwargs. See `Family.build_prompt`."""


def source_names(source: Any, settings: DataConfig) -> list[str]:
    """List the sources that `data.train` or `data.eval` names. Rows given in Python name none."""
    if isinstance(source, str | Path):
        return [str(source)]
    return list(source) if type(source) in (list, dict) and source in (settings.train, settings.eval) else []


class Dataset:
    """The rows of one or more sources. It picks each step's rows, decodes their media and builds their prompts."""

    holds_tasks = False

    def __init__(self, source: Any, name: str, settings: DataConfig, reader: Reader, held_out: bool = False) -> None:
        """`source` is rows, a name, `settings.train` or `settings.eval`. `held_out` prefers a test split."""
        self.settings, self.reader = settings, reader
        names = source_names(source, settings)
        sources = [open_source(path, settings, held_out) for path in names] or [[from_python(source, name)]]
        self.tables = [table for tables in sources for table in tables]
        self.name = self.tables[0].name if len(self.tables) == 1 else ", ".join(names)
        self._starts = [0, *accumulate(len(table.rows) for table in self.tables)]
        ends = [self._starts[count] for count in accumulate(map(len, sources), initial=0)]
        self.sources = list(zip(names or [name], (range(*pair) for pair in pairwise(ends)), strict=True))
        if empty := [source_name for source_name, rows in self.sources if not rows]:
            raise UserError(f"{empty[0]} has no rows.")
        self.weights: list[float] = list(source.values()) if isinstance(source, dict) else []
        self.rows = Lazy(range(ends[-1]), self._raw)
        # Validation sets these, and narrows the first two when bad rows are skipped.
        self.usable: Sequence[int] = range(ends[-1])
        self.usable_by_source: list[Sequence[int]] = [rows for _, rows in self.sources]
        self.fingerprint = ""  # of the rows and their media
        self.has_media = False
        self._prefetcher = Prefetcher({}, 0)

    def place(self, index: int) -> tuple[Table, int]:
        """Return the table that holds a row, and the row's index in that table."""
        table_index = bisect_right(self._starts, index) - 1
        return self.tables[table_index], index - self._starts[table_index]

    def row(self, index: int) -> Row:
        """Parse one row into chat messages and undecoded media."""
        return parse_row(self.rows[index], self.settings)

    def rows_for_step(self, step: int, size: int, seed: int) -> list[int]:
        """Return the indices of the `size` rows that a step trains on."""
        if self.weights:
            return mixed_rows_for_step(self.usable_by_source, self.weights, step, size, seed)
        return rows_for_step(self.usable, step, size, seed)

    def prompt(self, index: int) -> Prompt:
        """Decode one row's media and build its prompt."""
        return self._prepared(index, *self._decode_row(index, self.row(index)))

    def prompts(self, rows: Sequence[int], upcoming: Sequence[int] = ()) -> list[Prompt]:
        """Build the prompts of `rows`, then start to prefetch the media of `upcoming` for the next call."""
        if not (self.settings.workers and self.has_media):
            return [self.prompt(index) for index in rows]
        prefetched = self._prefetcher.results
        missing = self._prefetch([index for index in rows if index not in prefetched])
        try:
            results = prefetched | missing.results
            prompts = [self._prepared(index, *results[index].result()) for index in rows]
        finally:
            missing.close()
        if upcoming:
            self.close()
            self._prefetcher = self._prefetch(upcoming)
        return prompts

    def close(self) -> None:
        """Drop the prefetched media, and wait for its threads."""
        self._prefetcher.close()

    def _prefetch(self, rows: Sequence[int]) -> Prefetcher:
        # Rows are read and tokenised on this thread: neither a user's sequence nor a tokenizer is safe on others.
        jobs = {index: partial(self._decode_row, index, self.row(index)) for index in rows}
        return Prefetcher(jobs, self.settings.workers)

    def _raw(self, index: int) -> Any:
        table, position = self.place(index)
        return table.rows[position]

    def _decode_row(self, index: int, row: Row) -> tuple[Row, list[Media]]:
        table, _ = self.place(index)
        return row, [decode(kind, source, table.base, self.reader, self.settings) for kind, source in row.media]

    def _prepared(self, index: int, row: Row, media: list[Media]) -> Prompt:
        return self.reader.build_prompt(row.name(index), row.fields, row.messages, media, index)


def decode(kind: Kind, source: Any, base: Path, reader: Reader, settings: DataConfig) -> Media:
    """Decode one clip, image or video as the model needs it. A relative path starts at `base`."""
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
