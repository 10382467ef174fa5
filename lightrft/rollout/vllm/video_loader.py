"""Lets `vllm serve` read the frames that the trainer chose. Its own loaders would choose again, or lose their rate."""

from typing import Any

import numpy as np
from vllm.multimodal.media.connector import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader

from lightrft.rollout.server.media import from_bytes
from lightrft.rollout.vllm.setup import video_facts


@VIDEO_LOADER_REGISTRY.register("lightrft")
class ChosenFrames(VideoLoader):
    @classmethod
    def load_bytes(cls, data: bytes, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        video = from_bytes("video", data)
        return video.data, video_facts(video)


@MEDIA_CONNECTOR_REGISTRY.register("lightrft")
class Connector(MediaConnector):
    """The token endpoint does not pass on `--media-io-kwargs`, which would otherwise choose the loader."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"media_io_kwargs": {"video": {"video_backend": "lightrft"}}})
