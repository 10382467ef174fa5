"""Whisper's log-mel features, computed for a clip's own length instead of 30 or 300 s."""

from typing import Any

from lightrft.errors import UserError
from lightrft.types import Media

# The convolutions see two frames past a clip's end, and the last window must not reflect the clip back into them.
_SPARE_FRAMES = 4


def token_count(frames: int) -> int:
    """Count the audio tokens of `frames` mel frames: a stride-2 convolution, then a pooling of pairs."""
    return (frames + 1) // 2 // 2


def mel_options(extractor: Any, clips: list[Media]) -> dict[str, Any]:
    """Return options under which `extractor` gives exactly the first frames of its fully padded output."""
    frames = [-(-len(clip.data) // extractor.hop_length) for clip in clips]
    for clip, count in zip(clips, frames, strict=True):
        if token_count(count) == 0:
            raise UserError(
                f"{clip.source}: the clip lasts {1000 * len(clip.data) / clip.rate:.1f} ms, which gives no token. "
                f"It must be longer than {2000 * extractor.hop_length / clip.rate:g} ms"
            )
    padded = min((max(frames) + _SPARE_FRAMES) * extractor.hop_length, extractor.n_samples)
    return {"sampling_rate": extractor.sampling_rate, "max_length": padded, "return_attention_mask": True}
