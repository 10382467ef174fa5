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
    """Give it a run's metrics in order. `found` holds, for each sign, the wording and steps of its latest spell."""

    def __init__(self, environment: dict[str, Any], earlier: list[Line]) -> None:
        self.minds_flat = environment.get("preset", {}).get("advantage") not in ("gae", "webrl", "reinforce")
        self.weights: dict[str, float] = environment.get("rewards", {})
        self.first: list[Line] = []
        self.last: deque[Line] = deque(maxlen=3 * _WINDOW)
        self.found: dict[str, dict[str, Any]] = {}
        for line in earlier:
            self.observe(line)

    def observe(self, line: Line) -> list[str]:
        """The signs that show for the first time."""
        if "reward" not in line:
            return []
        self.first += [line] * (len(self.first) < _WINDOW)
        self.last.append(line)
        signs = dict(self._signs()) if len(self.last) >= _WINDOW else {}
        new = [text for kind, text in signs.items() if kind not in self.found]
        for kind, text in signs.items():
            was = self.found.get(kind)
            first = was["first"] if was and was["last"] == self.last[-2]["step"] else line["step"]
            self.found[kind] = {"text": text, "first": first, "last": line["step"]}
        return new

    def _signs(self) -> Iterator[tuple[str, str]]:
        lines = list(self.last)
        recent, before = lines[-_WINDOW:], lines[:-_WINDOW]
        score = next(key for key in ("success", "accuracy", "reward") if key in recent[-1])
        best = sum(weight for weight in self.weights.values() if weight > 0) if score == "reward" else 1
        is_solved = 0 < _SOLVED * best <= _mean(recent, score) <= best
        if any(line.get("skipped_updates") for line in recent):
            yield "skipped", "Updates were skipped, because the loss or its gradient was not finite. Lower train.lr."
        if self.minds_flat and (flat := _mean(recent, "flat_groups")) >= _FLAT:
            advice = (
                "The model now gets these rows right: stop here, or add harder ones."
                if is_solved
                else "In a new run, raise rollout.temperature or rollout.samples, or use rows that it can get right."
            )
            yield "flat", f"Nearly all groups are flat ({flat:.0%}): equal rewards teach nothing. {advice}"
        if (truncated := _mean(recent, "truncated")) > _TRUNCATED:
            advice = "Raise rollout.max_new_tokens, or ask for a shorter answer."
            yield "truncated", f"Most completions are truncated ({truncated:.0%}) before they end. {advice}"
        for key in (key for key in recent[-1] if key.startswith("reward/")):
            name = key.removeprefix("reward/")
            if self.weights.get(name, 1) > 0 and all(line.get(key) == 0 for line in lines):
                advice = "Set report.print_samples=true to see what it is given, or teach the form with `lightrft sft`."
                yield key, f"The reward '{name}' never fires: it has been 0 for {len(lines)} steps. {advice}"
        was, entropy = _mean(self.first, "entropy"), _mean(recent, "entropy")
        if 0 < entropy < _COLLAPSED * was and not is_solved:
            advice = "Lower train.lr, or in a new run raise algorithm.kl.coef or algorithm.entropy.coef."
            yield "entropy", f"Entropy is collapsing, from {was:.2g} to {entropy:.2g}, so it stops exploring. {advice}"
        kl = _mean(recent, "kl")
        # A short answer moves a token by a nat or two just by becoming sure.
        is_large = kl > _KL_GROWING and kl * (recent[-1].get("length") or float("inf")) > _KL_OF_A_COMPLETION
        if kl > _KL_TOO_FAR or (is_large and before and kl > 2 * _mean(before, "kl")):
            advice = "Lower train.lr, or in a new run raise algorithm.kl.coef or set algorithm.kl.target."
            yield "kl", f"KL is running away: {kl:.2g} a token from the reference. {advice}"


def _mean(lines: list[Line], key: str) -> float:
    return fmean([line[key] for line in lines if line.get(key) is not None] or [0])
