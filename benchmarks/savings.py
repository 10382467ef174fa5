"""What the exact shortcuts save in a real run: at a few steps, the same update is timed with and without each."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any
from unittest import mock

from learning import learn, prepare

from lightrft.algorithms.algorithm import Algorithm
from lightrft.models import packing
from lightrft.training.optimizer import Optimizer
from lightrft.training.rl import RLTrainer
from lightrft.training.stopwatch import Stopwatch
from lightrft.types import Group

_EVERY = 8
_STEP = Optimizer.step


def _each_fed(pack: packing.Pack) -> tuple[packing.Pack, list[int]]:
    places, at = [], 0
    for group in pack:
        at += len(group.prompt.token_ids)
        prompt_end = at - 1
        for size in (len(packing.fed_tokens(own)) for own in group.completions):
            places += [prompt_end, *range(at, at + size)]
            at += size
    return pack, places


WITHOUT: dict[str, list[Any]] = {
    "with all three": [],
    "scoring equal completions apart": [mock.patch("lightrft.models.network.lay_out", _each_fed)],
    "training flat groups": [mock.patch.object(Algorithm, "needs_advantage", False)],
    "an old-policy pass before every update": [mock.patch.object(Algorithm, "needs_old", True)],
}


@contextmanager
def compared(seconds: dict[str, float]) -> Iterator[None]:
    real = RLTrainer.learn

    def learn_each_way(trainer: RLTrainer, step: int, sampled: list[Group], kept: list[Group], timed: Stopwatch) -> Any:
        for name, patches in WITHOUT.items() if step % _EVERY == _EVERY // 2 else ():
            groups = [Group(group.prompt, list(map(copy, group.completions))) for group in kept]
            for completion in (own for group in groups for own in group.completions):
                completion.per_token = {}
            with ExitStack() as held:
                for patch in [*patches, mock.patch.object(Optimizer, "step", lambda own: _STEP(own, apply=False))]:
                    held.enter_context(patch)
                started = time.process_time()
                real(trainer, step, groups, groups, Stopwatch(timed.device))
                seconds[name] += time.process_time() - started
        return real(trainer, step, sampled, kept, timed)

    with mock.patch.object(RLTrainer, "learn", learn_each_way):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="a folder of the Free Spoken Digit Dataset")
    parser.add_argument("--out", type=Path, default=Path("runs/savings"))
    args = parser.parse_args()
    prepare(args.recordings, args.out, validate=False)
    with compared(seconds := defaultdict[str, float](float)):
        learn("dr_grpo", args.out, ["eval.every=null"])
    for name, own in seconds.items():
        print(f"{name}: {own:.1f} CPU s, {own / seconds['with all three']:.2f} times")


if __name__ == "__main__":
    main()
