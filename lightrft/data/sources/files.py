"""A file of rows, by its ending. JSON Lines and JSON are read here."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightrft.data.sources.delimited import open_delimited
from lightrft.data.sources.lines import Fault, bad_lines, read_lines
from lightrft.data.sources.table import Lazy, Table
from lightrft.errors import UserError
from lightrft.utils.files import make_folder
from lightrft.utils.text import read_text

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files repeat their BOM


def open_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if path.is_dir() or (path.exists() and suffix not in SUFFIXES):
        raise UserError(f"{path} is not a file of rows. Save them as one of: {', '.join(SUFFIXES)}.")
    if suffix in (".parquet", ".arrow"):
        from lightrft.data.sources.arrow import open_arrow

        table = open_arrow(path)
    else:
        table = open_delimited(path) if suffix in (".csv", ".tsv") else _open_json(path)
    return replace(table, base=path.absolute().parent)


def read_rows(path: str | Path) -> list[Any]:
    """Read a JSON Lines, JSON, CSV, TSV, parquet or Arrow file as training does. Each row is a dict."""
    return list(open_file(Path(path)).rows)


def _open_json(path: Path) -> Table:
    faults: list[Fault] = []
    table = _json_table(path, _json_lines(path, faults))
    if not faults:
        return table
    del table
    try:  # its rows may still be whole, but not one to a line
        return _json_table(path, _json_values(path))
    except UserError:
        raise bad_lines(path, faults) from None


def _json_lines(path: Path, faults: list[Fault]) -> Iterator[tuple[Any, str]]:
    decoder, is_first = json.JSONDecoder(object_pairs_hook=_unique_keys), True
    for number, line in enumerate(read_lines(path), 1):
        if not (text := line[_skip_space(line, 0) :].rstrip()):
            continue
        if is_first and (text == "{" or text.startswith("[")):  # indented, or one list
            del line, text
            yield from _json_values(path)
            return
        is_first = False
        try:
            if not isinstance(row := decoder.decode(text), dict):
                raise ValueError("it is not an object")
            yield row, text
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            faults.append((f"line {number}: {reason}", "Make each line one valid JSON object, or remove it."))


def _json_table(path: Path, values: Iterator[tuple[Any, str]]) -> Table:
    """Each row is kept as its bytes, which take a quarter of the memory of its objects."""
    rows, columns = [], set[str]()
    for row, text in values:
        rows.append(text.encode())
        columns.update(row if isinstance(row, dict) else ())
    return Table(str(path), Lazy(rows, json.loads), columns)


def _json_values(path: Path) -> Iterator[tuple[Any, str]]:
    """Each row with its text: one JSON value after another, or the items of a list."""
    text, decoder = read_text(path), json.JSONDecoder(object_pairs_hook=_unique_keys)
    at, in_list = _skip_space(text, 0), False
    while at < len(text) or in_list:
        if text.startswith("]" if in_list else "[", at):
            at, in_list = _skip_space(text, at + 1), not in_list
            continue
        try:
            row, end = decoder.raw_decode(text, at)
            after = _skip_space(text, end)
            if in_list and not text.startswith((",", "]"), after):
                raise ValueError("a comma or the end of the list should follow it")
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, at) + 1
            raise UserError(f"{path}: the JSON that starts on line {line} is not valid: {error}.") from None
        yield row, text[at:end]
        at = _skip_space(text, after + 1) if in_list and text[after] == "," else after


def _skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key '{max(keys, key=keys.count)}' appears twice")
    return fields


def write_rows(path: str | Path, rows: list[dict[str, Any]]) -> None:
    """Write rows as JSON Lines in UTF-8, and make the file's folder if it is missing."""
    path = Path(path)
    make_folder(path.parent)
    try:
        # A lone surrogate becomes its JSON escape again.
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
