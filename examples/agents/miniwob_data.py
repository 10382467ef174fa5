"""Write MiniWoB++ tasks, and demonstrations for a supervised start: the episodes that a random clicker won."""

import argparse
import random
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from miniwob_pages import MiniWoB

from lightrft import write_rows

# Seeds of each page. Settings are chosen on validation, so that the test seeds stay unseen.
SPLITS = {"train": range(1000), "validation": range(10_000, 10_040), "test": range(20_000, 20_100)}
_DEMONSTRATION_SEEDS = range(30_000, 31_000)
_WINS_PER_PAGE, _MAX_CLICKS = 24, 3


def random_wins(browser: MiniWoB, page: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the episodes that random clicks win, each as an sft row for every click."""
    rng = random.Random(0)
    for seed in _DEMONSTRATION_SEEDS:
        observation, episode, is_done = browser.reset({"page": page, "seed": seed}), list[dict[str, Any]](), False
        while not is_done and len(episode) < _MAX_CLICKS:
            episode.append(observation | {"completion": f"click {rng.choice(list(browser.controls))}"})
            observation, reward, is_done = browser.step(episode[-1]["completion"])
        if reward:
            yield episode


def main() -> None:
    """Write the tasks of each split, and clicks.jsonl."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pages", nargs="+", default=["click-button", "click-option"])
    parser.add_argument("--screenshots", action="store_true", help="for a vision model")
    args = parser.parse_args()
    for split, seeds in SPLITS.items():
        tasks = [{"id": f"{page}-{seed}", "page": page, "seed": seed} for page in args.pages for seed in seeds]
        write_rows(args.out / f"{split}.jsonl", tasks)
    clicks: list[dict[str, Any]] = []
    with closing(MiniWoB(args.screenshots)) as browser:
        for page in args.pages:
            for episode in islice(random_wins(browser, page), _WINS_PER_PAGE):
                clicks += episode
    for number, row in enumerate(clicks if args.screenshots else ()):
        row["image"].save(args.out / f"{number}.png")
        row["image"] = f"{number}.png"
    write_rows(args.out / "clicks.jsonl", clicks)
    print(f"Wrote the tasks of {', '.join(args.pages)} and {len(clicks)} demonstrated clicks to {args.out}")


if __name__ == "__main__":
    main()
