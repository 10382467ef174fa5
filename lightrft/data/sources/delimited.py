"""CSV and TSV. Every cell stays text, so that 007 and NA are what they say; an empty one is None."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from lightrft.data.sources.lines import Fault, bad_lines, read_lines
from lightrft.data.sources.table import Cells, Lazy, Table
from lightrft.errors import UserError

_LONGEST_CELL = 2**26
_TO_FIT = (
    "Remove any title above the header or note below the rows, name every column, "
    "and quote the cells that hold the separator."
)


def open_delimited(path: Path) -> Table:
    faults: list[Fault] = []
    records = _records(path, faults)
    top, header = next(records, (1, []))
    header, rows = [name.strip() for name in header], []
    named = {name: at for at, name in enumerate(header) if name}
    if twice := [name for name in named if header.count(name) > 1]:
        raise UserError(f"{path}, line {top}: the column '{twice[0]}' appears twice. Rename one.")
    least = max(named.values(), default=0) + 1
    unnamed = [at for at in range(1, least) if not header[at]]  # pandas leaves the first, its index, without a name
    for line, cells in records:
        if len(cells) < least or any(cells[least:]) or any(cells[at] for at in unnamed):
            what = f"line {line} has {len(cells)} cells, which do not fit the header on line {top}"
            faults.append((what, f"The header is: {', '.join(named):.200}. {_TO_FIT}"))
        elif [cell.strip("\ufeff ") for cell in cells] == header:
            faults.append((f"line {line} repeats the header", "Remove each repeated header."))
        rows.append("\0".join(cells).encode())  # half the memory of separate strings; `read_lines` lets no NUL pass
    if faults:
        raise bad_lines(path, faults)

    def row(joined: bytes) -> Cells:
        cells = joined.decode().split("\0")
        return Cells({name: cells[at] or None for name, at in named.items()})

    return Table(str(path), Lazy(rows, row), set(named))


def _records(path: Path, faults: list[Fault]) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the line that it starts on."""
    lines = read_lines(path)
    opening = [re.sub(r"\Asep=.\n", "\n", line) for line in islice(lines, 1)]  # Excel's hint
    opening += islice(lines, 100)
    head = "".join(line[:10_000] for line in opening).lstrip()
    first = re.sub('"[^"]*"', "", head.partition("\n")[0])
    is_tabbed = path.suffix.lower() == ".tsv" and ("\t" in first or not re.search("[,;|]", first))
    mark = "\t" if is_tabbed else max(",;\t|", key=lambda own: (first.count(own), head.count(own)))
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(chain(opening, lines), delimiter=mark, strict=True, skipinitialspace=f"{mark} " in first)
    while True:
        line = reader.line_num + 1
        try:
            if any(map(str.strip, cells := next(reader))):
                yield line, cells
        except csv.Error as error:
            faults.append((f"line {line}: {error}", 'Close each quoted cell, and write a " in it as "".'))
        except StopIteration:
            return
