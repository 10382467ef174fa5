"""Figures in the terminal, and their breakdown by a column."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any, TypeVar

from lightrft.utils.console import log, printable

T = TypeVar("T")


def grouped(items: Iterable[T], values: Iterable[Any]) -> dict[str, list[T]]:
    """An item whose value is a list counts under each of its elements."""
    parts = defaultdict(list)
    for item, value in zip(items, values, strict=True):
        names = value if isinstance(value, list | tuple) else [value]
        for name in {"" if own is None else str(own).strip() for own in names or [None]}:
            parts[name or "(none)"].append(item)
    return dict(sorted(parts.items()))


def shown(value: float | None, name: str) -> str:
    if value is None or isinstance(value, int):
        return "-" if value is None else f"{value:,}"
    return f"{value:,.1f}" if name == "length" else f"{value:.3f}" if name.startswith("reward") else f"{value:.1%}"


def with_interval(figures: Mapping[str, Any], name: str) -> str:
    ends = [shown(end, name) for end in figures["interval"] or ()]
    return shown(figures[name], name) + (f" [{', '.join(ends)}]" if ends else "")


def show_table(lines: list[list[str]]) -> None:
    lines = [[printable(cell).replace("\n", " ") for cell in line] for line in lines]
    widths = [max(map(len, column)) + 3 for column in zip_longest(*lines, fillvalue="")]
    for line in lines:
        log("".join(map(str.ljust, line, widths)).rstrip())
