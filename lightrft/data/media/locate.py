"""Resolve an item of media to something to open: a path, or bytes in the row."""

import base64
import io
from pathlib import Path
from typing import Any

from lightrft.errors import UserError

IN_MEMORY = "(in memory)"
MOST_PIXELS = 80_000_000  # of a picture or a frame


def locate(source: Any, base: Path) -> tuple[str, Path | io.BytesIO]:
    """Return a name for messages, and the file or buffer. Relative paths start at `base`, the data file's folder."""
    if isinstance(source, str) and source.startswith("data:") and ";base64," in source[:100]:
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise UserError(f"{source:.40}... is not valid base64") from None
    if isinstance(source, bytes):
        return IN_MEMORY, io.BytesIO(source)
    if not isinstance(source, str | Path):
        raise UserError(f"media should be a path or bytes, not {source!r:.80}")
    name = str(source).removeprefix("file://")
    if "://" in name:
        raise UserError(f"{name}: media is not fetched from URLs. Download it and give its path")
    path = base / Path(name).expanduser()
    if not path.is_file():
        path = base / name.strip().replace("\\", "/")  # as written on Windows, or typed with a stray space
    if not path.is_file():
        raise UserError(f"{base / name}: no such file (relative paths start at {base})")
    if path.stat().st_size == 0:
        raise UserError(f"{path}: the file is empty")
    return str(path), path


def check_pixels(name: str, width: int, height: int) -> None:
    """Raise if an image or a video frame is too large to decode."""
    if width * height > MOST_PIXELS:
        raise UserError(f"{name}: {width} x {height} pixels are over the limit of {MOST_PIXELS:,}. Scale it down")
