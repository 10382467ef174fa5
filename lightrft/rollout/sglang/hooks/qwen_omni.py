"""Qwen2.5-Omni's thinker, which SGLang lacks."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.models.qwen2_5_vl import Qwen2_5_VLForConditionalGeneration
from torch import Tensor
from transformers.models.qwen2_5_omni.configuration_qwen2_5_omni import Qwen2_5OmniAudioEncoderConfig
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder

_UNFUSED = re.compile(r"(visual\..*\.attn)\.([qkv])\.(weight|bias)")


class Qwen2_5OmniThinkerForConditionalGeneration(Qwen2_5_VLForConditionalGeneration):
    """SGLang's Qwen2.5-VL with transformers' audio tower."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        self.audio_tower = Qwen2_5OmniAudioEncoder(Qwen2_5OmniAudioEncoderConfig(**config.audio_tower))

    def get_audio_feature(self, items: list[Any]) -> Tensor:
        """Encode and project the clips -> [audio tokens, hidden]."""
        mels = [item.feature.to(self.audio_tower.device, self.audio_tower.dtype) for item in items]  # [bins, frames]
        frames = torch.tensor([mel.shape[1] for mel in mels], device=self.audio_tower.device)
        rows: Tensor = self.audio_tower(torch.cat(mels, 1), feature_lens=frames).last_hidden_state
        return rows

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Load the thinker's weights, fusing the vision tower's q, k and v. Skip the talker and the vocoder."""
        parameters = dict(self.named_parameters())
        for stored, value in weights:
            name = stored.removeprefix("thinker.")
            if name.startswith("audio_tower."):
                parameters[name].data.copy_(value)
            elif part := _UNFUSED.fullmatch(name):
                fused = parameters[f"{part[1]}.qkv_proj.{part[3]}"]
                fused.weight_loader(fused, value, part[2])
            elif not name.startswith(("talker.", "token2wav.")):
                super().load_weights([(name, value)])


EntryClass = Qwen2_5OmniThinkerForConditionalGeneration
