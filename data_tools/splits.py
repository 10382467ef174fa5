"""What the converters of Hugging Face data sets share: finding each split's files, and writing the converted splits."""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import log, new_folder
from huggingface_hub import snapshot_download

from lightrft import UserError, read_rows, write_rows

Row = dict[str, Any]

SPLITS = ("train", "test", "validation", "valid", "val", "dev", "eval")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_SHARD = re.compile(r"(?P<name>.*?)[-_.]?(?<![-_.]v)(?<!\d)(?P<number>\d+)(-of-(?P<total>\d+).*)?")  # _v1 is a version


def find_splits(source: str, subset: str = "") -> dict[str, list[Path]]:
    """The files of each split of a file, a folder or a hub data set. Only the folder `subset` is read, if it exists."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(source)
    if not path.is_dir():
        return {re.sub(r"-\d+-of-\d+.*", "", path.stem): [path]}
    folder = path / subset if (path / subset).is_dir() else path
    files = _data_files(folder)
    if not files:
        raise UserError(f"{folder} holds no file of rows. Save them as one of: {', '.join(SUFFIXES)}.")
    splits = {split: _files_of_split(files, split) for split in SPLITS}
    splits = {split: shards for split, shards in splits.items() if shards} or {"train": files}
    for shards in splits.values():
        _require_one_table(folder, shards)
    return {split: [folder / shard for shard in shards] for split, shards in splits.items()}


def _download(name: str) -> Path:
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name.split("/")[0]).exists():
        raise UserError(f"The dataset folder {name} does not exist.")
    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=["*.parquet"]))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is neither a folder nor a dataset that could be downloaded: {reason}") from None


def _data_files(folder: Path) -> list[Path]:
    """The files of rows, relative to `folder`. What `save_to_disk` writes beside its data is left out."""
    saved_to_disk = (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()
    files = [file.relative_to(folder) for file in folder.rglob("data-*.arrow" if saved_to_disk else "*")]
    visible = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    return sorted(file for file in visible if file.suffix.lower() in SUFFIXES)


def _files_of_split(files: list[Path], split: str) -> list[Path]:
    """A split is the name of its files or of a folder above them, or else a word in their names."""

    def is_named(file: Path) -> bool:
        shard = _SHARD.fullmatch(file.stem)
        return split in (shard["name"] if shard else file.stem, *file.parent.parts)

    def has_word(file: Path, word: str) -> bool:
        return word in re.findall("[a-z]+", file.stem.lower())

    if split != "train":  # train_val.jsonl is not held out
        train = _files_of_split(files, "train")
        files = [file for file in files if file not in train and (is_named(file) or not has_word(file, "train"))]
    return [file for file in files if is_named(file)] or [file for file in files if has_word(file, split)]


def _require_one_table(folder: Path, files: list[Path]) -> None:
    """Several files must be all the shards of one table: named N-of-M, or counted from 0 without gaps."""
    tables, numbers, total = set(), set(), 0
    for file in files:
        if shard := _SHARD.fullmatch(file.stem):
            total = int(shard["total"] or 0)
            tables.add((file.parent, shard["name"], total, file.suffix))
            numbers.add(int(shard["number"]))
    are_shards = len(tables) == 1 and len(numbers) == len(files) and (total or max(numbers) == len(files) - 1)
    if len(files) > 1 and not are_shards:
        names = ", ".join(map(str, files))
        raise UserError(f"{folder} holds several tables that could be meant: {names:.500}. Name a file or a subfolder.")
    if len(files) < total:
        raise UserError(f"{folder} has only {len(files)} of {total} shards like {files[0]}. Fetch the rest.")


def read_split(files: list[Path], columns: tuple[str, ...] = ()) -> Iterator[Row]:
    """Yield the rows of a split's files. Each must have `columns`."""
    for file in files:
        for number, row in enumerate(read_rows(file), 1):
            if not isinstance(row, dict):
                raise UserError(f"Row {number} of {file} is not an object.")
            if missing := set(columns) - row.keys():
                raise UserError(f"Row {number} of {file} has no column '{min(missing)}'. It has: {', '.join(row)}.")
            yield row


def convert_splits(
    description: str | None,
    hub_name: str,
    columns: tuple[str, ...],
    convert: Callable[[Row, str, Path], Row],
    subset: str = "",
) -> None:
    """Run a converter's command. `convert` gets a row, its id, and the folder to write any media to."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source", help=f"{hub_name}, a folder that holds its files, or one of them")
    parser.add_argument("out", type=Path, help="a new folder, for a .jsonl file of each split")
    args = parser.parse_args()
    counts = []
    with new_folder(args.out) as folder:
        for split, files in find_splits(args.source, subset).items():
            originals = read_split(files, columns)
            rows = [convert(row, f"{split}-{number}", folder) for number, row in enumerate(originals, 1)]
            write_rows(folder / f"{split}.jsonl", rows)
            counts.append(f"{len(rows):,} rows to {args.out / split}.jsonl")
    log(f"Wrote {', '.join(counts)}")
