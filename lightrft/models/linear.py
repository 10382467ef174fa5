"""bfloat16 linear layers for a CPU without bfloat16 instructions, where torch's own are 6 to 400 times slower."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK_WEIGHTS = 2**22  # that are in float32 at once


def lacks_bfloat16_products(device: torch.device) -> bool:
    """Whether `device` is a CPU on which oneDNN cannot multiply bfloat16 matrices."""
    if device.type != "cpu":
        return False
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def upcast_linear_layers(model: nn.Module) -> None:
    """Make the model's linear layers multiply in float32. Their weights, inputs and outputs stay in bfloat16."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = UpcastLinear


class UpcastLinear(nn.Linear):
    """Accumulates in float32 and rounds once, as a GPU's bfloat16 product does."""

    def forward(self, input: Tensor) -> Tensor:
        """[..., in features] -> [..., out features]"""
        output: Tensor = _UpcastProduct.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return output.view(*input.shape[:-1], self.out_features)


class _UpcastProduct(torch.autograd.Function):
    """Upcasts a block of the weight at a time, so that autograd saves no float32 copy of it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        wide_rows, output = rows.float(), rows.new_empty(len(rows), len(weight))
        for block in _blocks(weight):
            output[:, block] = F.linear(wide_rows, weight[block].float(), None if bias is None else bias[block].float())
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), of_output = context.saved_tensors, gradients[0]
        of_rows = of_weight = of_bias = None
        if context.needs_input_grad[0]:
            of_rows = of_output.new_zeros(len(of_output), weight.shape[1], dtype=torch.float32)
            for block in _blocks(weight):
                of_rows.addmm_(of_output[:, block].float(), weight[block].float())
        if context.needs_input_grad[1]:
            wide_rows, of_weight = rows.float(), torch.empty_like(weight)
            for block in _blocks(weight):
                of_weight[block] = of_output[:, block].float().T @ wide_rows
        if context.needs_input_grad[2]:
            of_bias = of_output.sum(0)
        return of_rows, of_weight, of_bias


def _blocks(weight: Tensor) -> list[slice]:
    size = max(1, _BLOCK_WEIGHTS // weight.shape[1])
    return [slice(start, start + size) for start in range(0, len(weight), size)]
