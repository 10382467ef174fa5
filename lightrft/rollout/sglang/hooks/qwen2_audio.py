"""SGLang's Qwen2-Audio lets a clip under 30 s attend to its padding, so it differs from the trainer's policy."""

from typing import Any

import torch
from sglang.srt.models import qwen2_audio
from torch import Tensor

from lightrft.models.families.qwen2_audio import encode_clip


class Qwen2AudioForConditionalGeneration(qwen2_audio.Qwen2AudioForConditionalGeneration):
    """SGLang's Qwen2-Audio with the trainer's unpadded encoder."""

    def get_audio_feature(self, items: list[Any]) -> Tensor:
        """Encode and project the clips -> [audio tokens, hidden]."""
        features = torch.cat([encode_clip(self.audio_tower, item.feature, int(item.frames)) for item in items])
        rows: Tensor = self.multi_modal_projector(features)
        return rows


EntryClass = Qwen2AudioForConditionalGeneration
