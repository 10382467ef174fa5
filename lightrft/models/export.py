"""A tuned model on disk: the source's own files with the trained tensors replaced.

So its weight names are the original's, and whatever was never loaded, such as Omni's talker, comes along.
"""

import json
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightrft import ranks
from lightrft.console import warn
from lightrft.folders import writing, written_aside
from lightrft.models.names import DiskNames
from lightrft.models.network import Network
from lightrft.models.scorer import HEAD_FILE, Scorer
from lightrft.models.shards import shape_only, whole
from lightrft.models.source import weight_files
from lightrft.models.trainable import adapter_layers

_CARRIED = ("generation_config.json", "spk_dict.pt", "LICENSE*", "NOTICE*")
_NOTABLE_ROUNDING = 0.1


def export_results(policy: Network, run: Path) -> None:
    """Write a finished run's `model/`."""
    export_model(policy, run / "model")


@torch.no_grad()
def export_model(policy: Network, out: Path) -> None:
    """All ranks call it, because the weights may be spread over them. The first one writes."""
    rounding = [0.0, 0.0]
    files = _updated_files(policy, rounding)

    def write() -> None:
        with writing(out, "`lightrft export` can write it from a checkpoint."):
            _write_model(policy, files, out)

    ranks.first_does(write, together=lambda: deque(files, 0))
    if rounding[1] and (lost := (rounding[0] / rounding[1]) ** 0.5) > _NOTABLE_ROUNDING:
        warn(
            f"Merged in bfloat16, the adapters' update is off by {lost:.0%} of its size. "
            "`lightrft export RUN OUT --float32` keeps all of it."
        )


def _updated_files(policy: Network, rounding: list[float]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each file's name and tensors, one file in memory at a time."""
    names, changed = DiskNames(policy), dict(changed_weights(policy))
    homes = {stored: name for name, (own, _) in changed.items() for stored in names.as_stored(name, shape_only(own))}
    for file in weight_files(policy.source):
        tensors = load_file(file)
        for name in sorted({homes[stored] for stored in tensors if stored in homes}):
            for stored, value in names.as_stored(name, merged(*changed[name], policy.dtype, rounding)).items():
                if stored in tensors and ranks.rank() == 0:
                    tensors[stored] = value.to("cpu", copy=True).contiguous()
        yield file.name, tensors
    if isinstance(policy, Scorer):
        yield HEAD_FILE, {name: whole(own).to("cpu", copy=True) for name, own in policy.scalar.named_parameters()}


def _write_model(policy: Network, files: Iterator[tuple[str, dict[str, Tensor]]], out: Path) -> None:
    with written_aside(out) as folder:
        weight_map: dict[str, str] = {}
        size = 0
        for name, tensors in files:
            save_file(tensors, folder / name, metadata={"format": "pt"})
            if name != HEAD_FILE:
                weight_map |= dict.fromkeys(tensors, name)
                size += sum(tensor.nbytes for tensor in tensors.values())
        if not (folder / "model.safetensors").exists():
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        _write_config(policy, folder)
        policy.family.processor.save_pretrained(folder)
        for file in (file for pattern in _CARRIED for file in policy.source.glob(pattern) if file.is_file()):
            shutil.copyfile(file, folder / file.name)


def changed_weights(policy: Network) -> Iterator[tuple[str, tuple[Tensor, Any]]]:
    """Each stock weight that training changed, under every name that it has, and its adapter if it has one."""
    for name, weight in policy.model.named_parameters(remove_duplicate=False):
        if weight.requires_grad and ".lora_" not in name:
            yield name, (weight, None)
    for name, layer in adapter_layers(policy.model).items():
        yield f"{name}.weight", (layer.weight, layer)


@torch.no_grad()
def merged(weight: Tensor, adapter: Any, dtype: torch.dtype, rounding: list[float] | None = None) -> Tensor:
    """The whole weight with its adapter's update. `rounding` sums the squares of what `dtype` loses, and of that."""
    weight = whole(weight)
    if adapter is None:
        return weight.to(dtype)
    down, up = (whole(half["default"].weight).float() for half in (adapter.lora_A, adapter.lora_B))
    update = (up @ down) * adapter.scaling["default"]
    exact = weight.float() + (update.T if adapter.fan_in_fan_out else update)
    total = exact.to(dtype)
    if rounding and dtype != torch.float32:
        rounding[0] += float((total - exact).square().sum())
        rounding[1] += float(update.square().sum())
    return total


def _write_config(policy: Network, folder: Path) -> None:
    """The source's config with the dtype of the run: loading float32 updates as bfloat16 would round them away."""
    dtype = str(policy.dtype).removeprefix("torch.")

    def retyped(section: dict[str, Any]) -> dict[str, Any]:
        return section | {key: dtype for key in ("dtype", "torch_dtype") if section.get(key) not in (None, "float32")}

    config = json.loads((policy.source / "config.json").read_text("utf-8"), object_hook=retyped)
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["dtype"] = dtype
    (folder / "config.json").write_text(json.dumps(config, indent=2))
