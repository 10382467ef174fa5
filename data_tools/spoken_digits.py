"""Turn the Free Spoken Digit Dataset into rows. Takes 0 and 1 of every speaker and digit are held out."""

import argparse
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from common import exit_on_user_error, log, make_folder, warn

from lightrft import UserError, load_audio, read_rows, write_rows

PROMPT = "Which digit?"
HELD_OUT_TAKES = 2
RATE = 16_000
FILES = ("train", "test", "format", "train-pairs", "test-pairs")
MIN_SAMPLES = 9600  # 0.6 s


def write_padded(recording: Path, out: Path) -> str:
    """Write a recording padded with silence. They are trimmed to the word, and Whisper does better with a pause."""
    clip, name = load_audio(recording, RATE), f"clips/{recording.name}"
    make_folder(out / "clips")
    clip = np.pad(clip, (0, max(0, MIN_SAMPLES - len(clip))))
    if not (out / name).exists():
        soundfile.write(out / name, clip, RATE, "FLOAT")
        return name
    existing = load_audio(out.absolute() / name, RATE)
    if len(existing) != len(clip) or not np.allclose(existing, clip, atol=1e-4):
        raise UserError(f"{out / name} exists, and was not made from {recording}. Name another output folder.")
    return name


def write_digits(recordings: Path, out: Path, digits: int = 10, validate: bool = False) -> None:
    """Write the clips and the files of rows. An earlier output is written again, and nothing else is replaced."""
    source, target = recordings.resolve(), out.resolve()
    if target.is_relative_to(source) or source.is_relative_to(target / "clips"):
        raise UserError(f"{out} and its clips would lie among the recordings. Name another output folder.")
    for file in (out / f"{name}.jsonl" for name in FILES):
        if file.exists() and not all(isinstance(row, dict) and row.get("prompt") == PROMPT for row in read_rows(file)):
            raise UserError(f"{file} holds other rows than this script writes. Name another output folder.")
    others = []
    train: list[dict[str, Any]] = []
    test: list[dict[str, Any]] = []
    for path in sorted(source.rglob("*.[wW][aA][vV]")):
        name = re.fullmatch(r"(\d)_[^_]+_(\d+)", path.stem)
        if not name:
            others.append(path)
        elif int(name[1]) < digits:
            take = int(name[2]) - HELD_OUT_TAKES * validate
            if take >= 0:
                row = {"id": path.stem, "prompt": PROMPT, "audio": write_padded(path, out), "answer": name[1]}
                (test if take < HELD_OUT_TAKES else train).append(row)
    if others:
        warn(f"{len(others):,} files are not named <digit>_<speaker>_<take>.wav and are left out, such as {others[0]}")
    if not train or not test:
        raise UserError(f"{recordings} needs recordings such as 7_theo_0.wav and 7_theo_2.wav.")

    # These teach the form of an answer and nothing of the task: their labels are random.
    rng = random.Random(0)
    random_labels = [row | {"answer": str(rng.randrange(digits))} for row in train]
    for split, rows in (("train", train), ("test", test), ("format", random_labels)):
        write_rows(out / f"{split}.jsonl", rows)
    for split, rows in (("train", train), ("test", test)):
        write_rows(out / f"{split}-pairs.jsonl", [as_preference(row, digits) for row in rows])
    log(f"{len(train)} training and {len(test)} held-out recordings in {out}")


def as_preference(row: dict[str, Any], digits: int) -> dict[str, Any]:
    """Add `chosen` and `rejected`: the right digit is preferred to each wrong one, and to an empty reply."""
    wrong = [str(digit) for digit in range(digits) if str(digit) != row["answer"]]
    return row | {"chosen": row["answer"], "rejected": [*wrong, ""]}


def main() -> None:
    """Convert the data that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="a folder that holds <digit>_<speaker>_<take>.wav, at any depth")
    parser.add_argument("out", type=Path, help="a folder for train.jsonl, test.jsonl, format.jsonl and *-pairs.jsonl")
    parser.add_argument("--digits", type=int, choices=range(2, 11), default=10, help="how many, from 0 up")
    parser.add_argument("--validate", action="store_true", help="for tuning: drop takes 0 and 1, and test on 2 and 3")
    args = parser.parse_args()
    write_digits(args.recordings, args.out, args.digits, args.validate)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
