"""Turn ESC-10's sounds into short four-option questions. The last fold is held out."""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from lightrft.data.media.audio import load_audio
from lightrft.data.sources.files import write_rows
from lightrft.utils.console import reported
from lightrft.utils.files import make_folder

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "data_tools"))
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
    wave, name = load_audio(clip["audio"], out.resolve(), RATE).data, f"clips/{clip['id']}.wav"
    energy = np.cumsum(np.square(wave, dtype=np.float64))
    start = int((energy[SAMPLES:] - energy[:-SAMPLES]).argmax()) if len(wave) > SAMPLES else 0
    soundfile.write(out / name, wave[start : start + SAMPLES], RATE, "FLOAT")
    return name


def question(clip: dict[str, Any], place: int, draw: random.Random) -> dict[str, Any]:
    choices = draw.sample([name for name in CLASSES if name != clip["answer"]], OPTIONS - 1)
    choices.insert(place % OPTIONS, clip["answer"])
    return clip | {"prompt": f"Is it {', '.join(choices[:-1])} or {choices[-1]}?", "choices": choices}


def form_of(row: dict[str, Any], draw: random.Random) -> dict[str, Any]:
    """A row with a random label, which teaches nothing about any sound.

    Most have words in the clip's place, about half of them the label, so that the model learns to look there.
    """
    label = draw.choice(row["choices"])
    reply = {"completion": f" {label}"}  # with the space, it is the very token of the option
    if draw.random() < WITH_SOUND:
        return {"prompt": row["prompt"], "audio": row["audio"]} | reply
    words = (draw.choice([label, draw.choice(list(CLASSES))]) for _ in range(SAMPLES * 25 // RATE))
    return {"prompt": f" {' '.join(words)}\n{row['prompt']}"} | reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="ESC-50's folder, or one with a labels.csv of file, fold and label")
    parser.add_argument("out", type=Path, help="a folder for train.jsonl, test.jsonl and format.jsonl")
    args = parser.parse_args()

    names = {label: name for name, labels in CLASSES.items() for label in labels}
    clips = [
        own | {"answer": names[own["answer"]]} for own in read_clips(args.source, args.out) if own["answer"] in names
    ]
    if len(folds := {clip["fold"] for clip in clips}) < 2:
        parser.error(f"{args.source} needs ESC-10's sounds in two folds or more")
    make_folder(args.out / "clips")
    clips = [
        own | {"audio": write_loudest(own, args.out)}
        for own in sorted(clips, key=lambda own: (own["answer"], own["id"]))
    ]

    # The right option takes each place in turn, so that its place tells nothing.
    draw = random.Random(0)
    test = [question(own, at, draw) for at, own in enumerate(own for own in clips if own["fold"] == max(folds))]
    training = [own for own in clips if own["fold"] != max(folds)]
    train = [
        question(own, at, draw) | {"id": f"{own['id']}-{at}"} for own in training for at in range(TRAINING_QUESTIONS)
    ]
    form = [form_of(row, draw) for row in train]
    for split, rows in (("train", train), ("test", test), ("format", form)):
        write_rows(args.out / f"{split}.jsonl", rows)
    print(f"{len(training)} training and {len(test)} held-out clips in {args.out}")


if __name__ == "__main__":
    with reported():
        main()
