"""A linear layer for CPUs, on which torch's own kernel is often not the fastest."""

import os
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightrft.models.runtime import Runtime, has_avx512, prefers_onednn

Kernel = Literal["torch", "upcast", "onednn"]
# For these numbers of rows, torch's own kernel with the weight on the left is the fastest.
# On the CPUs that take oneDNN, it uses one thread for a single row.
_DECODE_ROWS: dict[Kernel, range] = {"torch": range(1, 65), "upcast": range(1, 5), "onednn": range(2, 5)}
_BLOCK_WEIGHTS = 2**22  # how many are held in float32 at once
_FEW_ROWS = 64  # from two up to this many, oneDNN is faster with the weight on the left
_PACKED_ROWS = 16  # the number of rows for which oneDNN chooses its layout
ONEDNN_WEIGHTS = 2**16  # in a smaller layer, the overhead of oneDNN's call outweighs its gain


def lacks_bfloat16_products(device: torch.device) -> bool:
    """Whether `device` is a CPU on which oneDNN cannot multiply bfloat16 matrices."""
    if device.type != "cpu":
        return False
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class FastLinear(nn.Linear):
    """A CPU's linear layer, which picks its kernel by the number of rows.

    `kernel` is for many rows. "upcast" multiplies bfloat16 in float32 and rounds once, as a GPU does: without bfloat16
    instructions, torch's own products are 6 to 400 times slower. "onednn" multiplies float32 through oneDNN, not MKL.
    """

    def __init__(self, stock: nn.Linear, kernel: Kernel) -> None:
        super().__init__(stock.in_features, stock.out_features, bias=False, device="meta")
        self.weight, self.bias, self.kernel = stock.weight, stock.bias, kernel
        self.packed: Tensor | None = None

    def pack(self, weight: Tensor) -> None:
        """Until `packed` is cleared, multiply in inference mode by a copy of `weight` in oneDNN's own layout.

        A few rows then run at nearly the speed of memory.
        """
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_ROWS)

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in features] to [..., out features]."""
        weight, bias = self.weight, self.bias
        # Only the engine runs in inference mode. The reference and the policy must round alike, with a gradient or not.
        if torch.is_inference_mode_enabled():
            if self.packed is not None and input.numel():
                output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.packed, bias, "none", [], "")
                return output
            rows = input.reshape(-1, self.in_features)
            if len(rows) in _DECODE_ROWS[self.kernel]:
                output = (weight @ rows.T).T.contiguous()
                output = output if bias is None else output.add_(bias)
                return output.view(*input.shape[:-1], self.out_features)
            if self.kernel == "onednn" and len(rows):
                return onednn_linear(rows, weight, bias).view(*input.shape[:-1], self.out_features)
        return _differentiable_linear(input, weight, bias, self.kernel)


class LinearSlice(nn.Module):
    """Computes `layer(input)[..., features]` at the cost of those features alone. Build one for each pass.

    Slices of one slice share its gradient, so that of the whole weight is made only once.
    """

    def __init__(self, layer: Any, features: slice) -> None:
        super().__init__()
        self.layer = layer  # its parameters say whether this one trains
        self.kernel: Kernel = getattr(layer, "kernel", "torch")
        self.weight: Tensor = layer.weight[features]
        self.bias: Tensor | None = None if layer.bias is None else layer.bias[features]

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in features] to [..., features]."""
        return _differentiable_linear(input, self.weight, self.bias, self.kernel)


def _differentiable_linear(input: Tensor, weight: Tensor, bias: Tensor | None, kernel: Kernel) -> Tensor:
    if kernel == "upcast":
        output: Tensor = _UpcastProduct.apply(input.reshape(-1, weight.shape[1]), weight, bias)
        return output.view(*input.shape[:-1], len(weight))
    if kernel == "onednn" and input.numel():  # oneDNN refuses an empty matrix
        output = _OneDnnProduct.apply(input, weight, bias)
        return output
    return F.linear(input, weight, bias)


def choose_kernel(layer: nn.Linear, runtime: Runtime) -> Kernel:
    """Return the CPU kernel that multiplies many rows by this layer fastest."""
    if runtime.dtype == torch.bfloat16:
        return "upcast" if lacks_bfloat16_products(runtime.device) else "torch"
    if not prefers_onednn() or layer.weight.numel() < ONEDNN_WEIGHTS:
        return "torch"
    # oneDNN and torch each keep a kernel for every shape. Their default of 1,024 holds about 190 MiB, and few recur.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    return "onednn"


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


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in float32 through oneDNN, without a gradient."""
    product = torch.ops.mkldnn._linear_pointwise
    if inputs.ndim == 2 and 1 < len(inputs) <= _FEW_ROWS and weight.is_contiguous():
        output: Tensor = product(weight, inputs.contiguous(), None, "none", [], "").T
        output = output.clone(memory_format=torch.contiguous_format)
        return output if bias is None else output.add_(bias)
    output = product(inputs, weight, bias, "none", [], "")
    return output.detach()  # it may be a view, which autograd lets nobody change in place


class _OneDnnProduct(torch.autograd.Function):
    """oneDNN's product has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), grad_output = ctx.saved_tensors, gradients[0]
        linear = onednn_linear if has_avx512() else F.linear  # with AVX2, MKL is as fast on transposed matrices
        grad_rows = grad_output.reshape(-1, len(weight))
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_inputs = linear(grad_output, weight.T)
        if ctx.needs_input_grad[1]:
            columns, grad_weight = inputs.reshape(-1, weight.shape[1]).T, torch.empty_like(weight)
            for block in _blocks(weight):  # oneDNN copies a transposed left side, which for the head is all the logits
                grad_weight[block] = linear(grad_rows[:, block].T, columns)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_rows.sum(0)
        return grad_inputs, grad_weight, grad_bias


def _blocks(weight: Tensor) -> list[slice]:
    size = max(1, _BLOCK_WEIGHTS // weight.shape[1])
    return [slice(start, start + size) for start in range(0, len(weight), size)]
