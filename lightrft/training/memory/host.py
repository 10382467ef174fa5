"""What a run needs beside its device: host memory, also while it writes its files, and room on the disk."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from lightrft.config import Config
from lightrft.runs.checkpoint import FILE_BYTES
from lightrft.training.memory.device import GIB
from lightrft.training.memory.phases import Phases, total
from lightrft.training.memory.weights import MOMENT_BYTES, ByteCounts

_PYTHON_BYTES = 0.6 * GIB  # with torch and transformers (measured)
_CUDA_BYTES = 1.5 * GIB  # an allowance for CUDA's context and libraries
_MERGE_BYTES = 8  # for each weight of the layer that is being merged: its update, and that rounded
_OF_THE_RUN = ("checkpoints", "model", "adapter", "media")


@dataclass(frozen=True)
class Host:
    """The bytes of host memory of one process, and the bytes of files of the whole run."""

    process: float  # Python and the libraries
    caches: float  # of media, beside what the device's plan counts
    writing: ByteCounts  # what the first rank holds on top while it writes "a checkpoint" or "the export"
    files: ByteCounts  # in the run folder, when that is fullest
    download: float  # the weights that the hub's cache still lacks

    @classmethod
    def of(cls, phases: Phases) -> "Host":
        """Count them for the networks and rows that `phases` plans."""
        config, weights, is_gpu = phases.config, phases.weights, phases.device.is_gpu
        shapes = {weights.shape, weights.reward_model, weights.judge, weights.teacher}
        download = sum(shape.files.size for shape in shapes if shape and not shape.files.are_on_disk)
        download += sum(model.download_bytes for model in phases.workload.speech_models)
        process = _PYTHON_BYTES + _CUDA_BYTES * is_gpu
        if not weights.trains:
            return cls(process, phases.host_caches(), {}, {}, download)
        checkpoint = _checkpoint(phases)
        writing = {"a checkpoint": max(min(FILE_BYTES, max(checkpoint.values())), 4 * weights.shape.largest_trained)}
        exports: ByteCounts = {}
        if config.model.has_adapters:
            writing["the export"] = exports["adapter/"] = 4 * weights.shape.trained
        if config.train.export == "model":
            exports["model/"], held = _merged_model(phases)
            writing["the export"] = max(held, writing.get("the export", 0))
        best = 4 * weights.shape.trained if phases.workload.eval else 0
        files = _fullest_folder(config, total(checkpoint), best, exports)
        return cls(process, phases.host_caches(), writing, files, download)

    @property
    def disk(self) -> float:
        """Bytes, of the run folder and the download together."""
        return total(self.files) + self.download

    def disk_line(self) -> str:
        """The disk's total and its parts, as a sentence."""
        parts = self.files | {"the download": self.download}
        shown = [f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB]
        return f"Disk: up to {self.disk / GIB:.1f} GiB" + (f" ({', '.join(shown)})." if shown else ".")

    def disk_shortages(self, config: Config) -> Iterator[str]:
        """Yield a warning for each file system of this machine that has too little room."""
        run = Path(config.output).expanduser().absolute()
        stored = sum(_size_of(run / name) for name in _OF_THE_RUN) if self.files else 0
        if (run / "model").is_dir() and "model/" in self.files:  # the old one goes once the new one is whole
            stored -= _size_of(run / "model")
        needs: dict[int, tuple[Path, float]] = {}  # by file system
        for folder, size in (
            (Path(constants.HF_HUB_CACHE).absolute(), self.download),
            (run, max(0, total(self.files) - stored)),
        ):
            existing = next(place for place in (folder, *folder.parents) if place.exists())
            system = existing.stat().st_dev
            needs[system] = existing, size + needs.get(system, (existing, 0.0))[1]
        for folder, size in needs.values():
            if size > (free := shutil.disk_usage(folder).free):
                yield (
                    f"The disk of {folder} has {free / GIB:.1f} GiB free, and this may write {size / GIB:.1f} GiB "
                    f"more. {self._disk_remedy(config)}"
                )

    def _disk_remedy(self, config: Config) -> str:
        keys = []
        if config.model.has_adapters and "model/" in self.files:
            keys.append("train.export=adapter")
        if self.files.get("checkpoints") and config.train.keep_checkpoints > 1:
            keys.append("train.keep_checkpoints=1")
        return "Free some space, or set " + " or ".join([*keys, "output or HF_HOME to another disk"]) + "."


def _checkpoint(phases: Phases) -> ByteCounts:
    """The bytes of each part of one checkpoint."""
    config, weights = phases.config, phases.weights
    moves_reference = phases.workload.has_reference and config.algorithm.kl.refresh_every
    return {
        "weights": 4 * weights.trained,
        "optimizer": MOMENT_BYTES[config.train.optimizer] * weights.trained,
        "reference": phases.size * weights.shape.trained if moves_reference else 0,
    }


def _merged_model(phases: Phases) -> tuple[float, float]:
    """The bytes of `model/`, and the most of them that are in memory at once: the changed tensors of one file.

    Changed tensors are written in the run's dtype. The others keep the source's, and stay mapped from its files.
    """
    shape, size = phases.shape, phases.size
    changed = shape.changed_with_nf4 if phases.config.model.quantize else shape.changed
    stored_size = shape.files.bytes_per_weight
    held = size * min(changed, shape.files.largest / stored_size)
    merging = 0 if phases.device.is_gpu else _MERGE_BYTES * shape.largest_changed
    return shape.files.size + (size - stored_size) * changed, held + merging


def _fullest_folder(config: Config, checkpoint: float, best: float, exports: ByteCounts) -> ByteCounts:
    """The run folder as a new checkpoint stands beside the old ones, or at the end, whichever is larger."""
    settings = config.train
    saves = (settings.steps or settings.keep_checkpoints + 1) if settings.save_every else 0
    always = {
        "best-N": best if settings.save_every or config.eval.patience or config.eval.best else 0,
        "the report": 10**6 * (config.report.media_mb * bool(settings.log_groups) + config.report.max_mb),
    }
    saving = {"checkpoints": checkpoint * min(saves, settings.keep_checkpoints + 1)}
    ended = {"checkpoints": checkpoint * min(saves, settings.keep_checkpoints)} | exports
    return max(saving, ended, key=total) | always


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
