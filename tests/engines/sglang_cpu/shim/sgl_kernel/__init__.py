"""Test-only stand-in for sglang-kernel on a CPU without AMX. Put its parent folder on PYTHONPATH."""

import torch


def __getattr__(name):  # `from sgl_kernel import x` succeeds; calling x raises
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} was called under the CPU test shim")

    return missing


_lib = torch.library.Library("sgl_kernel", "FRAGMENT")
# Looked up (never called) when the Qwen-VL processor imports models/qwen3_5.py.
for _op in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
):
    _lib.define(f"{_op}() -> ()")


def _murmur(seed, positions, cols):  # only needed for sampling_seed
    import numpy as np

    def u(x):
        return (x.long() & 0xFFFFFFFF).numpy().astype(np.uint32)

    def rotl(x, r):
        return (x << r) | (x >> (32 - r))

    seed, h = seed.long()[:, None], np.zeros((1, 1), np.uint32)
    for k in (u(seed), u(seed >> 32), u(positions[:, None]), u(cols[None])):
        h = rotl(h ^ (rotl(k * 0xCC9E2D51, 15) * 0x1B873593), 13) * 5 + 0xE6546B64
    h ^= 16
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return torch.from_numpy(h ^ (h >> 16))


_lib.define("murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor cols) -> Tensor")
_lib.impl("murmur_hash32_cpu", _murmur, "CPU")

# release_memory_occupation calls torch.get_device_module().synchronize(); on a CUDA build of
# torch that is torch.cuda even without a GPU.
_get_device_module = torch.get_device_module
torch.get_device_module = lambda device=None: _get_device_module(device or "cpu")


def _unpinned(factory):
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


# Its LoRA layers keep their offsets in pinned memory, which only a GPU's driver provides.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
