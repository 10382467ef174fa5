"""Makes SGLang refuse an adapter that it would apply only in part.

Left alone it drops a tensor whose layer it has not wrapped. Its --lora-strict-loading looks only at how a name ends,
and only at the first request, where the error ends the server.
"""

from typing import Any

import torch.nn.functional as F
from sglang.srt.lora.lora_manager import LoRAManager
from torch import Tensor

_FUSED_INTO = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED_INTO |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_load_unchecked = LoRAManager.load_lora_weights_from_tensors


def _load_checked(manager: Any, reference: Any, tensors: dict[str, Tensor]) -> None:
    wrapped = {_in_decoder(name) for layer in manager.lora_modules for name in layer}
    for name in tensors:
        module = _in_decoder(name).rpartition(".lora_")[0]
        block, _, layer = module.rpartition(".")
        if f"{block}.{_FUSED_INTO.get(layer, layer)}" not in wrapped:
            raise ValueError(f"SGLang would ignore the adapter's {name}")
    width = manager.base_hf_config.intermediate_size
    _load_unchecked(manager, reference, {name: _widened(name, tensor, width) for name, tensor in tensors.items()})


def _widened(name: str, tensor: Tensor, width: int) -> Tensor:
    """On a CPU, SGLang pads the MLP's width to a multiple of 32, but not the adapter's."""
    if name.endswith(("gate_proj.lora_B.weight", "up_proj.lora_B.weight")):  # [width, rank]
        return F.pad(tensor, (0, 0, 0, width - len(tensor)))
    if name.endswith("down_proj.lora_A.weight"):  # [rank, width]
        return F.pad(tensor, (0, width - tensor.shape[1]))
    return tensor


def _in_decoder(name: str) -> str:
    """From the layer's number on. What comes before differs between SGLang's modules and the checkpoint."""
    return name.rpartition("model.layers.")[2]


LoRAManager.load_lora_weights_from_tensors = _load_checked
