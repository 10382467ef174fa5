"""MMAU's and MMAR's predictions files, and the rule by which their official scripts score them."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from lightrft.data.sources.files import read_rows
from lightrft.errors import UserError, suggestion
from lightrft.evaluation.statistics import share_interval
from lightrft.evaluation.tables import grouped, show_table, with_interval
from lightrft.rewards.answers import final_answer, normalize
from lightrft.rewards.choice import chosen_option, options_of
from lightrft.utils.console import log, warn

# The keys of a prediction, the current one first, and the columns that the official script breaks its score down by.
_BENCHMARKS = {
    "mmau": (("model_output", "model_prediction"), ("task", "difficulty", "sub-category")),
    "mmar": (("answer_prediction",), ("modality", "category", "sub-category")),
}


def prediction_of(completion: str, row: dict[str, Any]) -> str:
    """The official rule knows neither letters nor tags, and would read any thinking as a part of the answer."""
    try:
        options, chosen = options_of(row), chosen_option(completion, row)
    except UserError:  # a `choices` column that means something else
        options, chosen = [], None
    # As the row writes it: the rule wants every word of the answer, and so its label too.
    named = (str(row["choices"][at]) for at, option in enumerate(options) if normalize(option) == chosen)
    return next(named, (final_answer(completion) or "").strip())


def with_prediction(row: dict[str, Any], prediction: str) -> dict[str, Any]:
    """The row as both scripts read it."""
    return row | {keys[0]: prediction for keys, _ in _BENCHMARKS.values()}


def plain_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Without media in memory. Dates and the like become text."""

    def as_text(value: Any) -> str:
        if not isinstance(value, date | Decimal):
            raise TypeError
        return str(value)

    plain = {}
    for name, value in row.items():
        with suppress(TypeError):
            plain[name] = json.loads(json.dumps(value, default=as_text))
    return plain


def is_right(prediction: str, answer: str, choices: list[str]) -> bool:
    """It has every word of the answer, and no other word of any option. Too easy to game for a reward."""
    said, wanted, offered = (set(re.findall(r"\w+", own.lower())) for own in (prediction, answer, " ".join(choices)))
    return bool(said) and wanted <= said and said.isdisjoint(offered - wanted)


def score_file(path: Path, benchmark: str) -> dict[str, Any]:
    if benchmark not in _BENCHMARKS:
        raise UserError(f"Unknown benchmark '{benchmark}'. {suggestion(benchmark, _BENCHMARKS)}")
    (keys, columns), rows = _BENCHMARKS[benchmark], read_rows(path)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{path} should hold the benchmark's rows, each as an object with its prediction.")
    if not (key := next((key for key in keys if any(row.get(key) is not None for row in rows)), None)):
        found = ", ".join(dict.fromkeys(name for row in rows for name in row))
        raise UserError(f"No row of {path} has '{keys[0]}', where {benchmark.upper()} reads it. They have: {found}.")
    answered = {number: row for number, row in enumerate(rows, 1) if row.get(key) is not None}
    right = [_graded(row, key, f"{path}, row {number}") for number, row in answered.items()]
    ids = Counter(str(row["id"]) for row in answered.values() if row.get("id") is not None)
    if repeated := [name for name, count in ids.items() if count > 1]:
        warn(
            f"{len(repeated):,} ids come more than once, such as {repeated[0]}. Each row counts, as it does officially."
        )
    if odd := [at for at, row in answered.items() if normalize(row["answer"]) not in map(normalize, row["choices"])]:
        warn(f"The answer is none of the choices in {len(odd):,} rows, such as row {odd[0]}. The rule needs its text.")
    by = {
        column: {name: _counts(own) for name, own in grouped(right, values).items()}
        for column in columns
        if any(values := [row.get(column) for row in answered.values()])
    }
    return {"benchmark": benchmark, **_counts(right), "missing": len(rows) - len(right), "by": by}


def _graded(row: Mapping[str, Any], key: str, where: str) -> bool:
    prediction, answer, choices = row[key], row.get("answer"), row.get("choices")
    if not isinstance(choices, list) or not choices or not all(isinstance(own, str | int | float) for own in choices):
        raise UserError(f"{where}: 'choices' should be a list of the options' texts, not {choices!r:.80}.")
    if not (answer.strip() if isinstance(answer, str) else answer in choices):  # a number might be an index
        raise UserError(f"{where}: 'answer' should be the right option's text, not {answer!r:.80}.")
    if not isinstance(prediction, str | int | float):
        raise UserError(f"{where}: '{key}' should be text, not {prediction!r:.80}.")
    return is_right(str(prediction), str(answer), [str(own) for own in choices])


def _counts(right: list[bool]) -> dict[str, Any]:
    counts = {"correct": sum(right), "total": len(right), "accuracy": sum(right) / len(right)}
    return counts | {"interval": share_interval([float(own) for own in right])}


def show_score(path: Path, benchmark: str, as_json: bool) -> None:
    result = score_file(path, benchmark.lower())
    if missing := result["missing"]:
        whole = result["correct"] / (result["total"] + missing)
        warn(
            f"{missing:,} rows have no prediction and are left out, as officially. As wrong ones they give {whole:.1%}."
        )
    if as_json:
        return log(json.dumps(result))

    def line(name: str, own: Mapping[str, Any]) -> list[str]:
        return [name, str(own["correct"]), str(own["total"]), with_interval(own, "accuracy")]

    lines = [["", "correct", "total", "accuracy"], line(benchmark.upper(), result)]
    for column, parts in result["by"].items():
        lines += [[], [column], *(line(f"  {name}", own) for name, own in parts.items())]
    show_table(lines)
