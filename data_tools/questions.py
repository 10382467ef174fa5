"""What the converters of multiple-choice questions about clips share: R1-AQA's prompt, and finding the clips."""

import argparse
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from common import log, require_new_file, warn

from lightrft import UserError, read_rows, write_rows

# From R1-AQA (Li et al., 2025). Without the space inside the tags, Qwen2-Audio starts to converge much more slowly.
ASK = "{question} Please choose the answer from the following options: {choices}. "
ANSWER = "Output the final answer in <answer> </answer>."
THINK = "Output the thinking process in <think> </think> and final answer in <answer> </answer>."
MAX_LISTED = 20

Row = Mapping[str, Any]


def build_prompt(question: str, choices: list[Any], think: bool) -> str:
    """R1-AQA's prompt for a question and its options."""
    return ASK.format(question=question, choices=choices) + (THINK if think else ANSWER)


def with_prompt(row: Row, think: bool) -> dict[str, Any]:
    """Add the prompt to a benchmark's row. Its columns stay, because breakdowns and the official scripts read them."""
    question, choices = row.get("question"), row.get("choices")
    if not isinstance(question, str) or not isinstance(choices, list) or row.get("answer") is None:
        raise UserError(f"it needs a 'question', a list of 'choices' and an 'answer'. It has: {', '.join(row)}")
    return {**row, "prompt": build_prompt(question, choices, think)}


def paths_in_column(column: str, row: Row, folder: Path) -> list[Path]:
    """Where a row's clip may be: at the column's path under `folder`, or directly in `folder`."""
    path = row.get(column)
    if not isinstance(path, str):
        raise UserError(f"it has no path in '{column}'")
    return [folder / path, folder / Path(path).name]


def convert_file(
    description: str | None,
    convert: Callable[[Row, bool], dict[str, Any]],
    clip_paths: Callable[[Row, Path], list[Path]],
) -> None:
    """Run a converter's command. `convert` makes each row, and `clip_paths` lists where its clip may be."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("annotations", type=Path, help="the data set's .json or .jsonl file")
    parser.add_argument("out", type=Path, help="a new .jsonl file")
    parser.add_argument("--audio", type=Path, help="the clips' folder (default: that of the annotations)")
    parser.add_argument("--think", action="store_true", help="ask for a think block before the answer")
    parser.add_argument("--skip-missing", action="store_true", help="leave out the rows whose clip is missing")
    args = parser.parse_args()
    require_new_file(args.out)

    rows, missing = [], []
    for number, source in enumerate(read_rows(args.annotations), 1):
        try:
            if not isinstance(source, Mapping):
                raise UserError("it is not a JSON object")
            row = convert(source, args.think)
            paths = clip_paths(source, args.audio or args.annotations.parent)
        except UserError as error:
            raise UserError(f"{args.annotations}, row {number}: {error}.") from None
        if clip := next((path for path in paths if path.is_file()), None):
            rows.append(row | {"audio": os.path.relpath(clip.resolve(), args.out.resolve().parent)})
        else:
            missing.append(f"row {number}: {paths[0]}")

    count = f"{len(missing):,} of {len(rows) + len(missing):,} rows have no audio"
    if missing and not (rows and args.skip_missing):
        remedy = "Name the clips' folder with --audio, or leave these rows out with --skip-missing."
        raise UserError("\n".join([f"{count}, such as:", *missing[:MAX_LISTED], remedy]))
    if not rows:
        raise UserError(f"{args.annotations} has no rows.")
    write_rows(args.out, rows)
    if missing:
        warn("\n".join([f"{count}, and are left out:", *missing]))
    log(f"Wrote {len(rows):,} rows to {args.out}")
