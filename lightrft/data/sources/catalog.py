"""Resolve a source (a file, folder, glob, hub data set or rows in Python) to its tables."""

import glob
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightrft.config.data import DataConfig
from lightrft.data.sources.files import SUFFIXES, open_file
from lightrft.data.sources.table import Table
from lightrft.errors import UserError
from lightrft.utils.console import warn

HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")
_SEQUENCE = ("len", "getitem")
_SHARD = re.compile(r"[-_.]?(?<![-_.]v)(?<!\d)(?P<number>\d+)(-of-(?P<total>\d+).*)?$")  # _v1 is a version


class NoSplitError(UserError):
    """A folder or hub data set lacks the split that was asked for."""


def open_source(source: str, settings: DataConfig, held_out: bool) -> list[Table]:
    """Open the tables that `source` names. `held_out` takes a test or validation split instead of train."""
    name, subset, split = source, settings.subset, None if held_out else settings.split
    if "#" in source and not Path(source).expanduser().exists():
        name, _, part = source.rpartition("#")
        subset, _, split = part.rpartition("/")
        subset = subset or settings.subset
        if not has_splits(name):
            raise UserError(f"{source}: only a folder or a hub data set has splits, and {name} is neither.")
    path = Path(name).expanduser()
    default_splits = HELD_OUT if held_out else ("train",)
    wanted = (split,) if split else default_splits
    if not has_splits(name):
        matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
        files = [file for file in matches if file == path or file.suffix.lower() in SUFFIXES]
        if not files:
            raise UserError(f"There is no file of rows at {path}. Paths are relative to {Path.cwd()}.")
        if not path.exists() and (missing := _missing_shards(files)):  # a glob may mean to take only some
            warn(f"{source} leaves out {missing}.")
        return [open_file(file) for file in files]
    if not path.exists():
        return [_from_datasets(name, subset, wanted)]
    path = path / (subset or "")
    if subset and not path.is_dir():
        raise UserError(f"{name} has no folder for the subset '{subset}'. Name one in data.subset.")
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return [replace(_from_datasets(str(path), None, wanted, split), base=path.absolute())]
    return [open_file(file) for file in _files_of_split(path, wanted, split)]


def has_splits(source: str) -> bool:
    """Return whether a source can have splits: it is a folder, or may be a data set on the hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path.is_dir()
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not Path(path.parts[0]).exists()
    return bool(is_name) and path.suffix.lower() not in SUFFIXES


def from_python(rows: Any, name: str) -> Table:
    """Wrap a sequence of dicts, a torch `Dataset` or a `datasets.Dataset` as a table."""
    if isinstance(rows, Mapping) or hasattr(rows, "iloc") or not all(hasattr(rows, f"__{n}__") for n in _SEQUENCE):
        raise UserError(f"{name} should be a sequence of dicts or a datasets.Dataset, not {type(rows).__name__}.")
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":  # a transform must run
        from lightrft.data.sources.arrow import from_datasets

        return from_datasets(name, rows)
    all_rows = (rows[index] for index in range(len(rows)))
    return Table(name, rows, {str(column) for row in all_rows if isinstance(row, Mapping) for column in row})


def _from_datasets(name: str, subset: str | None, wanted: Collection[str], split: str | None = None) -> Table:
    import datasets

    from lightrft.data.sources.arrow import from_datasets

    try:
        loaded = datasets.load_from_disk(name) if Path(name).exists() else datasets.load_dataset(name, subset)
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise UserError(
            f"{name} is neither a file, a folder nor a hub data set that loads (data.subset: {subset}): {error}"
        ) from None
    if not isinstance(loaded, Mapping) and not split:
        return from_datasets(name, loaded)
    splits = list(loaded) if isinstance(loaded, Mapping) else []
    chosen = next((candidate for candidate in wanted if candidate in splits), None)
    if not chosen:
        raise _no_split(name, wanted, splits)
    return from_datasets(f"{name}#{chosen}", loaded[chosen])


def _files_of_split(folder: Path, wanted: Collection[str], split: str | None) -> list[Path]:
    """Find the shards of a split, which names the file or a folder above it, or else is a word in its name."""
    all_files = (file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
    files = sorted(file for file in all_files if not any(part.startswith(".") for part in file.parts))

    def has_word(file: Path, name: str) -> bool:
        return bool(re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", file.stem, re.IGNORECASE))

    def named(name: str) -> list[Path]:
        exact = [file for file in files if name in (file.stem, _SHARD.sub("", file.stem), *file.parent.parts)]
        matches = exact or [file for file in files if has_word(file, name)]
        if name in HELD_OUT:  # train_val.jsonl is not held out
            train = set(named("train"))
            return [file for file in matches if file not in train and (exact or not has_word(file, "train"))]
        return matches

    is_unsplit = not split and not any(map(named, ("train", *HELD_OUT)))
    chosen = files if is_unsplit else next(filter(None, map(named, wanted)), [])
    if not chosen:
        raise _no_split(folder, wanted, list(map(str, files)))
    if len(chosen) > 1 and not _are_one_table(chosen):
        raise UserError(
            f"{folder} holds several tables that could be meant: {', '.join(map(str, chosen)):.500}. "
            "Name a file, a glob for several, or a folder in data.subset."
        )
    if missing := _missing_shards(chosen):
        raise UserError(f"{folder} lacks {missing}. Fetch what is missing, or name the rest with a glob.")
    return [folder / file for file in chosen]


def _shards(files: list[Path]) -> dict[tuple[str, str, str | None], list[int]]:
    """Group the files' shard numbers by the name before the number, the extension and the stated total."""
    numbers = defaultdict(list)
    for file in files:
        if shard := _SHARD.search(file.stem):
            start = str(file.parent / file.stem).removesuffix(file.stem[shard.start("number") :])
            numbers[start, file.suffix, shard["total"]].append(int(shard["number"]))
    return numbers


def _are_one_table(files: list[Path]) -> bool:
    """Only N-of-M, or a count from 0 without gaps, marks shards. train_100 may be a sample of train."""
    return any(
        len(set(numbers)) == len(files) and (total or max(numbers) == len(files) - 1)
        for (_, _, total), numbers in _shards(files).items()
    )


def _missing_shards(files: list[Path]) -> str:
    missing = []
    for (start, suffix, total), numbers in _shards(files).items():
        if total:
            first = int(int(total) in numbers)  # some count from 1
            absent = sorted(set(range(first, first + int(total))) - set(numbers))
            missing += [f"{start}{number:0{len(total)}}-of-{total}{suffix}" for number in absent]
    return f"{', '.join(missing):.500}"


def _no_split(source: object, wanted: Collection[str], available: list[str]) -> UserError:
    return NoSplitError(
        f"{source} has no split named {' or '.join(wanted)}. It has: {', '.join(available) or 'none':.500}. "
        f"Name a file, or a split as {source}#SPLIT."
    )
