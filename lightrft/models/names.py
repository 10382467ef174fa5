"""Weights' names on disk. Those in memory move between releases of transformers, so nothing stored uses them."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lightrft.errors import UserError
from lightrft.models.families.base import Family, Model
from lightrft.models.shards import shape_only
from lightrft.models.source import weight_files

if TYPE_CHECKING:
    from lightrft.models.network import Network


def base_name(name: str) -> str:
    """A parameter's name in the Hugging Face model, before a LoRA layer wrapped its module."""
    return name.replace(".base_layer.", ".")


def _spellings(family: Family, model: Model, name: str, tensor: Tensor) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each tensor that a weight is saved as, with the names that a checkpoint may have for it."""
    prefix = f"{model.base_model_prefix}."  # loading adds or drops it without recording that
    for saved, value in revert_weight_conversion(model, {name: tensor}).items():
        yield (saved, prefix + saved, saved.removeprefix(prefix), *family.other_spellings(saved)), value


def layers_by_spelling(family: Family, model: Model) -> dict[str, str]:
    """Each layer's name in memory, by every name that a PEFT adapter may have for it.

    An adapter has the names in memory of the release that trained it. Older releases used those on disk.
    """
    layers: dict[str, str] = {}
    older: dict[str, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        layer = name.rpartition(".")[0]
        layers[layer] = layer
        for spellings, _ in _spellings(family, model, name, shape_only(weight)):
            # The engines keep the published names, which some releases do not write back.
            for spelling in (*spellings, family.engine_name(spellings[0]), *family.other_spellings(name)):
                older[spelling.rpartition(".")[0]] = layer
    return older | layers


class DiskNames:
    def __init__(self, policy: "Network") -> None:
        self.policy = policy
        self.stored: set[str] = set()
        for file in weight_files(policy.source):
            with safe_open(file, "pt") as tensors:
                self.stored.update(tensors.keys())

    def as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """A weight of the stock model as the source holds it: one tensor, several if fused, none if tied to another."""
        found = {}
        for spellings, value in _spellings(self.policy.family, self.policy.model, name, tensor):
            if match := next((spelling for spelling in spellings if spelling in self.stored), None):
                found[match] = value
        return found

    @cached_property
    def trained(self) -> dict[str, Tensor]:
        """The trained weights by a lasting name: that of the source, and for an adapter its layer's with `.lora_A`."""
        model = self.policy.model
        named: dict[Tensor, str] = {}
        lost: dict[Tensor, str] = {}
        for name, weight in model.named_parameters(remove_duplicate=False):
            if not weight.requires_grad or weight in named:
                continue
            layer, is_adapter, rest = name.partition(".lora_")
            base = model.get_submodule(layer).weight if is_adapter else weight
            stored = self.as_stored(f"{layer}.weight" if is_adapter else base_name(name), shape_only(base))
            if stored and is_adapter:
                half = rest.replace(".default", "").removesuffix(".weight")
                named[weight] = f"{min(stored).removesuffix('.weight')}.lora_{half}"
            elif stored:
                named[weight] = min(stored)
            else:
                lost[weight] = name
        if missing := [name for weight, name in lost.items() if weight not in named]:
            raise UserError(
                f"{missing[0]} has no counterpart in {self.policy.source}, so it could not be saved after training. "
                "Load the model in transformers and save_pretrained() it, then train from that folder."
            )
        head = {name: weight for name, weight in self.policy.named_parameters() if not name.startswith("model.")}
        return {name: weight for weight, name in named.items()} | head
