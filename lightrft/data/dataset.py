"""The data set: rows that become prompts on demand, so that their media is never all in memory.

`open_source` gives tables of raw rows. `Dataset.row` parses one into a `Row`: chat messages and undecoded media.
`Dataset.prompt` decodes that media, augments it, and has the model's family build the `Prompt`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightrft.config.data import DataConfig, named_sources
from lightrft.data.augment import Augmenter
from lightrft.data.holdout import choose_held_out
from lightrft.data.media import Reader, decode_chat
from lightrft.data.media.audio import load_audio
from lightrft.data.media.hashes import item_keys
from lightrft.data.media.locate import files_of
from lightrft.data.media.recordings import changed_recording
from lightrft.data.named import name_rows, source_names, source_weights
from lightrft.data.order import SeededRow, derive_seed, group_seeds, mixed_rows_for_step, rows_for_step
from lightrft.data.pauses import cut_table
from lightrft.data.rows import Row, add_speech_columns, parse_row
from lightrft.data.rows.chats import wording_of
from lightrft.data.rows.choices import key_readings, keys_are_indices
from lightrft.data.rows.reorder import count_movable, reordered
from lightrft.data.rows.times import refuse_unread_times
from lightrft.data.sources.catalog import from_python, open_source
from lightrft.data.sources.table import Lazy, Table
from lightrft.data.workers import Prefetcher
from lightrft.errors import RunError, UserError
from lightrft.types import Media, Prompt, Votes, seconds_of_sound
from lightrft.utils.cache import digest, stamp

Rows = Sequence[Mapping[str, Any]]
_PROBED_KEYS = 500  # rows of a table, evenly spaced
_PROBED_MEDIA = 64
_LONGEST_SPEECH = 120  # seconds. A codec encodes a clip in one pass


class Dataset:
    """The rows of one or more sources. It picks each step's rows, decodes their media and builds their prompts."""

    has_prompts = True  # false where a row only starts an interaction, which then writes what the model reads
    may_be_empty = False  # whether a row needs neither text nor media
    allows_long = False  # whether a held-out clip may be over the model's limit, to be transcribed window by window

    def __init__(
        self,
        source: Any,
        name: str,
        settings: DataConfig,
        reader: Reader,
        held_out: bool = False,
        prepare_row: Callable[[Row], None] | None = None,
    ) -> None:
        """`source` is rows, a name, `settings.train` or `settings.eval`. `held_out` prefers a test split.

        `prepare_row` changes each parsed row in place.
        """
        self.prepare_row = prepare_row
        self.settings, self.reader, self.is_held_out = settings, reader, held_out
        self.needs_prompt: bool = getattr(reader, "needs_prompt", True)
        self.speaks: bool = getattr(reader, "speaks", False)
        if settings.chat_template_kwargs:
            reader.use_template_kwargs(settings.chat_template_kwargs)
        self.shuffles = settings.shuffle_choices and not held_out
        is_augmented = settings.augment.is_on and not held_out
        self.augmenter = Augmenter(settings.augment, reader.longest_audio) if is_augmented else None
        self._open_tables(source, name)
        self.corruptions = self._open_corruptions(list(named_sources(source))) if held_out else []
        self.weights = source_weights(source)
        self.selected: Sequence[int] = range(len(self.rows))  # but for those that `eval_share` holds out
        if settings.eval_share and not held_out:
            contents = None if settings.is_legacy_run or self._has_random_media() else self.contents
            self.selected = np.flatnonzero(~choose_held_out(self.rows, contents, self.settings_of, self.name)).tolist()
        self.use(self.selected)
        # Validation sets these, and narrows the usable rows when bad ones are skipped.
        self.records: np.ndarray = np.zeros(0)  # of the usable rows
        self.fingerprint = ""  # of the rows and their media
        self.has_media = False
        self.votes: dict[int, Votes] = {}  # by row, once the starting model has answered for `consensus`
        self._prefetcher = Prefetcher({}, 0)
        self._index_keys: dict[tuple[int, str], bool] = {}  # by a table's id and a data source

    def _open_tables(self, source: Any, name: str) -> None:
        """Open each source's tables, cut their recordings if asked to, and number all of their rows in one range."""
        settings = self.settings
        names = source_names(source, settings)
        sources = [open_source(path, settings, self.is_held_out) for path in names] or [[from_python(source, name)]]
        self.tables = [table for tables in sources for table in tables]
        if settings.media_root:
            root = Path(settings.media_root).expanduser().absolute()
            if not root.is_dir():
                raise UserError(f"data.media_root is {root}, which is not a folder.")
            self.tables = [replace(table, base=root) for table in self.tables]
        self.name = self.tables[0].name if len(self.tables) == 1 else ", ".join(names)
        self._source_settings = {key: settings.with_settings(own) for key, own in settings.settings_by_source().items()}
        number_rows = partial(self._number_rows, source, names or [name], list(map(len, sources)))
        number_rows()
        if settings.cut_at_pauses and self.has_prompts:
            self.tables = [
                cut_table(table, map(self.settings_of, range(*rows)), self.needs_prompt, self.reader.longest_audio)
                for table, rows in zip(self.tables, pairwise(self._starts), strict=True)
            ]
            number_rows()

    def _number_rows(self, source: Any, names: list[str], table_counts: list[int]) -> None:
        self._starts = [0, *accumulate(len(table.rows) for table in self.tables)]
        ends = [self._starts[count] for count in accumulate(table_counts, initial=0)]
        self.sources = list(zip(names, (range(*pair) for pair in pairwise(ends)), strict=True))
        if empty := [source_name for source_name, rows in self.sources if not rows]:
            raise UserError(f"{empty[0]} has no rows.")
        self.rows = Lazy(range(self._starts[-1]), self._raw_row)
        self._data_sources, self._sets = name_rows(source, self.rows, [rows for _, rows in self.sources], self.settings)

    def _open_corruptions(self, set_names: list[str]) -> list[tuple[range, Augmenter]]:
        """The held-out rows that are corrupted, set by set, each with what changes its clips."""
        parts = [rows for _, rows in self.sources] if set_names else [range(len(self.rows))]
        named = zip(parts, map(self.settings.corruption_of_set, set_names or [""]), strict=True)
        return [(rows, Augmenter(own, None, key)) for rows, (key, own) in named if own and own.is_on]

    def corruption_of(self, index: int) -> tuple[Augmenter, int] | None:
        """Return what corrupts a held-out row, and its seed. That follows from the row's place in its own set."""
        for rows, augmenter in self.corruptions:
            if index in rows:
                return augmenter, derive_seed(augmenter.seed, "corrupt", index - rows.start)
        return None

    # From a row to its prompt

    def row(self, index: int) -> Row:
        """Parse one row into chat messages and undecoded media."""
        row = parse_row(self.rows[index], self.settings_of(index), self.needs_prompt, may_be_empty=self.may_be_empty)
        # Among options that are numbers, as many of MMLU's are, only the file's other rows tell what a key means.
        is_ambiguous = len(set(key_readings(row.fields).values())) > 1 and "answer_index" not in row.fields
        if is_ambiguous and self._has_index_keys(index):
            row.add_inferred({"answer_index": int(row.fields["answer"])})
        if self.speaks:
            add_speech_columns(row, self.rows[index], self.settings_of(index))
        if self.prepare_row:
            self.prepare_row(row)
        return row

    def clip(self, index: int, row: Row, column: str) -> Media:
        """Decode one of a row's `clips`, at the rate of the model's codec."""
        clip = load_audio(row.clips[column], self.base(index), self.reader.sample_rate)
        if column == "speech":
            columns = {name: value for name, value in row.fields.items() if name not in row.clips}
            refuse_unread_times(columns, clip, self.settings_of(index))
        if seconds_of_sound([clip]) > _LONGEST_SPEECH:
            raise UserError(f"its '{column}' is longer than {_LONGEST_SPEECH} s. Cut it into sentences")
        return clip

    def prompt(self, index: int, augment_seed: int | None = None) -> Prompt:
        """Decode one row's media and build its prompt. With a seed, it is augmented and shuffled for training."""
        row, media = self._decode_row(index, augment_seed, self.row(index))
        return self._build_prompt(index, augment_seed, row, media)

    def stored_prompt(self, index: int) -> Prompt:
        """Build a row's prompt with its media as it is stored, even if its set is corrupted."""
        if not self.corruption_of(index):
            return self.prompt(index)
        row = self.row(index)
        return self._build_prompt(index, None, row, self._stored_media(index, row))

    def _decode_row(self, index: int, augment_seed: int | None, row: Row) -> tuple[Row, list[Media]]:
        """Decode and augment a row's media. The row changes too, if its answers are times."""
        media = self._stored_media(index, row)
        self._require_unchanged(index, row, media)
        if self.augmenter and augment_seed is not None:
            changed = self.augmenter.apply(media, derive_seed(augment_seed, "augment"))
            return self.augmenter.with_scaled_times(row, media, changed), changed
        if corruption := self.corruption_of(index):
            augmenter, seed = corruption
            if media and media[0].recording:
                return row, [changed_recording(media[0], lambda whole: augmenter.apply([whole], seed)[0])]
            return row, augmenter.apply(media, seed)
        return row, media

    def _stored_media(self, index: int, row: Row) -> list[Media]:
        allow_long = self.allows_long and self.is_held_out
        return decode_chat(row.messages, row.media, self.base(index), self.reader, self.settings, allow_long)

    def _build_prompt(self, index: int, augment_seed: int | None, row: Row, media: list[Media]) -> Prompt:
        """Shuffle the row's options, and then render and tokenize it."""
        if self.shuffles and augment_seed is not None and (count := count_movable(row.fields)):
            order = np.random.RandomState(derive_seed(augment_seed, "choices") % 2**32).permutation(count).tolist()
            row = reordered(row, order, self.settings_of(index).columns.get("answer"))
        if "voice" in row.clips:
            media = [self.clip(index, row, "voice")]
        prompt = self.reader.build_row_prompt(row.name(index), row.fields, row.messages, media, index)
        prompt.augment_seed, prompt.label = augment_seed, self.label(index, row.fields)
        prompt.data_source, prompt.votes = self.data_source(index), self.votes.get(index)
        prompt.text_to_say = row.text_to_say or prompt.text_to_say
        prompt.sources, prompt.base = [source for _, source in row.media], self.base(index)
        return prompt

    def _require_unchanged(self, index: int, row: Row, media: list[Media]) -> None:
        """Raise if a file has other content than validation found. It is hashed only if its stamp has changed."""
        position = bisect_left(self.usable, index)
        if not media or position >= len(self.records) or self.usable[position] != index:
            return
        record, stamps = self.records[position], file_stamps(row, self.base(index))
        # Python's rows may give another file at each read.
        is_rewritten = digest(list(stamps)) == record["files"] and digest(list(stamps.values())) != record["stamps"]
        if is_rewritten and media_digest(media) != record["media"]:
            raise RunError(
                f"{' or '.join(stamps)}, of {self.label(index, row.fields)} in {self.name}, has been overwritten "
                "since the rows were checked. Restore it to go on, or start a new run."
            )

    def _has_index_keys(self, index: int) -> bool:
        """Whether the answers of the rows in this one's table and source are indices."""
        (table, position), data_source = self.place(index), self.data_source(index)
        start = index - position

        def probed_rows() -> Iterator[dict[str, Any]]:
            rows = self.rows_by_source(range(start, start + len(table.rows)))[data_source]
            for other in rows[:: 1 + len(rows) // _PROBED_KEYS]:
                with suppress(UserError):  # validation names that row
                    yield parse_row(self.rows[other], self.settings_of(other), self.needs_prompt).fields

        if (id(table), data_source) not in self._index_keys:
            self._index_keys[id(table), data_source] = keys_are_indices(probed_rows())
        return self._index_keys[id(table), data_source]

    def rotated(self, prompt: Prompt, by: int) -> Prompt | None:
        """Move each of an unshuffled prompt's options `by` places on. None if it has no options that can be moved."""
        if not (count := count_movable(prompt.row)):
            return None
        parsed = self.row(prompt.index)
        row = Row(prompt.row, parsed.messages, parsed.media, None)
        answer_column = self.settings_of(prompt.index).columns.get("answer")
        row = reordered(row, [(place - by) % count for place in range(count)], answer_column)
        return self._build_prompt(prompt.index, None, row, prompt.media)

    def variants(self, index: int, prompt: Prompt) -> list[Prompt]:
        """Build the prompts that show whether a row will work with any seed: its extreme lengths, and a shuffle."""
        row = self.row(index)
        extremes = self.augmenter.extremes(prompt.media) if self.augmenter else []
        if self.shuffles and not extremes:
            extremes = [prompt.media]
        return [self._build_prompt(index, 0, row, media) for media in extremes]

    # The rows of a step

    def rows_for_step(self, step: int, size: int, seed: int) -> list[int]:
        """Return the indices of the `size` rows that a step trains on."""
        if self.weights:
            return mixed_rows_for_step(self.usable_by_source, self.weights, step, size, seed)
        return rows_for_step(self.usable, step, size, seed)

    def seeded_rows_for_step(self, step: int, size: int, seed: int) -> list[SeededRow]:
        """Return a step's rows, each with its group's seed."""
        rows = self.rows_for_step(step, size, seed)
        return list(map(SeededRow, rows, group_seeds(rows, step, seed)))

    def prompts(self, rows: Sequence[int | SeededRow], upcoming: Sequence[int | SeededRow] = ()) -> list[Prompt]:
        """Build the prompts of `rows`, then start to prefetch the media of `upcoming` for the next call."""
        seeded_rows = self._as_pairs(rows)
        if not (self.settings.workers and self.has_media):
            return [self.prompt(*pair) for pair in seeded_rows]
        prefetched = self._prefetcher.results
        missing = self._prefetch([pair for pair in seeded_rows if pair not in prefetched])
        try:
            results = prefetched | missing.results
            prompts = [self._build_prompt(*pair, *results[pair].result()) for pair in seeded_rows]
        finally:
            missing.close()
        if upcoming:
            self.close()
            # A file that goes missing must fail its own step, and so must a row of Python's that cannot be parsed.
            with suppress(UserError):
                self._prefetcher = self._prefetch(self._as_pairs(upcoming))
        return prompts

    def _as_pairs(self, rows: Sequence[int | SeededRow]) -> list[tuple[int, int | None]]:
        """Pair each row's index with its seed, or with None if the row is taken as it is."""
        varies = self.augmenter or self.shuffles
        return [
            (row.index, row.seed if varies else None) if isinstance(row, SeededRow) else (row, None) for row in rows
        ]

    def _prefetch(self, seeded_rows: list[tuple[int, int | None]]) -> Prefetcher:
        # Rows are read and tokenised on this thread: neither a user's sequence nor a tokenizer is safe on others.
        jobs = {(index, seed): partial(self._decode_row, index, seed, self.row(index)) for index, seed in seeded_rows}
        return Prefetcher(jobs, self.settings.workers)

    def close(self) -> None:
        """Drop the prefetched media, and wait for its threads."""
        self._prefetcher.close()

    # Which rows are in the set

    def use(self, rows: Sequence[int]) -> None:
        """Narrow the usable rows to these, which are in ascending order."""
        self.usable = rows
        bounds = ((bisect_left(rows, part.start), bisect_left(rows, part.stop)) for _, part in self.sources)
        self.usable_by_source = [rows[first:last] for first, last in bounds]

    def held_out_share(self) -> Self:
        """Return the rows that `data.eval_share` leaves out of this training set, as a data set of their own."""
        share = copy(self)
        share.name, share.is_held_out, share.weights = f"the held-out share of {self.name}", True, []
        share.augmenter, share.shuffles, share._prefetcher = None, False, Prefetcher({}, 0)
        share.records, share.corruptions = np.zeros(0), self._open_corruptions([])
        share.selected = np.setdiff1d(range(len(self.rows)), self.selected).tolist()
        share.use(share.selected)
        return share

    def contents(self, index: int) -> tuple[list[str | Path], int]:
        """Return the `item_keys` of a row's media, and a hash of its text."""
        row, base = self.row(index), self.base(index)
        return [key for _, source in row.media for key in item_keys(source, base)], digest(wording_of(row.messages))

    def question_digest(self, prompt: Prompt, content: int) -> int:
        """Hash what the model is given, with `content` as its `media_digest`. Two rows are equal if this is."""
        sounds = [item.sound for item in prompt.media] + [prompt.voice]
        return digest(wording_of(prompt.messages), content, [sound.data for sound in sounds if sound])

    def _has_random_media(self) -> bool:
        """Whether rows give other media at each read, as those of a torch `Dataset` that augments do."""
        for index in range(0, len(self.rows), 1 + len(self.rows) // _PROBED_MEDIA):
            with suppress(UserError, OSError, TypeError, ValueError):  # validation names that row
                if not isinstance(self.place(index)[0].rows, Lazy) and self.contents(index) != self.contents(index):
                    return True
        return False

    # Where a row comes from

    def place(self, index: int) -> tuple[Table, int]:
        """Return the table that holds a row, and the row's index in that table."""
        table_index = bisect_right(self._starts, index) - 1
        return self.tables[table_index], index - self._starts[table_index]

    def data_source(self, index: int) -> str:
        """Return the name of a row's source, or "" if it has none."""
        return self._data_sources[index] if index < len(self._data_sources) else ""

    def held_out_set(self, index: int) -> str:
        """Return the name under which a held-out row is also scored: its set's, or else its source's, or ""."""
        return self._sets[index] if self._sets else ""

    def settings_of(self, index: int) -> DataConfig:
        """Return the settings that a row is read with, which hold its source's own."""
        return self._source_settings.get(self.data_source(index), self.settings)

    def rows_by_source(self, rows: Sequence[int] | None = None) -> Mapping[str, Sequence[int]]:
        """Group `rows`, or all rows, by their data sources."""
        rows = range(len(self.rows)) if rows is None else rows
        return _grouped(rows, self.data_source) if self._data_sources else {"": rows}

    def rows_by_set(self) -> Mapping[str, Sequence[int]]:
        """Group the usable rows by their held-out sets."""
        return _grouped(self.usable, self.held_out_set)

    def base(self, index: int) -> Path:
        """Return the folder that a row's relative paths start from."""
        return self.place(index)[0].base

    def label(self, index: int, fields: Any = None) -> str:
        """Name a row for a reader: its number in its file, from 1, and its id. `fields` spares reading it again."""
        table, position = self.place(index)
        row = table.rows[position] if fields is None else fields
        name = row.get(self.settings_of(index).columns.get("id") or "id") if hasattr(row, "get") else None
        label = f"row {table.number(position)}" + (f" of {table.name}" if len(self.tables) > 1 else "")
        return label if name is None else f"{label} (id {name})"

    def _raw_row(self, index: int) -> Any:
        table, position = self.place(index)
        return table.rows[position]


def _grouped(rows: Sequence[int], name_of: Callable[[int], str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for index in rows:
        groups.setdefault(name_of(index), []).append(index)
    return groups


def file_stamps(row: Row, base: Path) -> dict[str, tuple[int, int, int]]:
    """Return the stamp of each file of a row's media, by its path."""
    sources = [*(source for _, source in row.media), *row.clips.values()]
    return {str(file): stamp(file) for source in sources for file in files_of(source, base)}


def media_digest(media: list[Media]) -> int:
    """Hash decoded media. 0 for none."""
    return digest([item.recording.digest if item.recording else item.data for item in media]) if media else 0
