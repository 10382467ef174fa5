"""The `Reward` type, which scores a batch, and adapters for functions of one completion."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from lightrft.types import Group, Prompt


@dataclass(frozen=True)
class Failure:
    """A reward that could not be computed for one completion. It is never scored as 0."""

    reason: str


Score = float | Failure | None  # None: the reward does not apply to this completion
BatchScorer = Callable[[list[Group]], Sequence[Score]]  # a score for each of `completions_of(groups)`


@dataclass(frozen=True, eq=False)
class Reward:
    """A named reward function of a batch, with what it needs from the data."""

    name: str
    score: BatchScorer
    columns: tuple[str, ...] = ()  # that the data must have
    check_row: Callable[[Prompt], object] | None = None  # raises UserError for a row it cannot grade
    parse: Callable[[str, dict[str, Any]], str | None] | None = None  # the answer that a 0-or-1 reward reads
    may_skip: bool = False  # some of its scores may be None


def think_prefix(prompt: Prompt) -> str:
    """Return `<think>` if the chat template has already opened that block, as a thinking model's does."""
    return "<think>" if prompt.text.rstrip().endswith("<think>") else ""


def samples_of(groups: list[Group]) -> list[tuple[str, Prompt]]:
    """Pair each completion's text, as rewards read it, with its prompt."""
    return [
        (think_prefix(group.prompt) + completion.text, group.prompt)
        for group in groups
        for completion in group.completions
    ]


def call_reward(function: Callable[..., Any], *arguments: Any) -> float | Failure:
    """Call a reward function, and return its result as a finite number, or else a `Failure`."""
    try:
        value = function(*arguments)
        if value is None or isinstance(value, str | bytes) or not math.isfinite(value):
            return Failure(f"it returned {value!r:.60}")
        return float(value)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


def per_completion(function: Callable[[str, Prompt], Any], threads: int = 1) -> BatchScorer:
    """Adapt a function of (completion, prompt) to score a batch, on `threads` threads."""

    def score(groups: list[Group]) -> list[float | Failure]:
        calls = [(function, text, prompt) for text, prompt in samples_of(groups)]
        if threads == 1:
            return [call_reward(*call) for call in calls]
        with ThreadPool(threads) as pool:  # its threads are daemons, so Ctrl-C waits for no request
            return pool.starmap(call_reward, calls, chunksize=1)

    return score


def per_row(function: Callable[[str, dict[str, Any]], Any]) -> BatchScorer:
    """Adapt a function of (completion, row) to score a batch. It gets a copy of the row."""
    return per_completion(lambda text, prompt: function(text, dict(prompt.row)))
