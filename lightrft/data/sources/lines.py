"""A text file of rows, a line at a time. Whole, one emoji would make Python hold it at four bytes a character."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from lightrft.errors import UserError
from lightrft.utils.text import read_text

_MOST_LISTED = 50
Fault = tuple[str, str]  # what is wrong with which line, and the remedy


def read_lines(path: Path) -> Iterator[str]:
    """The lines of `read_text`, which also words the errors."""
    try:
        with path.open("rb") as raw:
            is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_wide else "utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
    except (OSError, UnicodeError) as error:
        read_text(path)
        raise UserError(f"Cannot read {path}: {error}.") from None


def bad_lines(path: Path, faults: list[Fault]) -> UserError:
    lines = [f"  {what}" for what, _ in faults[:_MOST_LISTED]]
    if left := len(faults) - len(lines):
        lines.append(f"  and {left:,} more")
    remedies = dict.fromkeys(remedy for _, remedy in faults)
    return UserError("\n".join([f"{len(faults):,} lines of {path} cannot be read:", *lines, *remedies]))
