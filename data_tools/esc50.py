"""Convert ESC-50, or ESC-10, into multiple-choice questions with R1-AQA's prompt. Whole folds are held out."""

import argparse
import os
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from common import exit_on_user_error, log, new_folder
from questions import build_prompt

from lightrft import UserError, read_rows, write_rows

QUESTION = "What is this sound?"


def read_clips(source: Path, out: Path) -> list[dict[str, Any]]:
    """List the clips in ESC-50's meta/esc50.csv, or in a labels.csv. Their paths are relative to `out`."""
    table = next((path for path in (source / "meta/esc50.csv", source / "labels.csv") if path.is_file()), None)
    if table is None:
        raise UserError(f"{source} holds neither meta/esc50.csv nor labels.csv.")
    clips = []
    for number, row in enumerate(read_rows(table), 1):
        match row:
            case {"filename": str(name), "fold": str(fold), "category": str(label)}:
                path = source / "audio" / name
            case {"file": str(name), "fold": str(fold), "label": str(label)}:
                path = source / name
            case _:
                raise UserError(f"{table}, row {number} needs filename, fold and category, or file, fold and label.")
        if not path.is_file():
            raise UserError(f"{table}, row {number}: {path} does not exist.")
        audio = os.path.relpath(path.resolve(), out.resolve())
        clips.append({"id": path.stem, "audio": audio, "fold": fold, "answer": label.replace("_", " ").lower()})
    return clips


def make_questions(clips: list[dict[str, Any]], labels: list[str], args: argparse.Namespace) -> list[dict[str, Any]]:
    """One question for each clip. Within a class the right option takes each position in turn, which hides it."""
    rng, by_label = random.Random(f"{args.seed} {clips[0]['id']}"), defaultdict(list)
    for clip in rng.sample(clips, len(clips)):
        by_label[clip["answer"]].append(clip)
    rows = []
    for turn, clip in enumerate(clip for same_label in by_label.values() for clip in same_label):
        choices = rng.sample([label for label in labels if label != clip["answer"]], args.options - 1)
        choices.insert(turn % args.options, clip["answer"])
        rows.append(clip | {"prompt": build_prompt(QUESTION, choices, args.think), "choices": choices})
    return sorted(rows, key=lambda row: row["id"])


def main() -> None:
    """Convert the data that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the data set's folder")
    parser.add_argument("out", type=Path, help="a new folder, for train.jsonl and test.jsonl")
    parser.add_argument("--test-folds", nargs="+", metavar="FOLD", help="the folds to hold out (default: the last)")
    parser.add_argument("--options", type=int, default=4, help="of each question (default: 4)")
    parser.add_argument("--seed", type=int, default=0, help="of the wrong options")
    parser.add_argument("--think", action="store_true", help="ask for a think block before the answer")
    args = parser.parse_args()

    clips = read_clips(args.source, args.out)
    labels, folds = (sorted({clip[column] for clip in clips}) for column in ("answer", "fold"))
    held_out = set(args.test_folds or folds[-1:])
    if not held_out < set(folds):
        raise UserError(f"--test-folds should name some of the folds, but not all: {', '.join(folds)}.")
    if not 2 <= args.options <= len(labels):
        raise UserError(f"--options should be between 2 and the {len(labels)} classes.")
    with new_folder(args.out) as folder:
        for split in ("train", "test"):
            split_clips = [clip for clip in clips if (clip["fold"] in held_out) == (split == "test")]
            rows = make_questions(split_clips, labels, args)
            write_rows(folder / f"{split}.jsonl", rows)
            log(f"Wrote {len(rows):,} rows to {args.out / split}.jsonl")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
