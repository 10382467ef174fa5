"""Mixed into vLLM's workers, so that `collective_rpc` can call these methods."""

import base64
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, load_file
from torch import Tensor
from vllm.lora.utils import parse_fine_tuned_lora_name

from lightrft.rollout.adapter import tensor_name
from lightrft.rollout.vllm.setup import SCRATCH_VARIABLE, write_adapter


class WeightLoader:
    """Loads weights a bucket at a time, where vLLM's `reload_weights` wants them all, and checks LoRA adapters."""

    model_runner: Any
    rank: int

    @torch.no_grad()
    def load_bucket(self, tensors: dict[str, Tensor] | None = None, file: str = "", content: str = "") -> None:
        """Load weights from tensors, a safetensors file, or the base64 of one. A name that vLLM ignores is an error."""
        model = self.model_runner.get_model()
        for name, value in (tensors or (load_file(file) if file else load(base64.b64decode(content)))).items():
            loaded = model.load_weights([(name, value)])
            if loaded is not None and not loaded and not name.endswith("lm_head.weight"):  # a tied head has none
                raise KeyError(f"vLLM's model has no weight named {name}")

    def adaptable_layers(self, layers: list[str], lora_rank: int) -> list[str]:
        """Return those of `layers` to which this engine would apply a LoRA adapter of that rank."""
        model, settings = self.model_runner.get_model(), self.model_runner.lora_config
        if settings is None or lora_rank > settings.max_lora_rank:
            return []
        manager, mapper = model.lora_manager, getattr(model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()
        # A fused layer, such as qkv_proj, takes its adapters under the names of its parts.
        wrapped = {part for name in manager.modules for part in manager.packed_modules.get(name, [name])}
        return [name for name in layers if parse_fine_tuned_lora_name(tensor_name(name, "A"), mapper)[0] in wrapped]

    def store_adapter(self, content: str) -> str | None:
        """Write an adapter, the base64 of a safetensors file, on the server's disk. Returns its folder."""
        if self.rank:  # the other workers read the first one's
            return None
        return str(write_adapter(load(base64.b64decode(content)), Path(os.environ[SCRATCH_VARIABLE])))

    def check_adapters(self) -> None:
        """Raise if a loaded adapter has a layer that the model lacks. vLLM itself checks only how names end."""
        manager = self.model_runner.get_model().lora_manager
        for adapter in manager.list_adapters().values():
            if ignored := adapter.loras.keys() - manager.modules.keys():
                raise KeyError(f"vLLM would ignore the adapter's layer {min(ignored)}")
