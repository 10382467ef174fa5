"""Linear layers for decoding, where a few rows meet each weight and all else that a call does is overhead."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightrft.models.policy import Policy

_FEW_ROWS = 64


@contextmanager
def lean_layers(policy: Policy) -> Iterator[None]:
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
    if type(base) is not nn.Linear:
        return None
    if base is not layer:
        # Merging it would need a second copy of the weights, and in bfloat16 would round a small update away.
        adapter = layer.lora_A["default"].weight.T, layer.lora_B["default"].weight.T, layer.scaling["default"]
    return partial(_linear, base.weight, base.bias, adapter)


def _linear(weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None, given: Tensor) -> Tensor:
    rows = given.reshape(-1, given.shape[-1])
    if rows.is_cpu and len(rows) <= _FEW_ROWS:  # MKL is up to three times faster with the weight on the left
        output = (weight @ rows.T).T.contiguous()
        output = output if bias is None else output.add_(bias)
    else:
        output = nn.functional.linear(rows, weight, bias)
    if adapter:
        down, up, scale = adapter
        output.addmm_(rows @ down, up, alpha=scale)
    return output.view(*given.shape[:-1], -1)
