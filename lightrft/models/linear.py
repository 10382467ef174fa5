"""bfloat16 linear layers for a CPU without bfloat16 instructions, where torch's own are 6 to 400 times slower."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK_WEIGHTS = 2**22  # how many are held in float32 at once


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
    """A bfloat16 linear layer that accumulates in float32 and rounds once, as a GPU does."""

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in features] to [..., out features]."""
        output: Tensor = _UpcastProduct.apply(input.reshape(-1, self.in_features), self.weight, self.bias)
        return output.view(*input.shape[:-1], self.out_features)


class _UpcastProduct(torch.autograd.Function):
    """Upcasts a block of the weight at a time, so that autograd saves no float32 copy of it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        float_rows, output = rows.float(), rows.new_empty(len(rows), len(weight))
        for block in _blocks(weight):
            output[:, block] = F.linear(
                float_rows, weight[block].float(), None if bias is None else bias[block].float()
            )
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), grad_output = ctx.saved_tensors, gradients[0]
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = grad_output.new_zeros(len(grad_output), weight.shape[1], dtype=torch.float32)
            for block in _blocks(weight):
                grad_rows.addmm_(grad_output[:, block].float(), weight[block].float())
        if ctx.needs_input_grad[1]:
            float_rows, grad_weight = rows.float(), torch.empty_like(weight)
            for block in _blocks(weight):
                grad_weight[block] = grad_output[:, block].float().T @ float_rows
        if ctx.needs_input_grad[2]:
            grad_bias = grad_output.sum(0)
        return grad_rows, grad_weight, grad_bias


def _blocks(weight: Tensor) -> list[slice]:
    size = max(1, _BLOCK_WEIGHTS // weight.shape[1])
    return [slice(start, start + size) for start in range(0, len(weight), size)]
