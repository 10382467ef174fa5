"""Plain AdamW, offload and 8-bit moments teach all weights of a small model the same short GSM8K solutions."""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

import lightrft
from lightrft.training.optimizer import Optimizer

MODES = {
    "adamw": [],
    "offload": ["train.offload=true"],
    "adamw_8bit, offload": ["train.offload=true", "train.optimizer=adamw_8bit"],
}
STEPS, ROWS_PER_STEP, HELD_OUT = 20, 2, 16


def shortest_rows(file: Path) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """The rows to train on, and others to evaluate on."""
    rows = [{"prompt": row["question"], "completion": row["answer"]} for row in lightrft.read_rows(file)]
    rows.sort(key=lambda row: len(row["prompt"] + row["completion"]))
    return rows[HELD_OUT : HELD_OUT + STEPS * ROWS_PER_STEP], rows[:HELD_OUT]


def measure(model: str, file: Path, overrides: list[str]) -> tuple[list[dict[str, Any]], float]:
    """A run's metrics, and the median CPU seconds of its optimiser's step."""
    seconds: list[float] = []
    step = Optimizer.step

    def timed_step(optimizer: Optimizer) -> dict[str, float]:
        started = time.process_time()
        norms = step(optimizer)
        seconds.append(time.process_time() - started)
        return norms

    rows, held_out = shortest_rows(file)
    with tempfile.TemporaryDirectory() as output, mock.patch.object(Optimizer, "step", timed_step):
        train = {"steps": STEPS, "lr": 2e-5, "save_every": None, "micro_batch_tokens": 512}
        settings = {"model": {"path": model}, "rollout": {"prompts": ROWS_PER_STEP}, "train": train, "output": output}
        run = lightrft.sft(lightrft.Config.load(settings, overrides), rows, eval_dataset=held_out)
        return lightrft.read_rows(run / "metrics.jsonl"), median(seconds)


def main() -> None:
    """Train in each mode, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a file of GSM8K, with `question` and `answer`")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    table = ["| mode | loss, first 5 steps | last 5 | largest gap to adamw | held-out loss | CPU s an update |"]
    table.append("|---" * 6 + "|")
    baseline: list[float] = []
    for name, keys in MODES.items():
        metrics, seconds = measure(args.model, args.gsm8k, [*args.overrides, *keys])
        gc.collect()  # the run's model and optimiser
        losses = [line["loss"] for line in metrics if "loss" in line]
        baseline = baseline or losses
        gap = max(abs(loss - expected) for loss, expected in zip(losses, baseline, strict=True))
        before, *_, after = (line["eval/loss"] for line in metrics if "eval/loss" in line)
        figures = f"{fmean(losses[:5]):.4f} | {fmean(losses[-5:]):.4f} | {gap:.4f} | {before:.4f} to {after:.4f}"
        table.append(f"| {name} | {figures} | {seconds:.2f} |")
    print("\n".join(table))


if __name__ == "__main__":
    main()
