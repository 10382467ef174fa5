"""Atomic writes of files and folders, and locks that give a folder one writer."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from lightrft.errors import RunError, UserError


def require_unused(folder: Path) -> None:
    """Raise unless `folder` is missing or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Name a new folder, or remove this one.")


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, or raise a `UserError`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder {folder}: {error.strerror}.") from None


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `folder` when the block ends without an error."""
    folder = folder.resolve()
    scratch, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "replaced"))
    shutil.rmtree(scratch, ignore_errors=True)
    make_folder(scratch)
    try:
        yield scratch
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        scratch.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a scratch file that atomically replaces `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, note: str = "The checkpoints are whole.") -> Iterator[None]:
    """Turn a failed write in the block, such as on a full disk, into a `RunError` that ends with `note`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"{path} could not be written: {error}. {note}") from None


def lock_folder(folder: Path, held: ExitStack, if_busy: str) -> None:
    """Create `folder` and lock other processes out until `held` ends. `if_busy` is the error if one holds it."""
    make_folder(folder)
    try:
        held.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise UserError(if_busy) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None


def is_locked(folder: Path) -> bool:
    """Return whether a process holds the lock of `lock_folder`."""
    try:
        with FileLock(folder / ".lock", timeout=0) if (folder / ".lock").exists() else nullcontext():
            return False
    except Timeout:
        return True
