"""From each row's answers to figures, and the tables that show them."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from lightrft.evaluation.benchmarks import prediction_of
from lightrft.evaluation.statistics import majority, mean_interval, pass_at, share_interval
from lightrft.evaluation.tables import grouped, show_table, shown, with_interval
from lightrft.rewards.base import Reward, samples_of
from lightrft.rewards.scoring import Rewards, known_mean
from lightrft.types import Episode, Group

Record = dict[str, Any]  # a line of answers.jsonl
Figures = dict[str, Any]


def record_of(group: Group, media: str, graded: Reward | None, rewards: Rewards) -> Record:
    """`graded` is the reward that says what is right, if the config has one."""
    prompt, texts = group.prompt, [text for text, _ in samples_of([group])]
    completions = [
        {"text": own.text, "tokens": len(own.token_ids), "truncated": own.truncated}
        | {"rewards": own.rewards, "reward": own.reward}
        | ({"answer": graded.parse(text, prompt.row)} if graded and graded.parse else {})
        | ({"success": rewards.has_succeeded(own), "fault": own.fault} if isinstance(own, Episode) else {})
        for own, text in zip(group.completions, texts, strict=True)
    ]
    prediction = prediction_of(texts[0], prompt.row)
    return {"media": media, "row": prompt.index, "id": prompt.id, "prediction": prediction, "completions": completions}


def results_of(records: list[Record], rows: list[dict[str, Any]], by: list[str], graded: Reward | None) -> Figures:
    """The figures of all rows, and of those that share each value of the columns in `by`."""
    parts = {column: grouped(records, [row.get(column) for row in rows]) for column in by}
    each = {column: {value: figures_of(own, graded) for value, own in parts[column].items()} for column in by}
    return figures_of(records, graded) | {"by": each}


def figures_of(records: list[Record], graded: Reward | None) -> Figures:
    """Every row weighs the same. A sample whose reward failed was not shown right."""
    rows = [record["completions"] for record in records]
    every, k = [own for row in rows for own in row], len(rows[0])
    figures: Figures = {"rows": len(rows), "samples": k}
    rewards = [mean for row in rows if (mean := known_mean(own["reward"] for own in row)) is not None]
    if graded:
        right = [[own["rewards"][graded.name] == 1 for own in row] for row in rows]
        shares = [fmean(own) for own in right]
        figures |= {"accuracy": fmean(shares), "interval": share_interval(shares, k)}
        if k > 1:
            for drawn in [*(2**power for power in range(1, (k - 1).bit_length())), k]:
                figures[f"pass@{drawn}"] = fmean(pass_at(drawn, own) for own in right)
            figures["majority"] = fmean(map(majority, ([own["answer"] for own in row] for row in rows), right))
        figures["unparsed"] = fmean(own["answer"] is None for own in every)
    if "success" in every[0]:
        shares = [fmean(own["success"] for own in row) for row in rows]
        figures |= {"success": fmean(shares), "interval": share_interval(shares, k)}
        figures["lost_episodes"] = sum(own["fault"] is not None for own in every)
    figures["reward"] = known_mean(rewards)
    figures.setdefault("interval", mean_interval(rewards))
    for name in dict.fromkeys(name for own in every for name in own["rewards"]):
        figures[f"reward/{name}"] = known_mean(own["rewards"].get(name) for own in every)
    return figures | {
        "reward_failures": sum(None in own["rewards"].values() for own in every),
        "truncated": fmean(own["truncated"] for own in every),
        "length": fmean(own["tokens"] for own in every),
    }


def show_results(results: Mapping[str, Figures]) -> None:
    """A column for each state of the media, and then the breakdowns."""
    first = results["intact"]
    main = next(name for name in ("success", "accuracy", "reward") if name in first)
    label = f"{main} (mean@{first['samples']})" if first["samples"] > 1 else main
    lines = [[f"{first['rows']:,} rows", *(results if len(results) > 1 else [""])]]
    lines.append([label, *(with_interval(own, main) for own in results.values())])
    for name in (name for name in first if name not in ("rows", "samples", "interval", "by", main)):
        lines.append([name, *(shown(own.get(name), name) for own in results.values())])
    for column, parts in first["by"].items():
        lines += [[], [column]]
        for value, part in parts.items():
            cells = (with_interval(own["by"][column][value], main) for own in results.values())
            lines.append([f"  {value} ({part['rows']:,})", *cells])
    show_table(lines)
