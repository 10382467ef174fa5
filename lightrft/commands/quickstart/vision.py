"""The vision quickstart: SmolVLM-256M learns which way an arrow points, which it begins by guessing."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from lightrft.commands.quickstart.splits import write_split
from lightrft.config import Config

DIRECTIONS = ("right", "down", "left", "up")  # a quarter turn apart, as a picture's y axis points down
_PROMPT = "Which way does the arrow point: up, down, left or right? One word."
_COLOURS = ("red", "blue", "green", "purple", "orange", "black")
_ARROW = np.array([-1 - 0.2j, 0.2 - 0.2j, 0.2 - 0.6j, 1, 0.2 + 0.6j, 0.2 + 0.2j, -1 + 0.2j])  # pointing right
_EDGE = 256
_ROWS = {"train": 160, "test": 100}


def draw_arrow(direction: str, random: np.random.Generator) -> Image.Image:
    """Draw an arrow at a random size, place and colour, and turned by up to 10 degrees."""
    turn = 1j ** (DIRECTIONS.index(direction) + random.uniform(-1, 1) / 9)
    corners = _ARROW * turn * random.uniform(50, 90) + complex(*random.uniform(100, _EDGE - 100, 2))
    picture = Image.new("RGB", (_EDGE, _EDGE), "white")
    ImageDraw.Draw(picture).polygon([(point.real, point.imag) for point in corners], fill=str(random.choice(_COLOURS)))
    return picture


def write_pictures(folder: Path, random: np.random.Generator) -> None:
    """Write the training and held-out pictures, and their rows."""

    def save(direction: str, file: Path) -> None:
        draw_arrow(direction, random).save(file)

    for split, count in _ROWS.items():
        write_split(folder, split, count, _PROMPT, DIRECTIONS, "image", save)


def prepare_vision(out: Path) -> Config:
    """Draw the pictures, and return the config that teaches the task. The model knows the form of an answer."""
    write_pictures(out / "data", np.random.default_rng(0))
    one_small_tile = {"do_image_splitting": False, "max_image_size": {"longest_edge": _EDGE}}
    return Config.load(
        {
            "model": {
                "path": "HuggingFaceTB/SmolVLM-256M-Instruct",
                "train": ["projector"],
                "processor": one_small_tile,
            },
            "data": {"train": out / "data" / "train.jsonl", "eval": out / "data" / "test.jsonl"},
            "rewards": {"exact": 1.0},
            "algorithm": {"kl": {"coef": 0.1}},
            "rollout": {"prompts": 8, "samples": 12, "max_new_tokens": 3},
            "train": {"steps": 40, "lr": 1e-3, "schedule": "linear", "save_every": 20},
            "eval": {"max_new_tokens": 3},
            "output": out / "grpo",
        }
    )
