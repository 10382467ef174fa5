"""whisper-tiny on accented English in noise, with transcripts and without, at equal time. See docs/results.md.

A run that has finished is not repeated. The frozen encoder and the CTC recogniser hear each clip once for all runs,
before any clock starts.
"""

import argparse
import csv
import json
import os
import shutil
import time
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch
from safetensors.torch import load_file, save_file

import lightrft
from lightrft.config.rewards import CTCConfig
from lightrft.data.sources.corpora import open_kaldi
from lightrft.data.sources.files import read_rows, write_rows
from lightrft.evaluation.hallucinations import looping
from lightrft.models.encoding import EncoderCache
from lightrft.models.listeners import Recognizer
from lightrft.rewards.builtin.transcript import transcript_errors
from lightrft.types import Media
from lightrft.utils.cache import cache_folder
from lightrft.utils.console import reported

CONFIGS = Path(__file__).parents[1] / "configs"
RATE = 16_000
TRAINING_NOISES = ("Dog bark", "Rain", "Baby cry", "Clock tick", "Helicopter")  # the other five are for the test
TRAINING_CLIPS, TRAINING_SOUNDS, SPEAKERS_SET_ASIDE = 288, 32, 12
SFT = ["rewards={}", "reward_settings={}", "algorithm={}", "rollout={prompts: 8}", "train.lr=1e-5"]
# Each method's name, config, training rows and overrides.
METHODS = {
    "sft": ("`sft`", "whisper", "labelled", [*SFT, "data.capitals=sentence"]),
    "grpo": ("GRPO", "whisper", "labelled", []),
    "pseudo": ("`sft` on pseudo-labels", "whisper", "unlabelled", SFT),
    "unlabelled": ("GRPO with no transcripts", "whisper_unlabelled", "unlabelled", []),
}
OWN_GET, OWN_PUT = EncoderCache.get, EncoderCache.put
Row = dict[str, Any]


def write_sets(corpus: Path, esc10: Path, out: Path) -> None:
    """Mix the clips once. Validation has training speakers, set aside, and other takes of the training noises."""
    random = np.random.RandomState(0)
    with (esc10 / "labels.csv").open() as file:
        labels = list(csv.DictReader(file))

    def sounds(is_heard: bool, folds: str) -> list[str]:
        chosen = (row for row in labels if (row["label"] in TRAINING_NOISES) == is_heard and row["fold"] in folds)
        return list(random.permutation([str(esc10 / row["file"]) for row in chosen]))

    def speech(split: str) -> list[Row]:
        table = open_kaldi(corpus / split, is_legacy=False)
        return [row | {"audio": table.base / row["audio"]} for row in random.permutation(list(table.rows))]

    def mixed(name: str, rows: list[Row], noises: list[str] | None = None, snr: tuple[int, int] = (5, 5)) -> list[Row]:
        (out / name).mkdir(parents=True, exist_ok=True)
        written = []
        for number, row in enumerate(rows):
            clip = lightrft.load_audio(row["audio"])[: 5 * RATE]
            if noises:
                noise = lightrft.load_audio(random.choice(noises))
                noise = np.resize(noise[noise != 0], len(clip))  # short takes are padded with zeros
                clip = clip + noise * np.sqrt(np.mean(clip**2) / np.mean(noise**2) / 10 ** (random.uniform(*snr) / 10))
            soundfile.write(out / name / f"{number}.flac", clip / max(1, np.abs(clip).max()), RATE)
            written.append({"audio": f"{name}/{number}.flac", "answer": row["answer"], "kind": name.split("-")[1]})
        return written

    def silent(name: str, files: list[str]) -> list[Row]:
        return mixed(name, [{"audio": file, "answer": ""} for file in files])

    rows = speech("train")
    set_aside = sorted({row["speaker"] for row in rows})[::4][:SPEAKERS_SET_ASIDE]
    training = [row for row in rows if row["speaker"] not in set_aside][:TRAINING_CLIPS]
    clean, noises = TRAINING_CLIPS // 4, sounds(True, "123")
    labelled = mixed("train-clean", training[:clean]) + mixed("train-noisy", training[clean:], noises, (0, 10))
    labelled += silent("train-sounds", noises[:TRAINING_SOUNDS])
    write_rows(out / "labelled.jsonl", labelled)
    write_rows(out / "unlabelled.jsonl", [{"audio": row["audio"]} for row in labelled])

    validation, noises = [row for row in rows if row["speaker"] in set_aside], sounds(True, "4")
    validation = mixed("validation-noisy", validation, noises) + silent("validation-sounds", noises[:20])
    write_rows(out / "validation.jsonl", validation)

    rows, noises = speech("test"), sounds(False, "1234")
    test = mixed("test-clean", rows[::2]) + mixed("test-noisy", rows, noises) + silent("test-sounds", noises[:60])
    write_rows(out / "test.jsonl", test)


def share_frozen_outputs(folder: Path, adds: bool) -> None:
    """Read every `EncoderCache` from one folder. A timed run `adds` nothing, so that it does not help the next."""
    folder.mkdir(parents=True, exist_ok=True)

    def get(cache: EncoderCache, key: bytes) -> list[torch.Tensor] | None:
        return [load_file(file)["output"]] if (file := folder / key.hex()).is_file() else OWN_GET(cache, key)

    def put(_: EncoderCache, key: bytes, features: list[torch.Tensor]) -> None:
        [output] = features
        save_file({"output": output}, folder / "unfinished")
        (folder / "unfinished").replace(folder / key.hex())

    EncoderCache.get, EncoderCache.put = get, put if adds else OWN_PUT  # type: ignore[method-assign, assignment]


def transcribe(model: str | Path, rows: Path) -> list[str]:
    """Decode each row's clip greedily."""
    settings = ["model.processor.language=en", "eval.max_new_tokens=32"]  # more would let a few loops decide the WER
    return [line["completion"] for line in lightrft.predict(model, rows, overrides=settings)]


def train(method: str, seed: int, data: Path, run: Path, seconds: float, overrides: list[str]) -> int:
    """Run a method for so many CPU seconds, which include loading, pseudo-labels and votes. Return its steps."""
    _, name, rows_name, settings = METHODS[method]
    settings = [*settings, "data.eval=null", "eval={}", "train.steps=10000", "train.save_every=null"]
    config = lightrft.Config.load(CONFIGS / f"{name}.yaml", [*settings, f"train.seed={seed}", *overrides])
    for folder in (run, *cache_folder().glob("completions-*")):  # a resume or cached votes would save it time
        shutil.rmtree(folder, ignore_errors=True)
    deadline, rows = time.process_time() + seconds, data / f"{rows_name}.jsonl"
    if method == "pseudo":
        labels = zip(read_rows(rows), transcribe(config.model.path, rows), strict=True)
        write_rows(rows := data / "pseudo.jsonl", [row | {"answer": label} for row, label in labels])
    config.data.train, config.output = str(rows), str(run)
    seconds_left: list[float] = []  # as each step begins

    def linear_by_the_clock(*_: object) -> dict[str, float]:
        seconds_left.append(max(deadline - time.process_time(), 1e-6))
        return {"lr": config.train.lr * seconds_left[-1] / seconds_left[0]}

    def stop_in_time(event: Any) -> None:
        if time.process_time() >= deadline:
            event.stop("The time is up.")

    with mock.patch("lightrft.training.loop.learning_rates", linear_by_the_clock):
        (lightrft.train if config.rewards else lightrft.sft)(config, callbacks=[stop_in_time])
    return len(seconds_left)


def score(model: str | Path, rows: Path) -> dict[str, Any]:
    """Return each set's substitutions, deletions, insertions, reference words, loops and seconds, and the texts."""
    texts, counts = transcribe(model, rows), dict[str, np.ndarray]()
    for text, row in zip(texts, read_rows(rows), strict=True):
        errors, loops = transcript_errors(text, row, "word", "english")[:4], looping([([text], row)])[0]
        seconds = soundfile.info(rows.parent / row["audio"]).duration
        counts[row["kind"]] = counts.get(row["kind"], 0) + np.array([*errors, loops, seconds])
    return {kind: values.tolist() for kind, values in counts.items()} | {"texts": texts}


def describe(name: str, results: list[dict[str, Any]]) -> str:
    """One row of the table: the mean of the seeds, and their range."""

    def cell(values: list[float], form: str) -> str:
        return f"{fmean(values):{form}}" + (f" ({min(values):{form}} to {max(values):{form}})" if values[1:] else "")

    def wer(kind: str) -> str:
        return cell([100 * sum(r[kind][:3]) / r[kind][3] for r in results], ".1f") if kind in results[0] else ""

    edits = " / ".join(f"{count:.0f}" for count in np.mean([r["noisy"][:3] for r in results], 0))
    invented = cell([60 * r["sounds"][2] / r["sounds"][5] for r in results], ".1f")
    loops, steps = fmean(r["noisy"][4] for r in results), fmean(r["steps"] for r in results)
    return f"| {name} | {steps:.0f} | {wer('clean')} | {wer('noisy')} | {edits} | {loops:.0f} | {invented} |"


def main() -> None:
    """Train and score each method with each seed, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="speechocean762, with the Kaldi folders train and test")
    parser.add_argument("esc10", type=Path, help="a folder with labels.csv, whose columns are file, fold and label")
    parser.add_argument("overrides", nargs="*", help="key=value, for every run")
    parser.add_argument("--out", type=Path, default=Path("runs/speech"))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=180, help="of one thread's CPU time, for each run")
    parser.add_argument("--validate", action="store_true", help="for tuning: score training speakers, set aside")
    args = parser.parse_args()

    torch.set_num_threads(1)
    data, split = args.out / "data", "validation" if args.validate else "test"
    if not (data / "test.jsonl").is_file():
        write_sets(args.corpus, args.esc10, data)
    os.environ["LIGHTRFT_CACHE"] = str(args.out / "cache")
    share_frozen_outputs(args.out / "frozen", adds=True)
    start = lightrft.Config.load(CONFIGS / "whisper.yaml").model

    def result(method: str, seed: int = 0) -> dict[str, Any]:
        name = "-".join([method, *([str(seed), f"{args.seconds:g}s", *args.overrides] if method in METHODS else ())])
        if not (file := args.out / f"{split}-{name}.json").is_file():
            run = args.out / "run"
            share_frozen_outputs(args.out / "frozen", adds=False)
            steps = train(method, seed, data, run, args.seconds, args.overrides) if method in METHODS else 0
            share_frozen_outputs(args.out / "frozen", adds=True)
            scores = score(run / "model" if method in METHODS else start.path, data / f"{split}.jsonl")
            file.write_text(json.dumps(scores | {"steps": steps}))
        return dict(json.loads(file.read_text()))

    if args.methods and not (heard := args.out / "frozen" / "training clips").exists():
        transcribe(start.path, data / "unlabelled.jsonl")
        recognizer = Recognizer(CTCConfig().path, start)
        for row in read_rows(data / "unlabelled.jsonl"):
            recognizer.logprobs(Media("audio", "", lightrft.load_audio(data / row["audio"]), RATE))
        heard.touch()
    lines = [describe("whisper-tiny", [result("start")])]
    by_seed = [{method: result(method, seed) for method in args.methods} for seed in args.seeds]
    lines += [describe(METHODS[method][0], [results[method] for results in by_seed]) for method in args.methods]
    print("| | steps | WER, clean | WER, in noise | S / D / I in noise | loops | invented words a minute |")
    print("\n".join(["|---" * 7 + "|", *lines]))


if __name__ == "__main__":
    with reported():
        main()
