"""The audio quickstart: Whisper's encoder joined to SmolLM2 learns to name five kinds of synthetic sound."""

from pathlib import Path

import numpy as np
import soundfile

from lightrft import sft
from lightrft.commands.compose import compose_model
from lightrft.commands.quickstart.splits import write_split
from lightrft.config import Config
from lightrft.data.sources.files import write_rows
from lightrft.utils.console import log

SOUNDS = ("tone", "noise", "click", "rise", "bell")
_RATE = 16_000
_ROWS = {"train": 200, "test": 100}


def synthesize(name: str, random: np.random.Generator) -> np.ndarray:
    """Synthesize one sound, at a random length, pitch and loudness, over faint noise."""
    time = np.arange(int(random.uniform(0.3, 0.5) * _RATE)) / _RATE
    phase = 2 * np.pi * random.uniform(300, 900) * time
    noise = random.standard_normal(len(time))
    waveform = {
        "tone": np.sin(phase),
        "noise": noise / 3,
        "click": noise / 3 * np.exp(-400 * (time % random.uniform(0.06, 0.12))),
        "rise": np.sin(phase * (1 + random.uniform(3, 6) * time)),
        "bell": (np.sin(phase) + np.sin(2.76 * phase) + np.sin(5.4 * phase)) / 3 * np.exp(-9 * time),
    }[name]
    sound: np.ndarray = random.uniform(0.2, 0.6) * waveform + 0.002 * random.standard_normal(len(time))
    return sound


def write_sounds(folder: Path, random: np.random.Generator) -> None:
    """Write the training and held-out clips, and format.jsonl, whose labels are random."""

    def save(name: str, file: Path) -> None:
        soundfile.write(file, synthesize(name, random), _RATE)

    for split, count in _ROWS.items():
        rows = write_split(folder, split, count, "Which sound?", SOUNDS, "audio", save)
        if split == "train":
            write_rows(folder / "format.jsonl", [row | {"answer": str(random.choice(SOUNDS))} for row in rows])


def prepare_audio(out: Path) -> Config:
    """Make the model and the data, teach the form of an answer, and return the config that teaches the task."""
    if not (out / "base").exists():
        compose_model("openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", out / "base")
    write_sounds(out / "data", np.random.default_rng(0))
    if not (out / "format" / "model").exists():
        log("Teaching the form of an answer. The labels are random, so this teaches nothing about the sounds.")
        form = {
            "model": {"path": out / "base", "lora": {"rank": 8}},
            "data": {"train": out / "data" / "format.jsonl", "system": ""},
            "rollout": {"prompts": 10},
            "train": {"steps": 14, "lr": 2e-3, "schedule": "linear", "save_every": None},
            "output": out / "format",
        }
        sft(Config.load(form))
    return Config.load(
        {
            "model": {"path": out / "format" / "model", "train": ["projector"]},
            "data": {"train": out / "data" / "train.jsonl", "eval": out / "data" / "test.jsonl", "system": ""},
            "rewards": {"exact": 1.0},
            "algorithm": {"kl": {"coef": 0.2}},
            "rollout": {"prompts": 8, "samples": 16, "max_new_tokens": 2},
            "train": {"steps": 36, "lr": 7e-4},
            "eval": {"max_new_tokens": 2},
            "output": out / "grpo",
        }
    )
