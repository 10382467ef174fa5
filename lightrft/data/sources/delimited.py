"""Read CSV and TSV. Every cell stays text, so that 007 and NA are kept as written; an empty cell is None."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from lightrft.data.sources.table import Cells, Lazy, LineError, Table, bad_lines
from lightrft.errors import UserError
from lightrft.utils.text import read_lines

_LONGEST_CELL = 2**26
_MISMATCH_REMEDY = (
    "Remove any title above the header or note below the rows, name every column, "
    "and quote the cells that hold the separator."
)


def open_delimited(path: Path) -> Table:
    """Read a CSV or TSV file, and raise one error for all the lines that do not fit its header."""
    errors: list[LineError] = []
    records = _records(path, errors)
    header_line, header = next(records, (1, []))
    header, rows = [name.strip() for name in header], []
    positions = {name: position for position, name in enumerate(header) if name}
    if duplicates := [name for name in positions if header.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}: the column '{duplicates[0]}' appears twice. Rename one.")
    width = max(positions.values(), default=0) + 1
    unnamed = [position for position in range(1, width) if not header[position]]  # pandas' index, first, has no name
    for line, cells in records:
        if len(cells) < width or any(cells[width:]) or any(cells[position] for position in unnamed):
            problem = f"line {line} has {len(cells)} cells, which do not fit the header on line {header_line}"
            errors.append((problem, f"The header is: {', '.join(positions):.200}. {_MISMATCH_REMEDY}"))
        elif [cell.strip("\ufeff ") for cell in cells] == header:
            errors.append((f"line {line} repeats the header", "Remove each repeated header."))
        rows.append("\0".join(cells).encode())  # half the memory of separate strings; `read_lines` lets no NUL pass
    if errors:
        raise bad_lines(path, errors)

    def row(joined: bytes) -> Cells:
        cells = joined.decode().split("\0")
        return Cells({name: cells[position] or None for name, position in positions.items()})

    return Table(str(path), Lazy(rows, row), set(positions))


def _records(path: Path, errors: list[LineError]) -> Iterator[tuple[int, list[str]]]:
    """Yield each record that is not blank, with the line that it starts on."""
    lines = read_lines(path)
    opening = [re.sub(r"\Asep=.\n", "\n", line) for line in islice(lines, 1)]  # Excel's hint
    opening += islice(lines, 100)
    head = "".join(line[:10_000] for line in opening).lstrip()
    header = re.sub('"[^"]*"', "", head.partition("\n")[0])
    is_tabbed = path.suffix.lower() == ".tsv" and ("\t" in header or not re.search("[,;|]", header))
    delimiter = (
        "\t" if is_tabbed else max(",;\t|", key=lambda candidate: (header.count(candidate), head.count(candidate)))
    )
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(
        chain(opening, lines), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
            if any(map(str.strip, cells)):
                yield line, cells
        except csv.Error as error:
            errors.append((f"line {line}: {error}", 'Close each quoted cell, and write a " in it as "".'))
        except StopIteration:
            return
