"""The rows of one file or one Python object. They stay in a compact form until one is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Lazy(Sequence[Any]):
    def __init__(self, items: Sequence[Any], build: Callable[[Any], Any]) -> None:
        self.items, self.build = items, build

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.build(self.items[index])


class Cells(dict[str, str | None]):
    """A row of a CSV file, where a list can only be written as text."""


@dataclass
class Table:
    name: str
    rows: Sequence[Any]
    columns: set[str]  # that any row has
    base: Path = field(default_factory=Path.cwd)  # where its relative paths start
