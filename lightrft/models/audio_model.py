"""A frozen model of sound beside the policy: a codec, a speech recogniser or a speaker encoder."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import soxr
import torch
from transformers import AutoFeatureExtractor, logging

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.models.checkpoints.source import (
    download,
    load_weights,
    model_folder,
    read_config,
    settings_fingerprint,
    weight_files,
    weights_fingerprint,
)
from lightrft.models.runtime import Runtime
from lightrft.types import Media
from lightrft.utils.console import quiet_libraries

T = TypeVar("T")
_PICKLED = "pytorch_model.bin"
# A few buffers of the widest convolution: 64 channels at 24 kHz in a codec, and 512 at 3.2 kHz in wav2vec 2.0.
ACTIVATION_BYTES_PER_SECOND = 2**25


def batch_seconds(is_gpu: bool) -> float:
    """Return the most sound that a batch of several clips holds."""
    return 120.0 if is_gpu else 30.0


class AudioModel:
    """Holds the config at once, and from its first use on the weights, in float32 on the policy's device."""

    model_class: Any
    cache_bytes = 0.0  # the most that it keeps of its results, in host memory

    def __init__(self, path: str, policy: ModelConfig) -> None:
        quiet_libraries()
        self.path, self.policy, self.folder = path, policy, model_folder(path)

    @cached_property
    def config(self) -> Any:
        """The Hugging Face config."""
        config = read_config(self.folder)
        if hasattr(config, "mask_time_prob"):  # or wav2vec 2.0 wants a weight that only training has
            config.mask_time_prob = config.mask_feature_prob = 0.0
        return config

    @cached_property
    def extractor(self) -> Any:
        """The feature extractor."""
        try:
            return AutoFeatureExtractor.from_pretrained(self.folder)
        except (ImportError, OSError, ValueError) as error:  # the first names the package that it needs
            raise UserError(f"The feature extractor of {self.path} cannot be loaded: {error}") from None

    @cached_property
    def device(self) -> torch.device:
        """The policy's."""
        return Runtime.from_settings(self.policy).device

    @cached_property
    def model(self) -> Any:
        """The model with its weights."""
        with torch.random.fork_rng([]):  # a resumed run loads it at another step
            return self.load().to(self.device).eval().requires_grad_(False)

    @cached_property
    def pickled_weights(self) -> Path | None:
        """Its `pytorch_model.bin`, fetched if it is on the hub. None if it has none."""
        folder = self.folder if Path(self.path).expanduser().is_dir() else download(self.path, [_PICKLED], "model")
        return folder / _PICKLED if (folder / _PICKLED).is_file() else None

    @cached_property
    def weights_folder(self) -> Path:
        """The folder with its safetensors files, or else with the `pytorch_model.bin` that older models have alone."""
        try:
            return model_folder(self.path, weights=True)
        except UserError:
            if self.pickled_weights is None:
                raise
            return self.pickled_weights.parent

    def load(self) -> Any:
        """Read the weights into host memory."""
        folder, verbosity = self.weights_folder, logging.get_verbosity()
        logging.set_verbosity_error()  # it would list the weight that only training has. A missing one is an error
        try:
            return load_weights(self.model_class, folder, config=self.config, dtype=torch.float32, weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{folder / _PICKLED} holds more than tensors, so it is not loaded.") from None
        finally:
            logging.set_verbosity(verbosity)

    @cached_property
    def weight_bytes(self) -> int:
        """The bytes of its weights, counted without them."""
        with torch.device("meta"):
            return 4 * sum(weight.numel() for weight in self.model_class(self.config).parameters())

    @property
    def download_bytes(self) -> int:
        """The bytes of the weights that the hub's cache still lacks."""
        is_on_disk = any(self.folder.glob("*model*.safetensors")) or (self.folder / _PICKLED).is_file()
        return 0 if is_on_disk else self.weight_bytes

    @cached_property
    def fingerprint(self) -> str:
        """Identifies its weights and its settings."""
        if weight_files(self.weights_folder):
            weights = weights_fingerprint(self.weights_folder)
        else:
            with (self.weights_folder / _PICKLED).open("rb") as file:
                weights = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{weights}-{settings_fingerprint(self.folder)}"

    def resampled(self, clip: Media, shortest: float = 0.0) -> np.ndarray:
        """Return a clip's samples at this model's rate, with silence after them up to `shortest` seconds."""
        rate = self.extractor.sampling_rate
        waveform = clip.data if clip.rate == rate else soxr.resample(clip.data, clip.rate, rate)
        return np.pad(waveform, (0, max(0, int(shortest * rate) - len(waveform))))

    @torch.no_grad()
    def in_batches(
        self, run: Callable[[list[np.ndarray]], Iterable[T]], items: Sequence[np.ndarray], seconds: Sequence[float]
    ) -> list[T]:
        """Call `run` on batches of items that last equally long, and return its results in the items' order.

        Padding would change what most of these models give, and so make a reward depend on the rest of its batch.
        """
        alike: dict[float, list[int]] = {}
        for index, length in enumerate(seconds):
            alike.setdefault(length, []).append(index)
        results: dict[int, T] = {}
        for length, indices in alike.items():
            size = max(1, int(batch_seconds(self.device.type != "cpu") / length))
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                results.update(zip(batch, run([items[index] for index in batch]), strict=True))
        return [results[index] for index in range(len(items))]
