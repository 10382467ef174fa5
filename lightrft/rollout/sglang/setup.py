"""The arguments and the environment of SGLang's server for a model."""

import json
from pathlib import Path
from typing import Any

from lightrft.config import Config
from lightrft.models.families.base import Family
from lightrft.models.hardware import choose_hardware
from lightrft.rollout.builtin import kv_bytes_per_token
from lightrft.rollout.model_copy import write_engine_model

MODEL_VARIABLE = "LIGHTRFT_SERVED_MODEL"
_HOOKS = "lightrft.rollout.sglang.hooks"
_ON_A_CPU = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "max_total_tokens": 16_384}
_SPARE_TOKENS = 8  # SGLang keeps a few places of its context for itself


def sglang_setup(
    family: Family, config: Config, longest: int | None, scratch: Path
) -> tuple[dict[str, Any], dict[str, str]]:
    (device, dtype), rollout = choose_hardware(config.model), config.rollout
    folder = write_engine_model(family, scratch / "model")
    arguments: dict[str, Any] = {
        "model_path": folder,
        "device": device.type,
        "base_gpu_id": device.index,
        "dtype": str(dtype).removeprefix("torch."),
        "context_length": longest and min(longest + _SPARE_TOKENS, family.context_length or 2**31),
        "tp_size": rollout.tensor_parallel,
        "mem_fraction_static": rollout.memory_share,
        "sampling_defaults": "openai",
        "skip_server_warmup": True,
        "log_level_http": "warning",
    }
    variables = {
        "SGLANG_EXTERNAL_MODEL_PACKAGE": _HOOKS,
        "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": _HOOKS,
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/store",  # or it listens on every interface
        MODEL_VARIABLE: config.model.model_dump_json(),
    }
    if device.type == "cpu":
        arguments |= _ON_A_CPU
        variables["SGLANG_USE_CPU_ENGINE"] = "1"
    elif dtype.itemsize == 4:  # its fused attention kernels take only half precision
        arguments |= {"attention_backend": "torch_native", "mm_attention_backend": "sdpa"}
    if rollout.kv_cache_gb:
        arguments["max_total_tokens"] = int(rollout.kv_cache_gb * 2**30 / kv_bytes_per_token(family.text_config, dtype))
    if family.hears_video:
        (folder / "config.json").write_text(json.dumps(_omni_as_qwen_vl(family)))
        variables["SGLANG_EXTERNAL_MM_MODEL_ARCH"] = family.model_class
    return {name: value for name, value in arguments.items() if value is not None} | rollout.engine_args, variables


def _omni_as_qwen_vl(family: Family) -> dict[str, Any]:
    """SGLang has no Qwen2.5-Omni. But its thinker is Qwen2.5-VL with an audio tower, which our hook adds."""
    thinker = family.config.to_dict()
    text, vision = ({**thinker[name], "model_type": None} for name in ("text_config", "vision_config"))
    return {
        "model_type": "qwen2_5_vl",
        "architectures": [family.model_class],
        "text_config": {key: value for key, value in text.items() if value is not None},
        "vision_config": {key: value for key, value in vision.items() if value is not None},
        "audio_tower": thinker["audio_config"],
        "tie_word_embeddings": False,
    }
