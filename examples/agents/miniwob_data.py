"""Write MiniWoB++ tasks, and demonstrations for a supervised start: the episodes that a random clicker won."""

import argparse
import random
from contextlib import closing
from pathlib import Path
from typing import Any

from miniwob_pages import MiniWoB

from lightrft.data.files import write_rows

# Seeds of each page. Settings are chosen on validation, so that the test seeds stay unseen.
SPLITS = {"train": range(1000), "validation": range(10_000, 10_040), "test": range(20_000, 20_100)}
_DEMONSTRATED, _MOST_CLICKS = range(30_000, 30_040), 3


def lucky_clicks(pages: list[str], screenshots: bool) -> list[dict[str, Any]]:
    dice, rows = random.Random(0), []
    with closing(MiniWoB(screenshots)) as browser:
        for task in ({"page": page, "seed": seed} for page in pages for seed in _DEMONSTRATED):
            observation, episode, is_done = browser.reset(task), list[dict[str, Any]](), False
            while not is_done and len(episode) < _MOST_CLICKS:
                episode.append(observation | {"completion": f"click {dice.choice(list(browser.controls))}"})
                observation, reward, is_done = browser.step(episode[-1]["completion"])
            rows += episode if reward else []
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pages", nargs="+", default=["click-button", "click-option"])
    parser.add_argument("--screenshots", action="store_true", help="for a vision model")
    args = parser.parse_args()
    for split, seeds in SPLITS.items():
        tasks = [{"id": f"{page}-{seed}", "page": page, "seed": seed} for page in args.pages for seed in seeds]
        write_rows(args.out / f"{split}.jsonl", tasks)
    clicks = lucky_clicks(args.pages, args.screenshots)
    for number, row in enumerate(clicks if args.screenshots else ()):
        row["image"].save(args.out / f"{number}.png")
        row["image"] = f"{number}.png"
    write_rows(args.out / "clicks.jsonl", clicks)
    print(f"Wrote the tasks of {', '.join(args.pages)} and {len(clicks)} demonstrated clicks to {args.out}")


if __name__ == "__main__":
    main()
