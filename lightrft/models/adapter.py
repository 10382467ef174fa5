"""A LoRA adapter as PEFT saves it. PEFT itself passes over tensors whose names it does not find."""

from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lightrft.errors import UserError
from lightrft.models.names import DiskNames
from lightrft.models.network import Network
from lightrft.models.shards import shape_only
from lightrft.models.source import model_folder

_PREFIX = "base_model.model."
_REMEDY = "Merge it into its model with PEFT, and name that folder instead."


def read_adapter(folder: Path) -> Any:
    """Its config, whose `base_model_name_or_path` can be loaded."""
    import peft

    try:
        settings = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"PEFT cannot read {folder / 'adapter_config.json'}: {error}") from None
    if settings.peft_type != "LORA" or settings.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise UserError(f"{folder} is not a LoRA adapter for generating text. {_REMEDY}")
    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise UserError(f"{folder} has no adapter_model.safetensors.")
    try:
        model_folder(settings.base_model_name_or_path or "./(none)")
    except UserError as error:
        raise UserError(f"{error} Mend base_model_name_or_path in {folder / 'adapter_config.json'}.") from None
    return settings


def merge_adapter(network: Network, folder: Path) -> None:
    """Add it to the weights, and mark those that change as trained, so that an engine is sent them."""
    import peft

    model, settings, layers = network.model, read_adapter(folder), _layers_by_spelling(network)

    def placed(name: str) -> tuple[str, str]:
        """The layer that a tensor belongs to, as this release of transformers calls it, and the rest of its name."""
        parts = name.removeprefix(_PREFIX).split(".")
        for end in range(len(parts) - 1, 0, -1):
            if layer := layers.get(".".join(parts[:end])):
                return layer, ".".join(parts[end:])
        raise UserError(f"{folder} holds {name}, which has no place in {network.source}. {_REMEDY}")

    try:
        tensors = {placed(name): own for name, own in peft.load_peft_weights(str(folder), "cpu").items()}
        changed = {layer for layer, _ in tensors}
        uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        if tied := [layer for layer in changed if uses[model.get_submodule(layer).weight] > 1]:
            raise UserError(f"{folder} changes {min(tied)}, whose weight another layer shares. {_REMEDY}")
        settings.target_modules = {layer for layer, rest in tensors if rest.startswith("lora_")}
        settings.task_type = settings.modules_to_save = settings.layers_to_transform = settings.layers_pattern = None
        for key in ("rank_pattern", "alpha_pattern"):
            setattr(settings, key, {layers.get(name, name): own for name, own in getattr(settings, key).items()})
        wrapped = peft.PeftModel(model, settings)
        named = {f"{_PREFIX}{layer}.{rest}": own for (layer, rest), own in tensors.items()}
        report = peft.set_peft_model_state_dict(wrapped, named)
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise UserError(f"{folder} cannot be loaded into {network.source}: {error!s:.400}") from None
    if odd := [*report.unexpected_keys, *(name for name in report.missing_keys if ".lora_" in name)]:
        raise UserError(f"{folder} does not fit its own config: only one of them has {odd[0]}.")
    wrapped.merge_and_unload().requires_grad_(False)
    for layer in changed:
        model.get_submodule(layer).requires_grad_(True)


def _layers_by_spelling(network: Network) -> dict[str, str]:
    """An adapter has the names in memory of the release that trained it. Older ones' are those on disk."""
    names, family, layers = DiskNames(network), network.family, {}
    for name, weight in network.model.named_parameters(remove_duplicate=False):
        if name.endswith(".weight"):
            known = [*names.as_stored(name, shape_only(weight)), name]
            # The engines keep the published names, which some releases do not write back.
            others = [other for own in known for other in (family.engine_name(own), *family.other_spellings(own))]
            for spelling in (*others, *known):
                layers[spelling.removesuffix(".weight")] = name.removesuffix(".weight")
    return layers
