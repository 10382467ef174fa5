"""A user's own code, named in a config as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightrft.errors import UserError, suggestion


def names_a_file(spec: str) -> bool:
    """Return whether `spec` has the form `file.py:name`."""
    return spec.rpartition(":")[0].endswith(".py")


def load_function(spec: str, role: str) -> Callable[..., Any]:
    """Import the function or class that `file.py:name` names. `role` says in an error what it is for."""
    file, _, name = spec.rpartition(":")
    members = vars(_import(Path(file).expanduser(), role))
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in members.items() if callable(value)}
    if name not in functions:
        raise UserError(f"{file} has no function or class '{name}'. {suggestion(name, functions) if functions else ''}")
    return functions[name]


def _import(path: Path, role: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"lightrft_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"The {role} file {path} does not exist (relative paths start at {Path.cwd()}).")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"The {role} file {path} fails on import: {type(error).__name__}: {error}") from None
    return module
