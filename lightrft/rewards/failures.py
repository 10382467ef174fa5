"""What a failure that the reply caused is worth: never more than any valid reply. Training and every score use this."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from lightrft.types import Completion

Scored = Mapping[str, Any]  # a completion's `rewards`, `reward` and `failures`: its `vars`, or its stored record
Ranges = dict[str, tuple[float, float]]  # the lowest and highest value, by a reward's name
Weights = Mapping[str, float]  # by a reward's name
_SPEECH_MARGIN = 0.1  # of a reward's range, by which a failed clip is below it


class FailureValues:
    """The value of a failure in each reward and in their sum, from the range of the valid values observed so far."""

    def __init__(self, weights: Mapping[str, Weights], bounds: Ranges | None = None) -> None:
        """`weights` are by data source, with "" for all others. `bounds` are the ranges that are known beforehand."""
        self.weights, self.bounds = weights, bounds or {}
        self.ranges: Ranges = {}
        self.is_speech = False

    def _sum_of(self, data_source: str) -> tuple[str, Weights]:
        """The name that a source's weighted sum has among the ranges, and its weights."""
        if data_source and data_source in self.weights:
            return f"/{data_source}", self.weights[data_source]
        return "", self.weights.get("", {})

    def observe(self, completions: Iterable[Scored]) -> Self:
        """Widen the ranges to hold these completions' values."""
        for scored in completions:
            self.is_speech |= bool(scored.get("speech"))
            total, _ = self._sum_of(scored.get("data_source", ""))
            for name, value in (scored["rewards"] | {total: scored["reward"]}).items():
                if value is not None:
                    low, high = self.ranges.get(name, (value, value))
                    self.ranges[name] = min(low, value), max(high, value)
        return self

    def value(self, name: str, data_source: str = "") -> float:
        """A failure's value in one reward. Under a negative weight, the worst value is a high one."""
        _, weights = self._sum_of(data_source)
        sign = -1.0 if weights.get(name.partition("/")[0], 0) < 0 else 1.0
        low, high = sorted(sign * end for end in self.bounds.get(name) or self.ranges.get(name, (0.0, 0.0)))
        if name in self.bounds:
            worst = low
        elif low < 0:
            worst = 2 * low
        else:
            worst = 0.0 if high > 0 else -1.0  # where all values are 0, that may be a penalty's best
        if self.is_speech:  # silence is easier than speech, so it must not even tie with the worst clip
            worst = min(worst, low - _SPEECH_MARGIN * (high - low))
        return sign * worst or 0.0

    def total(self, data_source: str = "") -> float | None:
        """A failed completion's reward: the worst of every term. None while nothing tells what a valid reply gets."""
        total, weights = self._sum_of(data_source)
        weights = {name: weight for name, weight in weights.items() if weight}
        worst = math.fsum(weight * self.value(name, data_source) for name, weight in weights.items())
        if total in self.ranges:
            return min(worst, self.ranges[total][0])  # a custom loop may have changed the sums
        return worst if weights.keys() <= self.bounds.keys() else None

    def fill(self, scored: Scored, outages_too: bool = False) -> Scored:
        """Return `rewards` and `reward` as a mean counts them. What an outage left unknown stays None."""
        failed = set(scored.get("failures", ()))  # an earlier release's record has none
        if outages_too:
            failed |= {name for name, value in scored["rewards"].items() if value is None}
        names = [name for name in self.bounds | self.ranges if name.partition("/")[0] in failed]
        data_source = scored.get("data_source", "")
        _, weights = self._sum_of(data_source)
        return {
            "rewards": scored["rewards"] | {name: self.value(name, data_source) for name in names},
            "reward": self.total(data_source) if any(map(weights.get, failed)) else scored["reward"],
        }


def has_failed(completion: Completion) -> bool:
    """Whether the completion has no reward, by its own fault."""
    return completion.reward is None and any(name in completion.weights for name in completion.failures)


def failure_values_of(completions: list[Completion]) -> FailureValues:
    """The failure values of one training batch. No earlier batch or evaluation bears on them."""
    weights = {completion.data_source: completion.weights for completion in completions if completion.weights}
    # A batch without a valid reward has nothing to rank its failures below, and so does not train.
    bounds = next((completion.bounds for completion in completions if completion.reward is not None), None)
    return FailureValues(weights, bounds).observe(map(vars, completions))


def training_rewards(completions: list[Completion]) -> dict[Completion, float]:
    """The reward that each of a batch's completions trains with. One that an outage left unscored has none."""
    worst = failure_values_of(completions)
    rewards = {
        completion: worst.total(completion.data_source) if has_failed(completion) else completion.reward
        for completion in completions
    }
    return {completion: reward for completion, reward in rewards.items() if reward is not None}
