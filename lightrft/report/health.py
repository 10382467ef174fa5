"""Signs that a run is not learning, in plain words and with the setting to try. They never stop it."""

from collections import deque
from collections.abc import Iterator
from statistics import fmean
from typing import Any

_WINDOW = 5  # steps that a sign is averaged over
_FLAT, _TRUNCATED, _SOLVED = 0.9, 0.5, 0.9  # shares
_COLLAPSED = 0.1  # of the first steps' entropy
_KL_GROWING, _KL_OF_A_COMPLETION, _KL_TOO_FAR = 0.5, 4.0, 5.0  # nats

Line = dict[str, Any]


class Health:
    """Give it a run's metrics in order. `found` holds, for each sign, its latest wording and the steps it spans."""

    def __init__(self, has_critic_or_no_group: bool) -> None:
        self.minds_flat = not has_critic_or_no_group
        self.first: list[Line] = []
        self.last: deque[Line] = deque(maxlen=3 * _WINDOW)
        self.found: dict[str, dict[str, Any]] = {}

    @classmethod
    def of(cls, environment: dict[str, Any], metrics: list[Line]) -> "Health":
        advantage = environment.get("preset", {}).get("advantage")
        health = cls(advantage in ("gae", "webrl", "reinforce"))
        for line in metrics:
            health.observe(line)
        return health

    def observe(self, line: Line) -> list[str]:
        """The signs that show for the first time."""
        if "reward" not in line:
            return []
        self.first += [line] * (len(self.first) < _WINDOW)
        self.last.append(line)
        signs = dict(self._signs()) if len(self.last) >= _WINDOW else {}
        new = [text for kind, text in signs.items() if kind not in self.found]
        for kind, text in signs.items():
            self.found.setdefault(kind, {"first": line["step"]}).update(text=text, last=line["step"])
        return new

    def _signs(self) -> Iterator[tuple[str, str]]:
        lines = list(self.last)
        recent, before = lines[-_WINDOW:], lines[:-_WINDOW]
        is_solved = max(_mean(recent, "accuracy"), _mean(recent, "success")) >= _SOLVED
        if self.minds_flat and (flat := _mean(recent, "flat_groups")) >= _FLAT:
            advice = (
                "The model now gets these rows right: stop here, or add harder ones."
                if is_solved
                else "Raise rollout.temperature or rollout.samples, or use rows that it sometimes gets right."
            )
            yield "flat", f"Nearly all groups are flat ({flat:.0%}): equal rewards teach nothing. {advice}"
        if (truncated := _mean(recent, "truncated")) > _TRUNCATED:
            advice = "Raise rollout.max_new_tokens, or ask for a shorter answer."
            yield "truncated", f"Most completions are truncated ({truncated:.0%}) before they end. {advice}"
        for key in (key for key in recent[-1] if key.startswith("reward/")):
            if all(line.get(key) == 0 for line in lines):
                advice = "Set report.print_samples=true to see what it is given, or teach the form with `lightrft sft`."
                name = key.removeprefix("reward/")
                yield key, f"The reward '{name}' never fires: it has been 0 for {len(lines)} steps. {advice}"
        was, entropy = _mean(self.first, "entropy"), _mean(recent, "entropy")
        if 0 < entropy < _COLLAPSED * was and not is_solved:
            advice = "Lower train.lr, or raise algorithm.kl.coef or algorithm.entropy.coef."
            yield "entropy", f"Entropy is collapsing, from {was:.2g} to {entropy:.2g}, so it stops exploring. {advice}"
        kl = _mean(recent, "kl")
        # A short answer moves a token by a nat or two just by becoming sure.
        is_large = kl > _KL_GROWING and kl * (recent[-1].get("length") or float("inf")) > _KL_OF_A_COMPLETION
        if kl > _KL_TOO_FAR or (is_large and before and kl > 2 * _mean(before, "kl")):
            advice = "Lower train.lr, raise algorithm.kl.coef, or set algorithm.kl.target."
            yield "kl", f"KL is running away: {kl:.2g} a token from the reference. {advice}"


def _mean(lines: list[Line], key: str) -> float:
    return fmean([line[key] for line in lines if line.get(key) is not None] or [0])
