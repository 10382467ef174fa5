"""The memory that weights and optimiser will need, counted on a model that has shapes and no values."""

import torch
import transformers

from lightrft.algorithms.algorithm import Algorithm
from lightrft.config import Config
from lightrft.models.families.base import Family
from lightrft.models.hardware import choose_hardware
from lightrft.models.trainable import describe_trainable, select_trainable


def describe_memory(config: Config, family: Family, algorithm: Algorithm | None) -> str:
    model_class, size = getattr(transformers, family.model_class), choose_hardware(config.model)[1].itemsize
    with torch.device("meta"):
        model = getattr(model_class, "from_config", model_class)(family.config)
        select_trainable(family, model, config.model, config.train.seed)
    trained = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    # A float32 gradient and Adam's two moments, and a master copy beside a weight that is not float32.
    state = sum(trained.values()) * (12 if size == 4 else 16)
    needs = {"weights": size * sum(weight.numel() for weight in model.parameters()), "gradients and optimiser": state}
    if algorithm and algorithm.kl_coef:
        moves = algorithm.settings.kl.refresh_every
        needs["reference"] = size * sum(count for name, count in trained.items() if moves or ".lora_" not in name)
    if algorithm and algorithm.has_critic:
        needs["critic"] = size * sum(trained.values()) + state
    parts = ", ".join(f"{name} {count / 2**30:.2f}" for name, count in needs.items() if count)
    return (
        f"{describe_trainable(family, model)}\nMemory: {sum(needs.values()) / 2**30:.2f} GiB ({parts}), "
        "before any sharding. Activations, sampling and a reward model come on top."
    )
