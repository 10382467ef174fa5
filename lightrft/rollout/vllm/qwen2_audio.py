"""vLLM's Qwen2-Audio does not declare LoRA, although its decoder is a Qwen2, which supports it."""

from vllm.model_executor.models import qwen2_audio
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.module_mapping import MultiModelKeys


class Qwen2AudioWithLoRA(qwen2_audio.Qwen2AudioForConditionalGeneration, SupportsLoRA):
    """vLLM's Qwen2-Audio, declared to support LoRA."""

    def get_mm_mapping(self) -> MultiModelKeys:
        """The prefixes of the model's parts."""
        return MultiModelKeys.from_string_field(
            language_model="language_model", connector="multi_modal_projector", tower_model="audio_tower"
        )
