"""What the converters of hub data sets share: the rows of each split, and a folder of converted splits."""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightrft.config.data import DataConfig
from lightrft.data.sources.catalog import HELD_OUT, NoSplitError, open_source
from lightrft.data.sources.files import write_rows
from lightrft.data.sources.table import Table
from lightrft.errors import UserError
from lightrft.models.source import download
from lightrft.utils.console import log
from lightrft.utils.files import require_unused, written_aside

Row = dict[str, Any]


def splits_of(source: str, subset: str = "") -> dict[str, list[Table]]:
    """`subset` is the folder to keep to, if the source has it."""
    path = Path(source).expanduser()
    path = path if path.exists() else download(source, ["*.parquet"], "dataset")
    path = path / subset if (path / subset).is_dir() else path
    splits = {}
    for split in ("train", *HELD_OUT) if path.is_dir() else ():
        with suppress(NoSplitError):
            splits[split] = open_source(str(path), DataConfig(split=split), held_out=False)
    name = "train" if path.is_dir() else re.sub(r"-\d+-of-\d+.*", "", path.stem)
    return splits or {name: open_source(str(path), DataConfig(), held_out=False)}


def read_split(tables: list[Table], columns: tuple[str, ...] = ()) -> Iterator[Row]:
    for table in tables:
        for number, row in enumerate(table.rows, 1):
            if not isinstance(row, dict):
                raise UserError(f"Row {number} of {table.name} is not an object.")
            if lacks := set(columns) - row.keys():
                raise UserError(f"Row {number} of {table.name} has no column '{min(lacks)}'. It has: {', '.join(row)}.")
            yield row


def convert_splits(
    about: str | None,
    hub_name: str,
    columns: tuple[str, ...],
    convert: Callable[[Row, str, Path], Row],
    subset: str = "",
) -> None:
    """`convert` gets a row, its id, and the folder for any files of its own."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("source", help=f"{hub_name}, a folder that holds its files, or one of them")
    parser.add_argument("out", type=Path, help="a new folder, for a .jsonl file of each split")
    args = parser.parse_args()
    require_unused(args.out)
    counts = []
    with written_aside(args.out) as folder:
        for split, tables in splits_of(args.source, subset).items():
            found = read_split(tables, columns)
            rows = [convert(row, f"{split}-{number}", folder) for number, row in enumerate(found, 1)]
            write_rows(folder / f"{split}.jsonl", rows)
            counts.append(f"{len(rows):,} rows to {args.out / split}.jsonl")
    log(f"Wrote {', '.join(counts)}")
