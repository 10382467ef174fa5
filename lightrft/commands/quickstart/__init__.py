"""`lightrft quickstart`: a small real model learns a task by GRPO, from data that is made on the spot."""

import json
from pathlib import Path
from typing import Any

from lightrft.commands.quickstart.audio import prepare_audio
from lightrft.commands.quickstart.vision import prepare_vision
from lightrft.commands.train import run_rl
from lightrft.data.sources.files import read_rows
from lightrft.errors import UserError, suggestion
from lightrft.utils.console import log
from lightrft.utils.files import make_folder

_TASKS = {"audio": prepare_audio, "vision": prepare_vision}
_MARK = ".quickstart"
_ANSWERS_SHOWN = 6


def run_quickstart(task: str, out: Path) -> None:
    """Prepare the task in `out`, train by GRPO, and print held-out answers from before and after."""
    if task not in _TASKS:
        raise UserError(f"Unknown quickstart '{task}'. {suggestion(task, _TASKS)}")
    _claim(out, task)
    config = _TASKS[task](out)
    log("Training by GRPO.")
    run = run_rl(config)
    _show_result(run, read_rows(Path(str(config.data.eval))))
    log(f"Open {run / 'report.html'} for its curves and samples.")
    log(f"To train on your own data, start from {run / 'config.yaml'} and {config.data.train}.")


def _claim(out: Path, task: str) -> None:
    """Mark `out` as this quickstart's, so that a rerun resumes there and no other files are overwritten."""
    make_folder(out)
    mark = out / _MARK
    if any(out.iterdir()) and not (mark.is_file() and mark.read_text() == task):
        raise UserError(f"{out} holds other files. Name a new folder with --out.")
    mark.write_text(task)


def _show_result(run: Path, held_out: list[dict[str, Any]]) -> None:
    scored = [line for line in read_rows(run / "metrics.jsonl") if "eval/accuracy" in line]
    before, after = scored[0], scored[-1]
    answers = {(line["step"], line["id"]): line["completions"][0]["text"] for line in read_rows(run / "eval.jsonl")}
    log(f"\n{'held-out row':<16}{'right answer':<16}{'before':<16}after")
    for row in held_out[:_ANSWERS_SHOWN]:
        first, last = (json.dumps(answers[line["step"], row["id"]]) for line in (before, after))
        log(f"{row['id']:<16}{row['answer']:<16}{first:<16}{last}")
    accuracy = f"{before['eval/accuracy']:.1%} before, {after['eval/accuracy']:.1%} after"
    log(f"\nHeld-out accuracy on {len(held_out)} rows: {accuracy} {after['step']} steps of GRPO.")
