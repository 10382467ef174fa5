"""Turn ESC-10's sounds into short four-option questions. The last fold is held out."""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from lightrft import load_audio, write_rows

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "data_tools"))
from common import exit_on_user_error, log, make_folder
from esc50 import read_clips

# A name of one token for each class, and what ESC-50 and ESC-10 call it.
CLASSES = {
    "dog": ("dog", "dog bark"),
    "rain": ("rain",),
    "waves": ("sea waves",),
    "baby": ("crying baby", "baby cry"),
    "clock": ("clock tick",),
    "sneeze": ("sneezing", "person sneeze"),
    "helicopter": ("helicopter",),
    "saw": ("chainsaw",),
    "chicken": ("rooster",),
    "fire": ("crackling fire", "fire crackling"),
}
RATE = 16_000
SAMPLES = 9600  # 0.6 s. A step's cost follows the prompt's length
OPTIONS = 4
TRAINING_QUESTIONS = 4  # of each clip
WITH_SOUND = 0.25  # of the rows that teach the form


def write_loudest(clip: dict[str, Any], out: Path) -> str:
    """Write the loudest 0.6 s of a clip, and return its path relative to `out`."""
    waveform, name = load_audio(out.resolve() / clip["audio"], RATE), f"clips/{clip['id']}.wav"
    energy = np.cumsum(np.square(waveform, dtype=np.float64))
    start = int((energy[SAMPLES:] - energy[:-SAMPLES]).argmax()) if len(waveform) > SAMPLES else 0
    soundfile.write(out / name, waveform[start : start + SAMPLES], RATE, "FLOAT")
    return name


def question(clip: dict[str, Any], position: int, rng: random.Random) -> dict[str, Any]:
    """A question about a clip, with the right option at `position`."""
    choices = rng.sample([name for name in CLASSES if name != clip["answer"]], OPTIONS - 1)
    choices.insert(position % OPTIONS, clip["answer"])
    return clip | {"prompt": f"Is it {', '.join(choices[:-1])} or {choices[-1]}?", "choices": choices}


def format_row(row: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """An sft row that teaches the form of an answer. Its label is random, so it teaches nothing about any sound.

    Most have words in the clip's place, about half of them the label, so that the model learns to look there.
    """
    label = rng.choice(row["choices"])
    reply = {"completion": f" {label}"}  # with the space, it is the very token of the option
    if rng.random() < WITH_SOUND:
        return {"prompt": row["prompt"], "audio": row["audio"]} | reply
    words = (rng.choice([label, rng.choice(list(CLASSES))]) for _ in range(SAMPLES * 25 // RATE))
    return {"prompt": f" {' '.join(words)}\n{row['prompt']}"} | reply


def main() -> None:
    """Convert the data that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="ESC-50's folder, or one with a labels.csv of file, fold and label")
    parser.add_argument("out", type=Path, help="a folder for train.jsonl, test.jsonl and format.jsonl")
    args = parser.parse_args()

    names = {label: name for name, labels in CLASSES.items() for label in labels}
    clips = read_clips(args.source, args.out)
    clips = [clip | {"answer": names[clip["answer"]]} for clip in clips if clip["answer"] in names]
    folds = {clip["fold"] for clip in clips}
    if len(folds) < 2:
        parser.error(f"{args.source} needs ESC-10's sounds in two folds or more")
    make_folder(args.out / "clips")
    clips.sort(key=lambda clip: (clip["answer"], clip["id"]))
    clips = [clip | {"audio": write_loudest(clip, args.out)} for clip in clips]
    held_out = [clip for clip in clips if clip["fold"] == max(folds)]
    training = [clip for clip in clips if clip["fold"] != max(folds)]

    # The right option takes each position in turn, so that its position tells nothing.
    rng = random.Random(0)
    test = [question(clip, position, rng) for position, clip in enumerate(held_out)]
    train = [
        question(clip, position, rng) | {"id": f"{clip['id']}-{position}"}
        for clip in training
        for position in range(TRAINING_QUESTIONS)
    ]
    format_rows = [format_row(row, rng) for row in train]
    for split, rows in (("train", train), ("test", test), ("format", format_rows)):
        write_rows(args.out / f"{split}.jsonl", rows)
    log(f"{len(training)} training and {len(test)} held-out clips in {args.out}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
