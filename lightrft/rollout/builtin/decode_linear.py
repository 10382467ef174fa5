"""Linear layers for decoding, where a few rows meet each weight and all else that a call does is overhead."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightrft.models.linear import UpcastLinear
from lightrft.models.policy import Policy
from lightrft.models.trainable import is_plain_lora

# Up to this many rows, a CPU multiplies faster with the weight on the left, and in its own dtype.
_FEW_ROWS = {nn.Linear: 64, UpcastLinear: 4}


@contextmanager
def decode_linear_layers(policy: Policy) -> Iterator[None]:
    """Within it the decoder and the head compute the same, from the weights as they are now, with no gradient."""
    layers = [*policy.family.decoder(policy.model).modules(), policy.head]
    replaced = {own: forward for own in layers if "forward" not in vars(own) and (forward := _lean(own))}
    for layer, forward in replaced.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in replaced:
            del layer.forward


def _lean(layer: Any) -> partial[Tensor] | None:
    base, adapter = getattr(layer, "base_layer", layer), None
    if type(base) not in _FEW_ROWS:
        return None
    if base is not layer:
        if not is_plain_lora(layer):
            return None
        # Merging it would need a second copy of the weights, and in bfloat16 would round a small update away.
        adapter = layer.lora_A["default"].weight.T, layer.lora_B["default"].weight.T, layer.scaling["default"]
    return partial(_linear, base, base.weight, base.bias, adapter)


def _linear(
    base: nn.Linear, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None, given: Tensor
) -> Tensor:
    rows = given.reshape(-1, given.shape[-1])
    if rows.is_cpu and len(rows) <= _FEW_ROWS[type(base)]:
        output = (weight @ rows.T).T.contiguous()
        output = output if bias is None else output.add_(bias)
    else:
        output = type(base).forward(base, rows)
    if adapter:
        down, up, scale = adapter
        output.addmm_(rows @ down, up, alpha=scale)
    return output.view(*given.shape[:-1], -1)
