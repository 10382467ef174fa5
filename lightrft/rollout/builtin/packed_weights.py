"""A second copy of the decoder's weights, by which a CPU decodes faster: in oneDNN's layout, and with LoRA merged."""

import torch

from lightrft.models.kernels.linear import FastLinear
from lightrft.models.lora.layer import LoraLinear
from lightrft.models.policy import Policy

# Packing takes about as long as this many decode steps save. So a rollout packs only once it has run as many, and if
# it may run as many more.
STEPS_TO_REPAY = 16


class PackedWeights:
    """The copy for one rollout. Only float32 layers that multiply through oneDNN have one."""

    def __init__(self, policy: Policy) -> None:
        modules = list(policy.family.decoder(policy.model).modules())
        if policy.speech_ids is None:  # speech multiplies by only some of the head's rows
            modules += policy.head.modules()
        self.adapters = {layer.base_layer: layer for layer in modules if isinstance(layer, LoraLinear)}
        self.layers = [layer for layer in modules if isinstance(layer, FastLinear) and layer.kernel == "onednn"]
        self.bytes = sum(layer.weight.nbytes for layer in self.layers)
        self.is_packed = False

    @torch.no_grad()
    def pack(self) -> None:
        """Copy the weights as they are now. The engine's passes use the copy until `release`."""
        self.is_packed = True
        for layer in self.layers:
            layer.pack(self.adapters[layer].merged_weight() if layer in self.adapters else layer.weight)

    def release(self) -> None:
        """Free the copy."""
        self.is_packed = False
        for layer in self.layers:
            layer.packed = None
