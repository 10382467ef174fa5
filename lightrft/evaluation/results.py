"""Evaluation metrics: from each row's scored completions to means, intervals, and the table that shows them."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypeVar

from lightrft.evaluation.benchmarks import json_columns, prediction_of
from lightrft.evaluation.corpus import Record, corpus_metrics
from lightrft.evaluation.statistics import majority, mean_interval, pass_at, share_interval
from lightrft.evaluation.tables import group_by, show_table, with_interval
from lightrft.rewards.base import answer_text
from lightrft.rewards.builtin.iou import first_iou, right_regions
from lightrft.rewards.builtin.math import are_equal, given_expression
from lightrft.rewards.builtin.transcript import Unit, transcript_errors
from lightrft.rewards.failures import FailureValues
from lightrft.rewards.manager import RewardManager, RewardSet, known_mean
from lightrft.types import Group, Metrics, Prompt
from lightrft.utils.console import log, warn

T = TypeVar("T")
_MANY_UNPARSED = 0.3


def row_record(group: Group, media: str, rewards: RewardManager) -> Record:
    """A scored group as a line of answers.jsonl. `media` is the row's variant, such as intact, blank or swapped."""
    prompt, prefix = group.prompt, answer_text(group.prompt, "")
    prediction = prediction_of(prefix + group.completions[0].text, prompt.row)
    record = {"media": media, "row": prompt.index, "id": prompt.id, "prediction": prediction}
    if prefix:  # the start of the reply that the prompt holds, such as <think>
        record["prefix"] = prefix
    samples = list(map(rewards.record, group.completions))
    add_first_ious(samples, prompt, rewards)
    return record | {"completions": samples}


def add_first_ious(samples: list[Record], prompt: Prompt, rewards: RewardManager) -> None:
    """Note what recall counts. It needs the boxes in the model's units, which only the prompt knows."""
    if "iou" in rewards.of(prompt.data_source).built_in and right_regions(prompt.row):  # else there is nothing to find
        for sample in samples:
            has_failed = sample["rewards"].get("iou") is None
            sample["first_iou"] = 0.0 if has_failed else first_iou(answer_text(prompt, sample["text"]), prompt)


def grading_of(group: Group, rewards: RewardManager) -> list[Record]:
    """Give each completion its row's `reference`, the `answer` that was read from it, and a transcript's `alignment`.

    They are for samples.jsonl and the report. Each is left out where no reward uses it.
    """
    row, records, own = group.prompt.row, [], rewards.of(group.prompt.data_source)
    reference = {} if row.get("answer") is None else json_columns({"reference": row["answer"]})
    unit: Unit = "word" if "wer" in own.built_in else "character"
    for completion in group.completions:
        record = reference | ({"answer": completion.answer} if own.reader else {})
        if own.scores_transcripts and reference:
            text = answer_text(group.prompt, completion.text)
            record["alignment"] = transcript_errors(text, row, unit, rewards.normalizer).alignment
        records.append(record)
    return records


def pass_rate(completions: list[Record], rewards: RewardManager, worst: FailureValues | None = None) -> float | None:
    """The share of a row's samples that are correct, or of its episodes that succeed. Else its mean reward, out of 1.

    `worst` holds all rows' failure values. A sample that an outage left unscored is left out. None: they all were.
    """
    if "success" in completions[0]:
        scored = (episode for episode in completions if episode["reward"] is not None or episode.get("failures"))
        return known_mean(episode["success"] for episode in scored)
    own = rewards.of_record(completions[0])
    if own.grader:
        return fmean(map(rewards.is_correct, completions))
    worst = worst or rewards.failure_values(completions)
    values = [worst.fill(completion)["reward"] for completion in completions]
    if "speech" in completions[0]:  # a failed clip is ranked below all rewards, but passes no less than a wrong one
        values = [0.0 if each.get("failures") else each["reward"] and max(0.0, each["reward"]) for each in completions]
    mean = known_mean(values)
    # `repetition` is 0 at its best.
    best = sum(weight for reward, weight in own.weights.items() if weight > 0 and reward.name != "repetition")
    return mean and mean / (best or 1)


def mean_scores(
    rows: list[list[Record]], rewards: RewardManager, worst: FailureValues
) -> dict[str, tuple[float | None, list[float] | None]]:
    """The mean and 95% interval of accuracy, success and reward, as far as they apply, from each row's completions.

    Every row has the same weight. A completion whose grading failed counts as wrong.
    """
    shares = {}
    if graded := _graded(rows, rewards):
        shares["accuracy"] = [fmean(map(rewards.is_correct, row)) for row in graded]
    if "success" in rows[0][0]:
        shares["success"] = [fmean(completion["success"] for completion in row) for row in rows]
    row_rewards = [known_mean(worst.fill(completion)["reward"] for completion in row) for row in rows]
    known = [reward for reward in row_rewards if reward is not None]
    scores = {name: (fmean(values), share_interval(values, len(rows[0]))) for name, values in shares.items()}
    return {**scores, "reward": (known_mean(known), mean_interval(known))}


def _graded(rows: list[list[Record]], rewards: RewardManager) -> list[list[Record]]:
    """The rows with a reward that says whether an answer is right."""
    return [row for row in rows if rewards.of_record(row[0]).grader]


def compute_results(
    records: list[Record], columns: list[dict[str, Any]], sets: list[str], by: list[str], rewards: RewardManager
) -> Metrics:
    """The metrics of all rows, under "by" those of each value of each column in `by`, and under "sets" of each set.

    `columns` and `sets` are per row. A row whose set is "" is in none.
    """
    worst = rewards.failure_values(completion for record in records for completion in record["completions"])

    def results_of(answered: list[tuple[Record, dict[str, Any]]]) -> Metrics:
        breakdowns = {}
        for column in by:
            parts = group_by(answered, [row.get(column) for _, row in answered])
            breakdowns[column] = {value: _metrics(part, rewards, worst) for value, part in parts.items()}
        return _metrics(answered, rewards, worst) | {"by": breakdowns}

    answered = list(zip(records, columns, strict=True))
    by_set = {name: results_of(part) for name, part in split_by_set(answered, sets).items()}
    return results_of(answered) | ({"sets": by_set} if by_set else {})


def split_by_set(items: Sequence[T], sets: Sequence[str]) -> dict[str, list[T]]:
    """Group rows' items by the names of their held-out sets, in the config's order. "" is no set."""
    parts: dict[str, list[T]] = {}
    for item, name in zip(items, sets, strict=True):
        if name:
            parts.setdefault(name, []).append(item)
    return parts


def _metrics(answered: list[tuple[Record, dict[str, Any]]], rewards: RewardManager, worst: FailureValues) -> Metrics:
    records, columns = zip(*answered, strict=True)
    rows = [record["completions"] for record in records]
    completions = [completion for row in rows for completion in row]
    scores, shared = mean_scores(rows, rewards, worst), rewards.metrics(completions, worst)
    metrics: Metrics = {"rows": len(rows), "samples": len(rows[0])}
    if graded := _graded(rows, rewards):
        metrics["accuracy"], metrics["interval"] = scores["accuracy"]
        metrics |= _multi_sample_metrics(graded, rewards)
    if "success" in scores:
        metrics["success"], metrics["interval"] = scores["success"]
        metrics["lost_episodes"] = shared["lost_episodes"]
    corpus, intervals = corpus_metrics(records, columns, rewards)
    metrics |= corpus | ({"intervals": intervals} if intervals else {})
    metrics["reward"], reward_interval = scores["reward"]
    metrics.setdefault("interval", reward_interval)
    metrics |= {name: mean for name, mean in shared.items() if name.startswith("reward/") or name == "unparsed"}
    metrics |= {
        name: value for name, value in shared.items() if name.startswith(("tool_", "turn_limit", "cut_results"))
    }
    metrics |= {name: shared[name] for name in ("seconds_per_word", "pitch_spread", "failed_clips") if name in shared}
    metrics["reward_failures"] = sum(None in completion["rewards"].values() for completion in completions)
    return metrics | {"truncated": shared["truncated"], "length": shared["length"]}


def _multi_sample_metrics(rows: list[list[Record]], rewards: RewardManager) -> Metrics:
    """pass@2, pass@4, ..., pass@k and the majority vote, if each row has k > 1 completions."""
    samples = len(rows[0])
    if samples == 1:
        return {}
    correct, sets = [list(map(rewards.is_correct, row)) for row in rows], [rewards.of_record(row[0]) for row in rows]
    answers = [votes([completion["answer"] for completion in row], own) for row, own in zip(rows, sets, strict=True)]
    sizes = [2**power for power in range(1, (samples - 1).bit_length())] + [samples]
    metrics = {f"pass@{k}": fmean(pass_at(k, row) for row in correct) for k in sizes}
    failures = [
        sum(own.grader.name in completion.get("failures", ()) for completion in row)
        for row, own in zip(rows, sets, strict=True)
        if own.grader
    ]
    return metrics | {"majority": fmean(map(majority, answers, correct, failures))}


def votes(answers: list[str | None], rewards: RewardSet) -> list[str | None]:
    """Give equal answers one spelling, that of the first, so that 1/2 and 0.5 vote together."""
    if not rewards.grader or rewards.grader.read is not given_expression:
        return answers
    spellings: dict[str | None, str | None] = {None: None}
    for answer in filter(None, dict.fromkeys(answers)):
        earlier = filter(None, dict.fromkeys(spellings.values()))
        spellings[answer] = next((other for other in earlier if are_equal(answer, other)), answer)
    return [spellings.get(answer) for answer in answers]


def show_results(results: Mapping[str, Metrics]) -> None:
    """Print the table of all rows, and then that of each named set. `results` are by the variant of the media."""
    intact = results["intact"]
    _show_table(results, "")
    for name in intact.get("sets", ()):
        log("")
        _show_table({variant: metrics["sets"][name] for variant, metrics in results.items()}, f"{name}: ")
    if intact.get("unparsed", 0) > _MANY_UNPARSED:
        warn(
            f"No answer could be read from {intact['unparsed']:.0%} of the samples, and they count as wrong. Read them "
            "in answers.jsonl. Ask for the answer's form in data.template, or raise eval.max_new_tokens."
        )


def _show_table(results: Mapping[str, Metrics], title: str) -> None:
    """Print a table with a column for each variant of the media, and then the breakdowns."""
    intact = results["intact"]
    error_rate = "corpus_wer" if intact.keys() & {"reward/wer", "reward/intelligibility"} else "corpus_cer"
    main = next(
        name for name in ("success", "accuracy", error_rate, "corpus_bleu", "corpus_chrf", "reward") if name in intact
    )
    label = f"{main} (mean@{intact['samples']})" if intact["samples"] > 1 else main
    lines = [[f"{title}{intact['rows']:,} rows", *(results if len(results) > 1 else [""])]]
    lines.append([label, *(with_interval(metrics, main) for metrics in results.values())])
    for name in intact:
        if name not in ("rows", "samples", "interval", "intervals", "by", "sets", main):
            lines.append([name, *(with_interval(metrics, name) for metrics in results.values())])
    for column, parts in intact["by"].items():
        lines += [[], [column, main]]
        for value, part in parts.items():
            cells = (with_interval(metrics["by"][column][value], main) for metrics in results.values())
            lines.append([f"  {value} ({part['rows']:,})", *cells])
    show_table(lines)
