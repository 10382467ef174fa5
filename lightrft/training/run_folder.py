"""The run folder: one run at a time, never another run's files, and logs that agree with the checkpoint."""

import json
import math
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import BaseFileLock, FileLock, Timeout

from lightrft import ranks
from lightrft.config import Config
from lightrft.console import say
from lightrft.errors import RunError, UserError, differences
from lightrft.folders import flush, make_folder
from lightrft.models.network import choose_hardware
from lightrft.report.live import reporting
from lightrft.report.samples import Recorder, describe
from lightrft.runs import FORMAT_VERSION, read_environment
from lightrft.training.checkpoint import list_checkpoints
from lightrft.types import Group

_LOGS = ("metrics.jsonl", "samples.jsonl", "eval.jsonl")
_OURS = ("config.yaml", "model", "checkpoints", "replay", "report.html", *_LOGS)
_PACKAGES = ("lightrft", "torch", "transformers", "peft", "numpy", "soundfile", "soxr", "av", "pillow")
# A resumed run must be the same run. Its length, rates, memory settings and evaluation may change.
_FIXED_KEYS = (
    "model.path", "model.lora", "model.train", "model.processor", "data.video", "algorithm",
    "rollout.prompts", "rollout.samples", "rollout.temperature", "rollout.fire", "rollout.sync_every", "train.seed",
    "reward_settings.judge.model", "reward_settings.judge.template",
    "reward_settings.judge.max_score", "agent.options", "agent.max_turns", "agent.history", "agent.success",
    "agent.replay",
)  # fmt: skip


class RunFolder:
    def __init__(self, config: Config, facts: dict[str, Any], tokenizer: Any = None) -> None:
        """`facts` is what identifies the run beside its config: the command, the data and the rewards."""
        self.config, self.facts = config, facts
        self.path = Path(config.output).expanduser()
        self.report: Callable[[int, dict[str, Any]], None] | None = None
        self.recorder = Recorder(self.path, tokenizer)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock")
        try:
            ranks.first_does(lambda: self._claim(lock))
            yield
        finally:
            self.recorder.encoder.shutdown()
            lock.release()

    def _claim(self, lock: BaseFileLock) -> None:
        make_folder(self.path)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Set output to another folder.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._refuse_other_runs()

    def _refuse_other_runs(self) -> None:
        remedy = "Set output to another folder, or remove this one."
        if not (self.path / "environment.json").exists():
            if taken := [name for name in _OURS if (self.path / name).exists()]:
                raise UserError(f"{self.path} holds a {taken[0]} that a run would overwrite. {remedy}")
        elif list_checkpoints(self.path):
            if changes := self._changes():
                raise UserError("\n".join([f"{self.path} holds a different run:", *changes, remedy]))
            stored = Config.load(read_environment(self.path)["config"])
            if changes := differences(*(_flatten(own.model_dump(mode="json")) for own in (stored, self.config))):
                say("\n".join(["Since this run last stopped, its config has changed:", *changes]))
        elif (self.path / "model").exists():
            raise UserError(f"{self.path} holds a finished run, with no checkpoint to go on from. {remedy}")

    def _changes(self) -> list[str]:
        def identity(config: Config, facts: dict[str, Any]) -> dict[str, Any]:
            flat = _flatten(config.model_dump(mode="json"))
            fixed = {key: value for key, value in flat.items() if key.startswith(_FIXED_KEYS)}
            fixed |= {f"algorithm.{key.replace('_', '.')}": value for key, value in facts.get("preset", {}).items()}
            fixed["model.train"] = sorted(set(config.model.train))
            return fixed | {key: facts.get(key) for key in self.facts if key != "preset"}

        stored = read_environment(self.path)
        return differences(identity(Config.load(stored["config"]), stored), identity(self.config, self.facts))

    def begin(self, step: int | None, model_folder: Path) -> None:
        """Record the run, and drop what was logged after `step`, which is about to be done again."""
        device, dtype = choose_hardware(self.config.model)
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        environment = {
            "format_version": FORMAT_VERSION,
            **self.facts,
            "model_folder": str(model_folder.absolute()),
            "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
            "hardware": {"device": str(device), "name": hardware, "cpus": os.cpu_count(), "dtype": str(dtype)},
            "config": self.config.model_dump(mode="json"),  # people edit config.yaml and train from it
        }
        self._replace("environment.json", json.dumps(environment, indent=2) + "\n")
        self._replace("config.yaml", yaml.safe_dump(self.config.model_dump(mode="json"), sort_keys=False))
        for name in _LOGS:
            if (self.path / name).exists():
                _cut_after(self.path / name, -1 if step is None else step)
        for best in list_checkpoints(self.path, "best") if step is None else ():  # an abandoned attempt's
            shutil.rmtree(best)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Within it, what is logged also reaches the terminal's warnings, the page, TensorBoard and W&B."""
        with (
            reporting(self.config, self.path, self.recorder.wait) if ranks.rank() == 0 else nullcontext() as self.report
        ):
            yield
            self.recorder.wait()
            ranks.gather(None)  # the last page has every rank's previews

    def log_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        self._append("metrics.jsonl", [{"step": step, **metrics}])
        if self.report:
            self.report(step, _finite(metrics))

    def log_samples(self, step: int, groups: list[Group]) -> None:
        """Each group is recorded by the rank that holds its media."""
        self.recorder.wait()
        logged = enumerate(groups[: self.config.train.log_groups])
        own = [(at, self.recorder.record(step, group)) for at, group in logged if group.rank == ranks.rank()]
        records = [record for _, record in sorted(pair for share in ranks.gather(own) for pair in share)]
        self._append("samples.jsonl", records)
        for record in records[: self.config.report.print_samples]:
            say(describe(record))

    def log_answers(self, step: int, records: list[dict[str, Any]]) -> None:
        self._append("eval.jsonl", [{"step": step, **record} for record in records])

    def flush_logs(self) -> None:
        """Before a checkpoint, so that a power cut never leaves it ahead of its lines."""
        for name in _LOGS:
            if ranks.rank() == 0 and (self.path / name).exists():
                flush(self.path / name)

    def _append(self, name: str, records: list[dict[str, Any]]) -> None:
        if ranks.rank() != 0:
            return
        try:
            with (self.path / name).open("a", encoding="utf-8") as log:
                log.writelines(json.dumps(_finite(record)) + "\n" for record in records)
        except OSError as error:
            raise RunError(f"{self.path / name} could not be written: {error}. The checkpoints are whole.") from None

    def _replace(self, name: str, text: str) -> None:
        scratch = self.path / f".{name}.partial"
        try:
            scratch.write_text(text, encoding="utf-8")
            flush(scratch)
            scratch.replace(self.path / name)
        except OSError as error:
            raise RunError(f"{self.path / name} could not be written: {error}. The checkpoints are whole.") from None


def is_being_written(run: Path) -> bool:
    try:
        with FileLock(run / ".lock", timeout=0) if (run / ".lock").exists() else nullcontext():
            return False
    except Timeout:
        return True


def _cut_after(log: Path, step: int) -> None:
    with log.open("r+b") as lines:
        size = 0
        for line in lines:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except ValueError:  # a machine that lost power can leave anything after what was flushed
                break
            size += len(line)
        lines.truncate(size)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
