"""vLLM's Qwen2.5-Omni for videos with sound.

Its own gives them other positions than transformers does, and its token endpoint cannot ask for the sound.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from vllm.model_executor.models import qwen2_5_omni_thinker as vllm_omni
from vllm.multimodal import MULTIMODAL_REGISTRY

from lightrft.models.families.qwen_omni import omni_positions


class Processor(vllm_omni.Qwen2_5OmniThinkerMultiModalProcessor):
    """Treats the audio of a request that has a video as that video's sound."""

    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        """Process a request, with `use_audio_in_video` if it has both."""
        counts = inputs.mm_data_items.get_all_counts()
        if counts.get("video") and counts.get("audio"):
            options = {**inputs.hf_processor_mm_kwargs, "use_audio_in_video": True}
            inputs = replace(inputs, hf_processor_mm_kwargs=options)
        return super().apply(inputs, timing_ctx)


@MULTIMODAL_REGISTRY.register_processor(
    Processor,
    info=vllm_omni.Qwen2_5OmniThinkerProcessingInfo,
    dummy_inputs=vllm_omni.Qwen2_5OmniThinkerDummyInputsBuilder,
)
class Thinker(vllm_omni.Qwen2_5OmniThinkerForConditionalGeneration):
    """vLLM's thinker, with transformers' positions for a video with sound."""

    @cached_property
    def _skeleton(self) -> Any:
        with torch.device("meta"):  # positions need the model's code, and none of its weights
            return transformers.Qwen2_5OmniThinkerForConditionalGeneration(self.config)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """Return M-RoPE positions [3, tokens], and the offset of the tokens that follow."""
        items = [feature.data for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset)]

        def stacked(name: str) -> Tensor | None:
            tensors = [item[name].data.cpu() for item in items if name in item]
            return torch.stack(tensors) if tensors else None

        sound = stacked("use_audio_in_video")
        if sound is None or not sound.any():
            return super().get_mrope_input_positions(input_tokens, mm_features)
        inputs = {name: stacked(name) for name in ("image_grid_thw", "video_grid_thw")}
        inputs["video_second_per_grid"] = stacked("second_per_grid_ts")
        ids, frames = torch.tensor([input_tokens], device="cpu"), stacked("audio_feature_lengths")
        positions = omni_positions(self._skeleton, ids, inputs | {"use_audio_in_video": True}, frames)[:, 0]
        return positions, int(positions.max()) + 1 - len(input_tokens)
