"""Read users' text files: UTF-8, or the UTF-16 that Excel and PowerShell write."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from lightrft.errors import UserError


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines one at a time, without a BOM, and with every kind of line ending as a newline."""
    number = 0
    try:
        with path.open("rb") as raw:
            is_utf16 = raw.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    if "\0" in line:
                        raise _not_text(path, number)
                    yield line
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:  # its `object` is the block of bytes after the lines that were yielded
        raise _not_text(path, number + len(error.object[: error.end].splitlines())) from None


def read_text(path: Path) -> str:
    """Read a whole text file, as `read_lines` decodes it."""
    return "".join(read_lines(path))


def _not_text(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
