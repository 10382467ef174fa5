"""What the converters of multiple-choice questions about clips share: R1-AQA's prompt, and finding the clips."""

import argparse
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightrft.data.sources.files import read_rows, write_rows
from lightrft.errors import UserError
from lightrft.utils.console import log, warn

# From R1-AQA (Li et al., 2025). Without the space inside the tags, Qwen2-Audio starts to converge much more slowly.
ASK = "{question} Please choose the answer from the following options: {choices}. "
ANSWER = "Output the final answer in <answer> </answer>."
THINK = "Output the thinking process in <think> </think> and final answer in <answer> </answer>."
MOST_LISTED = 20

Row = Mapping[str, Any]


def ask(question: str, choices: list[Any], think: bool) -> str:
    return ASK.format(question=question, choices=choices) + (THINK if think else ANSWER)


def with_prompt(row: Row, think: bool) -> dict[str, Any]:
    """A benchmark's row keeps all its columns as they are: breakdowns and the official scripts read them."""
    question, choices = row.get("question"), row.get("choices")
    if not isinstance(question, str) or not isinstance(choices, list) or row.get("answer") is None:
        raise UserError(f"it needs a 'question', a list of 'choices' and an 'answer'. It has: {', '.join(row)}")
    return {**row, "prompt": ask(question, choices, think)}


def places_in(column: str, row: Row, folder: Path) -> list[Path]:
    if not isinstance(path := row.get(column), str):
        raise UserError(f"it has no path in '{column}'")
    return [folder / path, folder / Path(path).name]


def convert_file(
    about: str | None, convert: Callable[[Row, bool], dict[str, Any]], places_of_clip: Callable[[Row, Path], list[Path]]
) -> None:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("annotations", type=Path, help="the data set's .json or .jsonl file")
    parser.add_argument("out", type=Path, help="a new .jsonl file")
    parser.add_argument("--audio", type=Path, help="the clips' folder (default: that of the annotations)")
    parser.add_argument("--think", action="store_true", help="ask for a think block before the answer")
    parser.add_argument("--skip-missing", action="store_true", help="leave out the rows whose clip is missing")
    args = parser.parse_args()
    if args.out.exists():
        raise UserError(f"{args.out} already exists. Name a new file, or remove this one.")

    rows, missing = [], []
    for number, source in enumerate(read_rows(args.annotations), 1):
        try:
            if not isinstance(source, Mapping):
                raise UserError("it is not a JSON object")
            row, places = convert(source, args.think), places_of_clip(source, args.audio or args.annotations.parent)
        except UserError as error:
            raise UserError(f"{args.annotations}, row {number}: {error}.") from None
        if clip := next((place for place in places if place.is_file()), None):
            rows.append(row | {"audio": os.path.relpath(clip.resolve(), args.out.resolve().parent)})
        else:
            missing.append(f"row {number}: {places[0]}")

    count = f"{len(missing):,} of {len(rows) + len(missing):,} rows have no audio"
    if missing and not (rows and args.skip_missing):
        remedy = "Name the clips' folder with --audio, or leave these rows out with --skip-missing."
        raise UserError("\n".join([f"{count}, such as:", *missing[:MOST_LISTED], remedy]))
    if not rows:
        raise UserError(f"{args.annotations} has no rows.")
    write_rows(args.out, rows)
    if missing:
        warn("\n".join([f"{count}, and are left out:", *missing]))
    log(f"Wrote {len(rows):,} rows to {args.out}")
