"""Lets `vllm serve` read the frames that the trainer chose. Its own loaders would choose again, or lose their rate."""

from typing import Any

import numpy as np
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

from lightrft.rollout.server.media import from_bytes
from lightrft.rollout.vllm.setup import vllm_video_metadata


@VIDEO_LOADER_REGISTRY.register("lightrft")
class ChosenFrames(VideoLoader):
    """vLLM's loader for the videos that `to_uri` encodes."""

    @classmethod
    def load_bytes(cls, data: bytes, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the frames [frames, height, width, 3] and their metadata."""
        video = from_bytes("video", data)
        return video.data, vllm_video_metadata(video)


@MEDIA_CONNECTOR_REGISTRY.register("lightrft")
class Connector(MediaConnector):
    """Selects `ChosenFrames`. The token endpoint does not pass on `--media-io-kwargs`, which would otherwise do so."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"media_io_kwargs": {"video": {"video_backend": "lightrft"}}})
