"""Apply a run's rewards. A reward that fails is counted and named, and `failures.py` says what that is worth."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from lightrft.config import Config
from lightrft.errors import RunError, UserError
from lightrft.rewards.base import Failure, Itemized, RewardFn, RewardValue, answer_text, as_number
from lightrft.rewards.failures import FailureValues, Scored
from lightrft.rewards.judges.speech import speech_metrics
from lightrft.rewards.registry import RewardFunction, check_settings, find_reward
from lightrft.types import Completion, Group, Media, Metrics, Prompt, Speech
from lightrft.utils import distributed
from lightrft.utils.console import warn

RewardSpecs = Sequence[Any] | Mapping[Any, float] | RewardFunction | str
_BROKEN_BATCHES = 3


class RewardSet:
    """The rewards that a row gets, with their weights: those of the config, or of the row's own source."""

    def __init__(self, weights: dict[RewardFn, float]) -> None:
        self.weights = weights
        self.paid = {reward.name: weight for reward, weight in weights.items() if weight}
        # A built-in reward is numbered if one of the user's own has its name.
        self.built_in = {re.sub(r"_\d+$", "", reward.name) for reward in weights if not reward.show_call}
        # The first reward that says whether an answer is right, and the one whose reading is `Completion.answer`.
        self.grader = next((reward for reward in weights if reward.is_binary), None)
        self.reader = self.grader or next((reward for reward in weights if reward.read), None)
        self.is_label_free = any(reward.is_label_free and weight for reward, weight in weights.items())
        self.scores_transcripts = not self.built_in.isdisjoint(("wer", "cer"))


class RewardManager:
    """A run's reward functions and their weights. It scores groups, and computes the reward metrics."""

    implied: tuple[str, ...] = ()  # the names of rewards that every row gets, with weight 1

    def __init__(self, specs: RewardSpecs, config: Config) -> None:
        """`specs` are the rewards of every row whose source has none of its own."""
        specs = [specs] if callable(specs) or isinstance(specs, str) else specs
        settings = config.reward_settings
        self.counts_failures = not config.is_legacy_run  # release 0.2 left them all out, like outages
        pairs = {"": list(specs.items()) if isinstance(specs, Mapping) else [(spec, 1.0) for spec in specs]}
        pairs |= {name: list(rewards.items()) for name, rewards in config.data.rewards_by_source().items()}
        for name, weighted in pairs.items():
            weighted += [(spec, 1.0) for spec in self.implied if all(spec != named for named, _ in weighted)]
            is_used = weighted or len(pairs) == 1
            if is_used and not any(weight for _, weight in weighted) and not config.algorithm.teacher:
                whose = f" of the source '{name}'" if name else ""
                raise UserError(f"No reward{whose} has a weight. Set rewards, such as rewards: {{choice: 1.0}}.")
        check_settings(settings, [spec for weighted in pairs.values() for spec, _ in weighted])
        self.sets = self._find_sets(pairs, config)  # by data source, with "" for all others
        self.functions = list(dict.fromkeys(reward for rewards in self.sets.values() for reward in rewards.weights))
        self.speech_models = [model for reward in self.functions for model in reward.speech_models]
        self.bounds = {reward.name: reward.bounds for reward in self.functions if reward.bounds}
        self.has_label_free = any(rewards.is_label_free for rewards in self.sets.values())
        self.has_weights = any(rewards.paid for rewards in self.sets.values())  # else a teacher alone trains
        self.normalizer = settings.wer.normalizer if settings.wer else None
        self.first_failures: dict[str, str] = {}  # by a reward's name: the row and the reason
        self.first_fault: str | None = None  # of a clip: the row and the reason
        self._broken_batches: Counter[str] = Counter()
        self._traced: set[str] = set()  # the rewards whose first traceback has been shown

    def _find_sets(self, pairs: dict[str, list[tuple[Any, float]]], config: Config) -> dict[str, RewardSet]:
        """Resolve each source's rewards. One that several name is made once, because it may load a model."""
        sets: dict[str, RewardSet] = {}
        found: dict[str, RewardFn] = {}  # by its name in the config
        seen: Counter[str] = Counter()
        for data_source, weighted in pairs.items():
            weights: dict[RewardFn, float] = {}
            for spec, weight in weighted:
                reward = found.get(spec) if data_source else None
                if reward is None:
                    reward = self.find(spec, config)
                    seen[reward.name] += 1
                    suffix = f"_{seen[reward.name]}" if seen[reward.name] > 1 else ""
                    reward = replace(reward, name=reward.name + suffix)
                if isinstance(spec, str):
                    found.setdefault(spec, reward)
                weights[reward] = weight
            sets[data_source] = RewardSet(weights)
        return sets

    def of(self, data_source: str) -> RewardSet:
        """Return the rewards of a source's rows."""
        return self.sets.get(data_source, self.sets[""])

    def of_record(self, record: Scored) -> RewardSet:
        """Return the rewards that scored a completion, given its `record`."""
        return self.of(record.get("data_source", ""))

    def weights_by_source(self) -> dict[str, dict[str, float]]:
        """Return each source's weights by their rewards' names. "" has those of all other rows."""
        return {
            data_source: {reward.name: weight for reward, weight in rewards.weights.items()}
            for data_source, rewards in self.sets.items()
        }

    def set_micro_batch_tokens(self, tokens: int) -> None:
        """Give the memory plan's micro-batch size to the rewards that run a model, before they first score."""
        for reward in self.functions:
            if reward.set_micro_batch_tokens:
                reward.set_micro_batch_tokens(tokens)

    def find(self, spec: str | RewardFunction, config: Config) -> RewardFn:
        """Resolve one of the run's rewards. A subclass may know more names."""
        return find_reward(spec, config)

    def fingerprints(self) -> dict[str, str]:
        """Return a hash of the code of each of the user's own rewards, by its name."""
        return {reward.name: reward.fingerprint for reward in self.functions if reward.fingerprint}

    def check_columns(self, columns: set[str], source: str, data_source: str = "") -> None:
        """Raise if a reward of `data_source` needs a column that its rows lack. `source` names them."""
        for reward in self.of(data_source).weights:
            needed = [*reward.columns, *reward.bind_columns(columns)]
            if missing := [column for column in needed if column not in columns]:
                raise UserError(
                    f"The reward '{reward.name}' needs the column '{missing[0]}', which {source} lacks. "
                    f"Its columns are: {', '.join(sorted(columns))}. data.columns can rename one."
                )

    def check_row(self, prompt: Prompt) -> None:
        """Raise if a reward cannot grade this prompt's row."""
        for reward in self.of(prompt.data_source).weights:
            # The start's votes for `consensus` would be on the first window alone.
            if (reward.reads_media or reward.is_label_free) and any(item.recording for item in prompt.media):
                raise UserError(
                    f"'{reward.name}' cannot hear a long recording. With a transcript, give its set another reward, "
                    "such as wer. Without one, set data.cut_at_pauses"
                )
            if reward.check_row:
                reward.check_row(prompt)

    def trial_group(self, row_prompt: Prompt, prompt: Prompt, completions: list[Completion]) -> Group:
        """Build the group that reward functions would see, if `completions` answered a row's first `prompt`."""
        for completion in completions if prompt.text_to_say else ():  # a second of a tone stands for its speech
            clip = Media("audio", "a tone", 0.1 * np.sin(np.arange(16_000, dtype=np.float32) / 16), 16_000)
            completion.speech = Speech(prompt.text_to_say, clip, seconds=1.0, pitch_spread=0.0)
        return Group(row_prompt, completions)

    def score(self, groups: list[Group], together: bool = False) -> None:
        """Score each completion in place: set `rewards` to those that apply to it, and `reward` to their weighted sum.

        `together` says that every rank is scoring its share of one batch now.
        """
        samples = _samples_of(groups)
        for prompt, completion in samples:
            completion.rewards, completion.errors, completion.failures = {}, {}, []
            completion.data_source, completion.weights = prompt.data_source, self.of(prompt.data_source).paid
            completion.bounds = self.bounds if completion.speech else {}
            if completion.speech and completion.speech.fault:  # no reward is asked, so none can be fooled
                self.first_fault = self.first_fault or f"{_label(prompt)}: {completion.speech.fault}"
                names = [reward.name for reward in self.of(prompt.data_source).weights]
                for name in names:
                    _record(completion, name, Failure(completion.speech.fault))
                self._blame(completion, names)
        for reward in self.functions:
            own_groups = self._scored_by(reward, groups)
            scores, failures = reward.score(own_groups) if own_groups else [], []
            for (prompt, completion), score in zip(_samples_of(own_groups), scores, strict=True):
                if failure := _record(completion, reward.name, score):
                    failures.append(replace(failure, reason=f"{_label(prompt)}: {failure.reason}"))
                    if not failure.is_outage:
                        self._blame(completion, [reward.name])
            self._report(reward, failures, len(scores), together)
        skipped = []
        for prompt, completion in samples:
            weights = completion.weights
            terms = [(value, weights[name]) for name, value in completion.rewards.items() if name in weights]
            known = [value * weight for value, weight in terms if value is not None]
            # With no weights at all, a teacher alone trains the policy.
            completion.reward = math.fsum(known) if (terms or not weights) and len(known) == len(terms) else None
            completion.answer = self._answer(prompt, completion)
            if weights and not terms:  # or a reply could escape its score by making every reward skip it
                self._blame(completion, weights)
                skipped.append(prompt)
        if skipped:
            count = f"{len(skipped)} of {len(samples)} completions"
            warn(f"No reward applies to {count}, such as one of {_label(skipped[0])}.", any_rank=True)

    def _scored_by(self, reward: RewardFn, groups: list[Group]) -> list[Group]:
        """The groups whose rows get a reward, without the speech that has a fault."""
        own = []
        for group in (group for group in groups if reward in self.of(group.prompt.data_source).weights):
            whole = [each for each in group.completions if not (each.speech and each.speech.fault)]
            if len(whole) == len(group.completions):
                own.append(group)
            elif whole:
                own.append(replace(group, completions=whole))
        return own

    def evaluate(self, groups: list[Group]) -> None:
        """Let the rewards measure what they only do for held-out rows, such as a second recogniser's transcripts."""
        for reward in self.functions:
            if reward.evaluate:
                reward.evaluate(self._scored_by(reward, groups))

    def _blame(self, completion: Completion, names: Iterable[str]) -> None:
        if self.counts_failures:
            completion.failures += names

    def failure_values(self, completions: Iterable[Scored] = ()) -> FailureValues:
        """Work out what a failure counts as beside these scored completions."""
        return FailureValues(self.weights_by_source(), self.bounds).observe(completions)

    def _answer(self, prompt: Prompt, completion: Completion) -> str | None:
        reader = self.of(prompt.data_source).reader
        if not reader or not reader.read or reader.name in completion.errors:
            return None
        return reader.read(answer_text(prompt, completion.text), prompt.row)

    def _report(self, reward: RewardFn, failures: list[Failure], total: int, together: bool) -> None:
        name = reward.name
        if together:
            shares = distributed.gather((failures, total))
            failures = [failure for share, _ in shares for failure in share]
            total = sum(count for _, count in shares)
        if total and (together or distributed.world_size() == 1):  # one rank's share may be a single bad row
            self._broken_batches[name] = self._broken_batches[name] + 1 if 0 < len(failures) == total else 0
        if not failures:
            return
        first = next((failure for failure in failures if failure.traceback), failures[0])
        if self._broken_batches[name] >= _BROKEN_BATCHES:
            raise (RunError if reward.is_service else UserError)(
                f"The reward '{name}' failed on every completion of {_BROKEN_BATCHES} batches in a row; {first.reason}"
            )
        self.first_failures.setdefault(name, first.reason)
        lines = [f"The reward '{name}' failed on {len(failures)} of {total} completions; {first.reason}"]
        if first.traceback and name not in self._traced:
            self._traced.add(name)
            lines.append(first.traceback)
        warn("\n".join(lines), any_rank=not together)

    def record(self, completion: Completion) -> Metrics:
        """What the metrics need of a scored completion, as answers.jsonl stores it."""
        record: Metrics = {
            "text": completion.text,
            "tokens": completion.action_count,
            "truncated": completion.truncated,
        }
        record |= {"rewards": completion.rewards, "reward": completion.reward, "errors": completion.errors}
        if completion.failures:
            record["failures"] = completion.failures
        if completion.data_source:
            record["data_source"] = completion.data_source
        if self.of(completion.data_source).reader:
            record["answer"] = completion.answer
        if completion.speech:
            record["speech"] = completion.speech.record()
        return record

    def metrics(self, records: Sequence[Scored], worst: FailureValues) -> Metrics:
        """The reward metrics of training and evaluation: mean rewards, failures, accuracy, length and truncation."""
        means = mean_rewards(list(map(worst.fill, records)))
        metrics = {
            "reward": means["reward"],
            "length": fmean(record["tokens"] for record in records),
            "truncated": fmean(record["truncated"] for record in records),
        }
        sets = list(map(self.of_record, records))
        for reward in self.functions:
            own = [record for record, rewards in zip(records, sets, strict=True) if reward in rewards.weights]
            if not own:
                continue
            values = [record["rewards"][reward.name] for record in own if reward.name in record["rewards"]]
            metrics[f"reward/{reward.name}"] = means.get(f"reward/{reward.name}")
            metrics[f"reward_failures/{reward.name}"] = values.count(None)
            if reward.may_skip:
                metrics[f"reward_skips/{reward.name}"] = len(own) - len(values)
        if graded := [record for record, rewards in zip(records, sets, strict=True) if rewards.grader]:
            metrics["accuracy"] = fmean(map(self.is_correct, graded))
        metrics |= means  # which adds the parts of a reward
        if read := [record for record, rewards in zip(records, sets, strict=True) if rewards.reader]:
            # The earlier releases stored no answer of a transcript.
            metrics["unparsed"] = fmean(record.get("answer", "") is None for record in read)
        if speeches := [record["speech"] for record in records if "speech" in record]:
            metrics |= speech_metrics(speeches)
        return metrics

    def is_correct(self, record: Scored) -> bool:
        """Whether a completion's grader gave it 1. A failure counts as not right."""
        grader = self.of_record(record).grader
        return grader is not None and bool(record["rewards"][grader.name] == 1)

    def summarize_sources(self, completions: list[Completion]) -> Metrics:
        """The metrics of each named source among a step's completions, under source/NAME/."""
        worst = self.failure_values(map(self.record, completions))
        metrics: Metrics = {}
        for name in sorted({completion.data_source for completion in completions} - {""}):
            own = [completion for completion in completions if completion.data_source == name]
            own_metrics = self.summarize(own, worst) | {"completions": len(own)}
            metrics |= {f"source/{name}/{key}": value for key, value in own_metrics.items()}
        return metrics

    def summarize(self, completions: list[Completion], worst: FailureValues | None = None) -> Metrics:
        """The `metrics` of completions that have just been scored."""
        records = list(map(self.record, completions))
        return self.metrics(records, worst or self.failure_values(records))


def _record(completion: Completion, name: str, score: RewardValue) -> Failure | None:
    """Store one reward's score on its completion, and return it if it is a failure."""
    if isinstance(score, float):
        score = as_number(score)
    if isinstance(score, Failure):
        completion.rewards[name], completion.errors[name] = None, score.reason
        return score
    if isinstance(score, Itemized):
        completion.rewards |= {name: score.total} | {f"{name}/{key}": part for key, part in score.parts.items()}
    elif score is not None:
        completion.rewards[name] = score
    return None


def _samples_of(groups: list[Group]) -> list[tuple[Prompt, Completion]]:
    return [(group.prompt, completion) for group in groups for completion in group.completions]


def _label(prompt: Prompt) -> str:
    return prompt.label or f"id {prompt.id}"


def mean_rewards(completions: list[Scored]) -> dict[str, float | None]:
    """Average the weighted sum, each reward and each of its parts, by their names as metrics."""
    means = {"reward": known_mean(scored["reward"] for scored in completions)}
    for name in dict.fromkeys(name for scored in completions for name in scored["rewards"]):
        means[f"reward/{name}"] = known_mean(scored["rewards"].get(name) for scored in completions)
    return means


def known_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
