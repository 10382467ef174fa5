"""Neural audio codecs: from a waveform to codes [frames, slots], and back."""

import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError, require_extra
from lightrft.models.audio_model import AudioModel
from lightrft.models.checkpoints.source import model_folder, read_json
from lightrft.utils.cache import digest, private_folder
from lightrft.utils.files import replacing


class Codec(AudioModel):
    """Turns a clip into frames of `slots` codes each, and frames into a clip."""

    slots = 1
    codebook_size: int
    input_rate: int
    output_rate: int
    frame_rate: float

    @property
    def token_rate(self) -> float:
        """The codes in a second of sound."""
        return self.slots * self.frame_rate

    @torch.no_grad()
    def encode(self, waveform: np.ndarray) -> np.ndarray:
        """Samples at `input_rate` -> codes [frames, slots]. The cache folder keeps them, so a clip is encoded once."""
        name = f"{digest(self.fingerprint, self.slots, waveform):016x}.npz"
        # A damaged file fails the zip's checksum, or in any of the many ways of a parser.
        with suppress(Exception), (private_folder("codes") / name).open("rb") as file, np.load(file) as stored:
            return np.asarray(stored["codes"])
        codes = self._encode(waveform).cpu().numpy()
        with suppress(OSError), replacing(private_folder("codes") / name) as out:  # without a cache it is only slower
            np.savez(out, codes=codes)
        return codes

    def decode(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        """Each clip's codes [frames, slots] -> its samples at `output_rate`."""

        def run(batch: list[np.ndarray]) -> np.ndarray:
            return self._decode(torch.from_numpy(np.stack(batch)).to(self.device))[:, 0].cpu().numpy()

        return self.in_batches(run, clips, [len(codes) / self.frame_rate for codes in clips])

    def _encode(self, waveform: np.ndarray) -> Tensor:
        inputs = self.extractor(waveform, sampling_rate=self.input_rate, return_tensors="pt").to(self.device)
        codes: Tensor = self.model.encode(**inputs).audio_codes[0].T
        return codes

    def _decode(self, codes: Tensor) -> Tensor:
        """[clips, frames, slots] -> [clips, 1, samples]."""
        samples: Tensor = self.model.decode(audio_codes=codes.transpose(1, 2)).audio_values
        return samples


class XCodec2(Codec):
    """X-Codec 2 and NeuCodec, which have one codebook."""

    def __init__(self, path: str, policy: ModelConfig) -> None:
        super().__init__(path, policy)
        config = self.config
        self.model_class = transformers.MODEL_MAPPING[type(config)]
        self.codebook_size = math.prod(config.quantization_levels)
        self.input_rate = getattr(config, "input_sampling_rate", None) or config.sampling_rate
        self.output_rate = getattr(config, "output_sampling_rate", self.input_rate)
        self.frame_rate = self.output_rate / config.hop_length


class Mimi(Codec):
    """Mimi, with a slot for each of its first few codebooks."""

    def __init__(self, path: str, policy: ModelConfig, codebooks: int | None) -> None:
        super().__init__(path, policy)
        config, self.model_class = self.config, transformers.MimiModel
        self.slots = min(8, config.num_quantizers) if codebooks is None else codebooks
        if type(self.slots) is not int or not config.num_semantic_quantizers <= self.slots <= config.num_quantizers:
            raise UserError(f"{path} has {config.num_quantizers} codebooks, so {codebooks!r} cannot be used.")
        self.codebook_size, self.frame_rate = config.codebook_size, config.frame_rate
        self.input_rate = self.output_rate = config.sampling_rate

    def _encode(self, waveform: np.ndarray) -> Tensor:
        samples = torch.from_numpy(waveform).to(self.device)[None, None]
        codes: Tensor = self.model.encode(samples, num_quantizers=self.slots).audio_codes[0].T
        return codes


class Snac(Codec):
    """SNAC at 24 kHz. A frame has 1, 2 and 4 codes of its three levels, which Orpheus writes depth first."""

    slots = 7
    _SLOTS_OF_LEVELS = ([0], [1, 4], [2, 3, 5, 6])

    def __init__(self, path: str, policy: ModelConfig) -> None:
        require_extra("snac")
        super().__init__(path, policy)
        config = read_json(self.folder / "config.json")
        if config["vq_strides"] != [4, 2, 1]:
            raise UserError(f"{path} is no SNAC with three levels, such as hubertsiuzdak/snac_24khz.")
        self.codebook_size = config["codebook_size"]
        self.input_rate = self.output_rate = config["sampling_rate"]
        self.frame_rate = self.input_rate / (4 * math.prod(config["encoder_rates"]))

    @property
    def _weights(self) -> Path:
        if self.pickled_weights is None:
            raise UserError(f"{self.path} has no pytorch_model.bin.")
        return self.pickled_weights

    def load(self) -> Any:
        from snac import SNAC

        model = SNAC.from_config(self.folder / "config.json")
        model.load_state_dict(torch.load(self._weights, map_location="cpu", weights_only=True))
        return model

    @cached_property
    def weight_bytes(self) -> int:
        """Its file is small, and so is fetched at once."""
        return self._weights.stat().st_size

    @property
    def download_bytes(self) -> int:
        return 0

    @cached_property
    def fingerprint(self) -> str:
        return f"{digest(self._weights.read_bytes(), (self.folder / 'config.json').read_bytes()):016x}"

    def _encode(self, waveform: np.ndarray) -> Tensor:
        levels = self.model.encode(torch.from_numpy(waveform).to(self.device)[None, None])  # each [1, codes]
        codes: Tensor = levels[0].new_empty(levels[0].shape[1], self.slots)
        for slots, level in zip(self._SLOTS_OF_LEVELS, levels, strict=True):
            codes[:, slots] = level.view(-1, len(slots))
        return codes

    def _decode(self, codes: Tensor) -> Tensor:
        """Its decoder adds noise. Each clip gets the same, so that equal codes get equal rewards."""
        model, clips = self.model, []
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            for clip in codes.split(1):
                torch.manual_seed(0)
                clips.append(model.decode([clip[..., slots].flatten(1) for slots in self._SLOTS_OF_LEVELS]))
        return torch.cat(clips)


def open_codec(path: str, policy: ModelConfig, codebooks: int | None = None) -> Codec:
    """Read a codec's config, without its weights. `codebooks` is how many of Mimi's are used."""
    config = read_json(model_folder(path) / "config.json")
    kind = config.get("model_type", "snac" if "vq_strides" in config else None)
    if kind == "mimi":
        return Mimi(path, policy, codebooks)
    if kind not in ("xcodec2", "neucodec", "snac"):
        raise UserError(f"{path} is no codec that is supported. Choose Mimi, X-Codec 2, NeuCodec or SNAC.")
    if codebooks is not None:
        raise UserError(f"The number of codebooks of {path} is fixed. Only Mimi's can be chosen.")
    return Snac(path, policy) if kind == "snac" else XCodec2(path, policy)
