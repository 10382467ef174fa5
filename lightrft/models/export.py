"""A tuned model on disk: the source's own files with the trained tensors replaced.

So its weight names are the original's, and whatever was never loaded, such as Omni's talker, comes along.
"""

import json
import shutil
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lightrft import ranks
from lightrft.console import say
from lightrft.folders import writing, written_aside
from lightrft.models.adapter_export import export_adapter
from lightrft.models.names import DiskNames, base_name
from lightrft.models.network import Network
from lightrft.models.rounding import round_unbiased
from lightrft.models.scorer import HEAD_FILE, Scorer
from lightrft.models.shards import is_quantized, master_value, shape_only, whole
from lightrft.models.source import weight_files
from lightrft.models.trainable import adapter_layers, is_plain_lora

_CARRIED = ("generation_config.json", "spk_dict.pt", "LICENSE*", "NOTICE*")


def export_results(policy: Network, run: Path) -> None:
    """Write a finished run's `model/`, and with LoRA its `adapter/`."""
    if policy.family.settings.has_adapters:  # first, because it is small enough for a disk that is nearly full
        export_adapter(policy, run / "adapter")
        say(f"The adapter is in {run / 'adapter'}")
    export_model(policy, run / "model")


@torch.no_grad()
def export_model(policy: Network, out: Path) -> None:
    """All ranks call it, because the weights may be spread over them. The first one writes."""
    files = _updated_files(policy)

    def write() -> None:
        with writing(out, "`lightrft export` can write it from a checkpoint."):
            _write_model(policy, files, out)

    ranks.first_does(write, together=lambda: deque(files, 0))


def _updated_files(policy: Network) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each file's name and tensors, one file in memory at a time."""
    names, changed = DiskNames(policy), dict(changed_weights(policy))
    homes = {stored: name for name, (own, _) in changed.items() for stored in names.as_stored(name, shape_only(own))}
    for file in weight_files(policy.source):
        tensors = load_file(file)
        for name in sorted({homes[stored] for stored in tensors if stored in homes}):
            weight, adapter = changed[name]
            trained = merged(weight if adapter else master_value(weight), adapter, policy.dtype)
            for stored, value in names.as_stored(name, trained).items():
                if stored in tensors and ranks.rank() == 0:
                    tensors[stored] = value.to("cpu", copy=True).contiguous()
        yield file.name, tensors
        tensors.clear()  # the writer still holds the dict while the next file is made
    if isinstance(policy, Scorer):
        yield HEAD_FILE, policy.head_tensors()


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
    """Each weight that differs from the source's, under every name that it has, and its LoRA layer if it has one."""
    layers, replaced = adapter_layers(policy.model), getattr(policy.model, "replaced_weights", ())
    for name, weight in policy.model.named_parameters(remove_duplicate=False):
        if ".lora_" in name:
            continue
        module, _, kind = base_name(name).rpartition(".")
        adapter = layers.get(module)
        if adapter and kind == "bias" and not adapter.lora_bias["default"]:
            adapter = None
        if adapter or weight.requires_grad or name in replaced or is_quantized(weight):
            yield base_name(name), (weight, adapter)


@torch.no_grad()
def merged(weight: Tensor, adapter: Any, dtype: torch.dtype) -> Tensor:
    """The full weight with its LoRA layer's update, added in float32 and rounded to `dtype` without bias."""
    total = whole(weight)
    if adapter and is_plain_lora(adapter):
        down, up = (master_value(half["default"].weight) for half in (adapter.lora_A, adapter.lora_B))
        update = up.to(total.device, torch.float32) @ down.to(total.device, torch.float32)
        update = update.T if adapter.fan_in_fan_out else update
        total = update.mul_(adapter.scaling["default"]).add_(total)
    elif adapter:
        # PEFT knows how DoRA and the rest merge. It does so in place, so it gets a copy in float32.
        copies = {
            id(part): nn.Parameter(master_value(part).to(total.device, torch.float32, copy=True))
            for part in adapter.parameters()
        }
        deepcopy(adapter, dict(copies)).merge()
        total = copies[id(weight)].data
    return round_unbiased(total, dtype)


def _write_config(policy: Network, folder: Path) -> None:
    """The source's config with the dtype of the run: loading float32 updates as bfloat16 would round them away."""
    dtype = str(policy.dtype).removeprefix("torch.")

    def retyped(section: dict[str, Any]) -> dict[str, Any]:
        return section | {key: dtype for key in ("dtype", "torch_dtype") if section.get(key) not in (None, "float32")}

    config = json.loads((policy.source / "config.json").read_text("utf-8"), object_hook=retyped)
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["dtype"] = dtype
    (folder / "config.json").write_text(json.dumps(config, indent=2))
