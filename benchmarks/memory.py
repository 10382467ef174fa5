"""Memory on a Linux CPU: over many steps, with many prompts, with one long completion, and of each sharded rank.

A rank's memory is its private resident pages. The mapped files of the model, which all ranks share, do not count.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from random_model import SHAPES, write_random_model

import lightrft
from lightrft.utils import distributed

MODES = {
    "ddp": ["train.parallel=ddp"],
    "zero1": ["train.parallel=deepspeed", "train.zero_stage=1"],
    "zero2": ["train.parallel=deepspeed", "train.zero_stage=2"],
    "zero3": ["train.parallel=deepspeed"],
    "fsdp": ["train.parallel=fsdp"],
}
_SHAPE_OF = {"steps": "tiny", "prompts": "small", "long": "wide", "ranks": "composed"}
# glibc would keep freed blocks of up to 32 MiB, which would count as if they were in use.
_RETURNING = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}


class FreshClips(Sequence[Any]):
    """Rows whose noise clips are made on access, so that the data set holds no memory."""

    def __init__(self, count: int, seconds: float) -> None:
        self.count_, self.seconds = count, seconds

    def __len__(self) -> int:
        return self.count_

    def __getitem__(self, index: Any) -> Any:
        random = np.random.default_rng(range(self.count_)[index])
        clip = random.standard_normal(int(16_000 * self.seconds * random.uniform(0.5, 1)), np.float32)
        return {"prompt": "What is this?", "audio": {"array": 0.1 * clip, "sampling_rate": 16_000}}


def private_mib() -> float:
    """This process's private resident memory."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(model: str, out: str, steps: int, seconds: float, overrides: list[str]) -> list[float]:
    """Train, and return the memory at each step's rewards."""
    rollout = {"prompts": 2, "samples": 4, "max_new_tokens": 2}
    settings = {"model": {"path": model, "device": "cpu"}, "rollout": rollout, "output": out}
    config = lightrft.Config.load(settings | {"train": {"steps": steps, "save_every": None}}, overrides)
    readings = []

    def reward(completions: list[str], **_: Any) -> list[float]:
        readings.append(private_mib())
        return [index % 2 for index in range(len(completions))]

    lightrft.train(config, FreshClips(config.rollout.prompts * steps, seconds), [reward])
    return readings


def peak_of(task: Callable[[], object]) -> float:
    """Run a function, and return the peak of private memory in MiB."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], private_mib())

    threading.Thread(target=watch, daemon=True).start()
    task()
    done.set()
    return peak[0]


def run_rank(model: str, out: str, mode: str) -> None:
    """Train as one rank of torchrun, and write this rank's peak to a file."""
    peak = peak_of(lambda: measure(model, out, 2, 0.5, MODES[mode]))
    (Path(out) / f"peak-{distributed.rank()}.json").write_text(json.dumps(peak))


def many_prompts(model: str, out: str) -> None:
    """Compare the peaks with 4 and 40 prompts. The budgets are those that 4 fill, as a usual batch fills a GPU's."""
    settings = ["model.lora.rank=16", "model.encoder_cache_gb=0", "rollout.samples=8", "rollout.max_new_tokens=16"]
    settings += ["train.micro_batch_tokens=1024", "rollout.kv_cache_gb=0.0125"]
    for count in (4, 40):
        peak = peak_of(partial(measure, model, f"{out}/{count}", 1, 5, [*settings, f"rollout.prompts={count}"]))
        seconds = json.loads(Path(out, str(count), "metrics.jsonl").read_text())["seconds"]
        print(f"{count} prompts: {seconds:.1f} s, at most {peak:,.0f} MiB")


def long_completion(model: str, out: str) -> None:
    """Print the peak for 16,000 tokens. `sft` has an update's forward and backward pass, and samples nothing."""
    row = {"prompt": "w1", "completion": " ".join(f"w{word}" for word in range(16_000))}
    settings = {"model": {"path": model, "device": "cpu"}, "rollout": {"prompts": 1}, "output": out}
    config = lightrft.Config.load(settings | {"train": {"steps": 1, "save_every": None}})
    peak, logits = peak_of(lambda: lightrft.sft(config, [row])), 16_000 * SHAPES["wide"][1][0] * 4 / 2**20
    print(f"16,000 tokens: at most {peak:,.0f} MiB. Their logits alone would take {logits:,.0f}.")


def main() -> None:
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*_SHAPE_OF, "rank"], help="rank is what each process of ranks runs")
    parser.add_argument("rest", nargs="*", help="for steps, key=value; for ranks, the modes")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    if args.what == "rank":
        return run_rank(*args.rest)
    with tempfile.TemporaryDirectory() as scratch:
        model, shape = f"{scratch}/model", _SHAPE_OF[args.what]
        write_random_model(shape, Path(model), torch.device("cpu"), torch.float32)
        if args.what in ("prompts", "long"):
            (many_prompts if args.what == "prompts" else long_completion)(model, f"{scratch}/run")
        if args.what == "steps":
            readings = measure(model, f"{scratch}/run", 600, 10, ["model.encoder_cache_gb=0.001", *args.rest])
            print(", ".join(f"step {step}: {readings[step - 1]:.0f} MiB" for step in (20, 100, 200, 400, 600)))
        for mode in (args.rest or MODES) if args.what == "ranks" else ():
            launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            rank = ["--nproc-per-node", str(args.ranks), __file__, "rank", model, f"{scratch}/{mode}", mode]
            subprocess.run([sys.executable, *launch, *rank], check=True, stdout=subprocess.DEVNULL, env=_RETURNING)
            peaks = [json.loads(file.read_text()) for file in Path(scratch, mode).glob("peak-*.json")]
            print(f"{mode}: {max(peaks):,.0f} MiB at most on one of {args.ranks} ranks", flush=True)


if __name__ == "__main__":
    main()
