"""The device and the dtype that a run computes on."""

import os

import torch

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError


def choose_hardware(settings: ModelConfig) -> tuple[torch.device, torch.dtype]:
    gpus = torch.cuda.device_count()
    device = torch.device(("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device)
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
    halved = device.type == "cuda" if settings.dtype == "auto" else settings.dtype == "bfloat16"
    return device, torch.bfloat16 if halved else torch.float32
