"""Which weights train: whole parts of the model, or LoRA adapters on them."""

from typing import get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightrft.config.model import LoraConfig, ModelConfig, Part
from lightrft.errors import UserError
from lightrft.models.families.base import Family, Model
from lightrft.models.shards import shape_only


def part_of_modules(family: Family, model: Model) -> dict[nn.Module, Part]:
    parts: dict[nn.Module, Part] = dict.fromkeys(model.modules(), "language")
    media = family.media_parts(model)
    for part in get_args(Part):  # the projector after the encoder that it may lie in
        for root in media.get(part, []):
            parts.update(dict.fromkeys(root.modules(), part))
    return parts


def select_trainable(family: Family, model: Model, settings: ModelConfig, seed: int) -> None:
    """With LoRA, the chosen encoder and language model get adapters; a chosen projector always trains whole."""
    parts = part_of_modules(family, model)
    if absent := [part for part in settings.train if part not in parts.values()]:
        raise UserError(f"model.train lists {absent[0]}, but {settings.path} has none that can be told apart.")
    whole = {part for part in settings.train if part == "projector" or not settings.lora}
    chosen = [
        weight
        for name, module in model.named_modules()
        if parts[module] in whole and not name.endswith(family.fixed_modules)
        for weight in module.parameters(recurse=False)
    ]
    model.requires_grad_(False)
    if settings.lora:
        targets = [
            name
            for name, module in model.named_modules()
            if parts[module] in set(settings.train) - whole
            and isinstance(module, nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ]
        _add_adapters(model, targets, settings.lora, seed)
    for weight in chosen:
        weight.requires_grad_(True)


def _add_adapters(model: Model, targets: list[str], lora: LoraConfig, seed: int) -> None:
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, model)


def adapter_layers(model: Model) -> dict[str, Model]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def describe_trainable(family: Family, model: Model) -> str:
    counts: dict[str, list[int]] = {}
    owners = {
        weight: part
        for module, part in part_of_modules(family, model).items()
        for weight in module.parameters(recurse=False)
    }
    for weight, part in owners.items():
        count = counts.setdefault(part, [0, 0])
        size = shape_only(weight).numel()
        count[0] += size * weight.requires_grad
        count[1] += size
    return "Trainable: " + ", ".join(f"{part} {trained:,} of {total:,}" for part, (trained, total) in counts.items())


def disable_dropout(model: Model) -> None:
    """Checkpointing needs `train()`, and the sampler and the trainer must still compute the same function."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "drop_prob")):
                setattr(module, name, 0.0)


def is_plain_lora(layer: Model) -> bool:
    """Whether the layer computes `base(x) + scaling * B(A(x))` and no more, unlike DoRA or an adapted embedding."""
    if "default" not in layer.lora_A or layer.lora_variant or layer.lora_B["default"].bias is not None:
        return False
    return isinstance(layer.lora_A["default"], nn.Linear)
