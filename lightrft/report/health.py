"""Warnings that a run is not learning, each with the config key to change. They never stop the run."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from statistics import NormalDist, fmean, variance
from typing import Any

from lightrft.report.scores import Line, interval_of, score_keys, written_score
from lightrft.utils.run_files import best_metric, metric_mode

_WINDOW = 5  # steps that a trend is averaged over
_FLAT, _TRUNCATED, _UNPARSED, _SOLVED = 0.9, 0.5, 0.3, 0.9  # shares
_COLLAPSED = 0.1  # of the first steps' entropy
_KL_GROWING, _KL_OF_A_COMPLETION, _KL_TOO_FAR = 0.5, 4.0, 5.0  # nats
_DRIFT, _MORE_FAULTS = 0.2, 0.1  # of the first steps' pace or spread of pitch, and of all clips
_LOSS_MARGIN = 3.0  # nats above twice the lowest loss, so that noise around a small loss is no divergence
_FALL = 0.2  # of a held-out score without an interval, that is taken for more than noise


class Health:
    """Watches a run's metrics, step by step, for signs that it is not learning.

    `found` holds each kind of warning's text, and the first and last step of its latest occurrence.
    """

    def __init__(self, environment: dict[str, Any], earlier: list[Line]) -> None:
        self.needs_mixed_groups = environment.get("preset", {}).get("advantage") not in ("gae", "webrl", "reinforce")
        if environment.get("config", {}).get("algorithm", {}).get("teacher"):  # it gives each token an advantage
            self.needs_mixed_groups = False
        self.reward_weights: dict[str, float] = environment.get("rewards", {})
        self.weights_by_source = [self.reward_weights, *environment.get("source_rewards", {}).values()]
        self.eval_settings = environment.get("config", {}).get("eval", {})
        self.rewards: dict[int, float] = {}  # of training, by step
        self.evaluations: dict[int, Line] = {}  # by step
        self.divergence: dict[str, str] = {}  # the latest evaluation's warning, which holds until the next
        self.first_lines: list[Line] = []
        self.last_lines: deque[Line] = deque(maxlen=3 * _WINDOW)
        self.lowest_loss = math.inf
        self.previous_step: int | None = None
        self.found: dict[str, dict[str, Any]] = {}
        for line in earlier:
            self.observe(line)

    def observe(self, line: Line) -> list[str]:
        """Record one step's metrics, and return the warnings that apply for the first time."""
        warnings = dict(self._step_warnings(line))
        if "reward" in line:
            if len(self.first_lines) < _WINDOW:
                self.first_lines.append(line)
            self.last_lines.append(line)
            if len(self.last_lines) >= _WINDOW:
                warnings.update(self._trend_warnings())
        if line.get("reward") is not None:
            self.rewards[line["step"]] = line["reward"]
        if any(key.startswith("eval/") for key in line):
            self.evaluations[line["step"]] = line
            self.divergence = dict(islice(self._divergences(line), 1))
        warnings |= self.divergence
        new = [text for topic, text in warnings.items() if topic not in self.found]
        for topic, text in warnings.items():
            earlier = self.found.get(topic)
            first = earlier["first"] if earlier and earlier["last"] == self.previous_step else line["step"]
            self.found[topic] = {"text": text, "first": first, "last": line["step"]}
        self.previous_step = line["step"]
        return new

    def finish(self) -> list[str]:
        """Return the warnings of a run that has ended before it had enough steps for a trend."""
        if not 0 < len(self.last_lines) < _WINDOW:
            return []
        warnings = dict(self._trend_warnings())
        steps = {"first": self.last_lines[0]["step"], "last": self.last_lines[-1]["step"]}
        self.found |= {topic: {"text": text, **steps} for topic, text in warnings.items()}
        return list(warnings.values())

    def _step_warnings(self, line: Line) -> Iterator[tuple[str, str]]:
        """What one step shows by itself, and so is reported at once."""
        for key, section, which in (("truncated", "rollout", "sampled"), ("eval/truncated", "eval", "held-out")):
            if (line.get(key) or 0) > _TRUNCATED:
                advice = (
                    f"Raise {section}.max_new_tokens if the answers need more. If they never stop, lower it to save "
                    "time, and teach their form with `lightrft sft`. If training made them so, lower train.lr."
                )
                yield key, f"Most {which} completions are truncated ({line[key]:.0%}) before they end. {advice}"
        for key, which in (("unparsed", "sampled"), ("eval/unparsed", "held-out")):
            if (line.get(key) or 0) > _UNPARSED:
                advice = (
                    "They score 0 even if they are right. The report shows what was read from each. Ask for the "
                    "answer's form in data.template, or teach it with `lightrft sft`."
                )
                yield key, f"No answer could be read from {line[key]:.0%} of the {which} completions. {advice}"
        if line.get("skipped_updates"):
            yield "skipped", "Updates were skipped, because the loss or its gradient was not finite. Lower train.lr."
        loss = line.get("loss")
        if loss is not None and "reward" not in line:  # RL's loss says nothing about learning
            if loss > 2 * self.lowest_loss + _LOSS_MARGIN:
                advice = "Lower train.lr, or raise rollout.prompts, and start again in a new output folder."
                yield "loss", f"The loss is diverging, from {self.lowest_loss:.3g} to {loss:.3g}. {advice}"
            self.lowest_loss = min(self.lowest_loss, loss)

    def _divergences(self, line: Line) -> Iterator[tuple[str, str]]:
        """The held-out scores that have fallen since their best, while the training reward has risen."""
        chosen = best_metric(self.eval_settings, line)
        modes = dict([chosen] if chosen else [])
        keys = dict.fromkeys([*modes, *(key for key in score_keys(line) if interval_of(line, key))])
        for key in (key for key in keys if line.get(key) is not None):
            scored = [earlier for earlier in self.evaluations.values() if earlier.get(key) is not None]
            peak = (min if modes.get(key, metric_mode(key)) == "min" else max)(scored, key=itemgetter(key))
            pairs = len(keys) * max(1, math.comb(len(scored), 2))
            if _differ(key, peak, line, pairs) and (rise := self._rise(peak["step"], line["step"])):
                scores = " to ".join(written_score(key, each[key]) for each in (peak, line))
                text = (
                    f"The training reward rises while the held-out score falls. Since step {peak['step']}, the reward "
                    f"went from {rise[0]:.3g} to {rise[1]:.3g}, and {key} from {scores}. The policy may be hacking the "
                    "reward, or overfitting its rows: read the worst held-out answers in the report. Keep the best "
                    "checkpoint and set eval.patience, or in a new run fix the reward or raise algorithm.kl.coef."
                )
                yield "divergence", text

    def _rise(self, after: int, until: int) -> tuple[float, float] | None:
        """The mean reward in the first and the last third of these steps, if it rose by two standard errors."""
        rewards = [reward for step, reward in self.rewards.items() if after < step <= until]
        if len(rewards) < 2:
            return None
        count = max(1, len(rewards) // 3)
        first, last = rewards[:count], rewards[-count:]
        error = math.sqrt((variance(first) + variance(last)) / count) if count > 1 else 0
        return (fmean(first), fmean(last)) if fmean(last) - fmean(first) > 2 * error else None

    def _trend_warnings(self) -> Iterator[tuple[str, str]]:
        """What the last steps of an RL run show together."""
        lines = list(self.last_lines)
        recent, before = lines[-_WINDOW:], lines[:-_WINDOW]
        score = next(key for key in ("success", "accuracy", "reward") if key in recent[-1])
        best = sum(weight for weight in self.reward_weights.values() if weight > 0) if score == "reward" else 1
        is_solved = 0 < _SOLVED * best <= _mean(recent, score) <= best
        flat = _mean(recent, "flat_groups")
        if self.needs_mixed_groups and flat >= _FLAT:
            advice = (
                "The model now gets these rows right: stop here, or add harder ones."
                if is_solved
                else "In a new run, raise rollout.temperature or rollout.samples, or use rows that it can get right."
            )
            yield "flat", f"Nearly all groups are flat ({flat:.0%}): equal rewards teach nothing. {advice}"
        for key in (key for key in recent[-1] if key.startswith("reward/")):
            name = key.removeprefix("reward/")
            # `repetition` is 0 at its best, and NAME/PART is only a part of a reward's result.
            weight = max((weights[name] for weights in self.weights_by_source if name in weights), default=1)
            is_sought = weight > 0 and name != "repetition" and "/" not in name
            if is_sought and all(line.get(key) == 0 for line in lines):
                advice = "Set report.print_samples=true to see what it is given, or teach the form with `lightrft sft`."
                steps = f"{len(lines)} steps" if len(lines) > 1 else "1 step"
                yield key, f"The reward '{name}' never fires: it has been 0 for {steps}. {advice}"
        initial, entropy = _mean(self.first_lines, "entropy"), _mean(recent, "entropy")
        if 0 < entropy < _COLLAPSED * initial and not is_solved:
            advice = "Lower train.lr, or in a new run raise algorithm.kl.coef or algorithm.entropy.coef."
            change = f"from {initial:.2g} to {entropy:.2g}"
            yield "entropy", f"Entropy is collapsing, {change}, so the policy stops exploring. {advice}"
        if "failed_clips" in recent[-1]:
            yield from self._speech_warnings(recent)
        kl = _mean(recent, "kl")
        # A short answer moves a token by a nat or two just by becoming sure.
        is_large = kl > _KL_GROWING and kl * (recent[-1].get("length") or math.inf) > _KL_OF_A_COMPLETION
        if kl > _KL_TOO_FAR or (is_large and before and kl > 2 * _mean(before, "kl")):
            advice = "Lower train.lr, or in a new run raise algorithm.kl.coef or set algorithm.kl.target."
            yield "kl", f"KL is running away: {kl:.2g} a token from the reference. {advice}"

    def _speech_warnings(self, recent: list[Line]) -> Iterator[tuple[str, str]]:
        """How a model that speaks cheats a recogniser or a speaker encoder (arXiv 2509.18531)."""
        advice = "Listen to it in the report. Keep an earlier checkpoint, or in a new run raise algorithm.kl.coef."
        for key, has_drifted, what in (
            ("seconds_per_word", lambda start, now: 0 < now < (1 - _DRIFT) * start, "rushes"),
            ("seconds_per_word", lambda start, now: 0 < (1 + _DRIFT) * start < now, "drags"),
            # Where nothing is voiced there is no pitch, whose mean is then 0.
            ("pitch_spread", lambda start, now: now < (1 - _DRIFT) * start, "goes flat"),
            ("truncated", lambda start, now: now > start + _MORE_FAULTS, "more often never stops"),
            ("failed_clips", lambda start, now: now > start + _MORE_FAULTS, "more often fails, as by silence"),
        ):
            start, now = _mean(self.first_lines, key), _mean(recent, key)
            if has_drifted(start, now):
                yield what, f"The model's speech {what}: {key} went from {start:.2g} to {now:.2g}. {advice}"


def _differ(key: str, peak: Line, line: Line, pairs: int) -> bool:
    """Whether two evaluations differ by more than chance, by their 95% intervals, if so many `pairs` could have."""
    low, high = sorted((peak, line), key=itemgetter(key))
    gap, below, above = high[key] - low[key], interval_of(low, key), interval_of(high, key)
    if not (below and above):
        return bool(gap > _FALL * abs(peak[key]))
    widening = NormalDist().inv_cdf(0.025 / pairs) / NormalDist().inv_cdf(0.025)  # Bonferroni's correction
    return bool(gap > widening * math.hypot(below[1] - low[key], high[key] - above[0]))


def _mean(lines: list[Line], key: str) -> float:
    return fmean([line[key] for line in lines if line.get(key) is not None] or [0])
