"""The device and the dtype that a run computes on."""

import os
from functools import cache

import torch

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.utils.console import warn

_FIRST_WITH_BFLOAT16 = 8  # Ampere's compute capability


def choose_hardware(settings: ModelConfig) -> tuple[torch.device, torch.dtype]:
    """Return this rank's device and the model's dtype. On a GPU, also choose the attention kernels of the process.

    It creates no CUDA context, so any rank may call it at any time.
    """
    device = _choose_device(settings.device)
    if device.type != "cuda":
        return device, torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    # From the H100 on, SDPA prefers cuDNN, which builds a plan for each new shape, and most prompts and clips have
    # one. The switch is global, so it also holds in the encoders and where checkpointing recomputes a layer.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device, _choose_gpu_dtype(device, settings.dtype)


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if (
        device.type == "cuda"
        and "LOCAL_RANK" in os.environ
        and (device.index is None or int(os.environ.get("WORLD_SIZE", 1)) > 1)
    ):
        if device.index is not None:
            raise UserError("Each rank takes a GPU of its own. Set model.device=cuda, and CUDA_VISIBLE_DEVICES.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise UserError(f"model.device is {device}, but torch sees {gpus} GPUs.")
    return device


def _choose_gpu_dtype(device: torch.device, name: str) -> torch.dtype:
    if name == "float32":
        return torch.float32
    # torch.cuda.is_bf16_supported counts emulation, and asks the current GPU, which may be another rank's.
    gpu = torch.cuda.get_device_properties(device.index or 0)
    if gpu.major >= _FIRST_WITH_BFLOAT16:
        return torch.bfloat16
    if name == "auto":  # not float16: Qwen's activations overflow it
        _warn_once(f"The {gpu.name} has no bfloat16, so model.dtype=auto computes in float32.", label="note")
        return torch.float32
    _warn_once(f"The {gpu.name} only emulates bfloat16, slowly and with no fused attention. Set model.dtype=auto.")
    return torch.bfloat16


_warn_once = cache(warn)
