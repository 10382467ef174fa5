"""What a run will compute, as far as memory goes: its networks, and its longest rows."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lightrft.config import Config
from lightrft.config.model import ModelConfig
from lightrft.data.check.report import ValidationReport
from lightrft.models.audio_model import AudioModel
from lightrft.models.families import load_family
from lightrft.models.families.base import Family
from lightrft.training.memory.shapes import ModelShape

_AUDIO_TOKENS_PER_SECOND = 25  # an audio encoder's 50 positions, pooled in pairs
_UNKNOWN_PROMPT_TOKENS = 512  # a guess for want of data.max_prompt_tokens, where the rows hold no prompts


@dataclass(frozen=True)
class Lengths:
    """The extremes of a data set, in tokens and bytes. A sampled completion counts as if it ran to `max_new_tokens`."""

    rows: int
    shortest_prompt: int
    prompt: int
    completion: int
    shortest_sample: int  # a prompt with one completion
    sample: int
    media: dict[str, int]  # the most placeholders in a prompt, for "audio" and "vision"
    mean_media: dict[str, float]
    encoder_tokens: int = 0  # of an encoder-decoder: the keys that a prompt has for cross-attention
    decoded_bytes: int = 0  # of the row with the most: its pictures, frames and clips before the processor shrinks them
    mean_decoded_bytes: float = 0.0
    picture_bytes: float = 0.0  # of the largest decoded picture
    seconds: float = 0.0  # of the row with the most audio

    @property
    def shared_keys(self) -> int:
        """The most keys in the KV cache that a group has in common."""
        return self.encoder_tokens or self.prompt

    @classmethod
    def of(cls, report: ValidationReport, config: Config, family: Family, is_sampled: bool) -> Self:
        """Read them from the check of the rows, so that no media is decoded again."""
        records = report.records
        prompts, completions = records["tokens"].astype(int), records["reply_tokens"].astype(int)
        audio = np.minimum(prompts, np.ceil(_AUDIO_TOKENS_PER_SECOND * records["seconds"]))
        if encoder_tokens := family.encoder_tokens:
            audio = np.ones(len(records))
        vision = (prompts - audio) * (records["image"] + records["video"] > 0)
        shortest = max(1, int(prompts.min()))
        if not prompts.any():  # the rows only start an interaction, so what the model reads is not known yet
            prompts = audio = vision = np.full(len(records), config.data.max_prompt_tokens or _UNKNOWN_PROMPT_TOKENS)
        samples, decoded, pictures = prompts + completions, records["decoded_bytes"], records["image"]
        return cls(
            rows=len(records),
            shortest_prompt=shortest,
            prompt=int(prompts.max()),
            completion=int(completions.max()),
            shortest_sample=shortest if is_sampled else int(samples.min()),
            sample=int(samples.max()),
            media={"audio": int(audio.max()), "vision": int(vision.max())},
            mean_media={"audio": float(audio.mean()), "vision": float(vision.mean())},
            encoder_tokens=encoder_tokens,
            decoded_bytes=int(decoded.max()),
            mean_decoded_bytes=float(decoded.mean()),
            picture_bytes=float((decoded / np.maximum(pictures, 1) * (pictures > 0)).max()),
            seconds=float(records["seconds"].max()),
        )


@dataclass
class Workload:
    """`command` is train, sft, dpo, reward-model or eval."""

    command: str
    family: Family
    train: Lengths | None
    eval: Lengths | None
    has_reference: bool = False
    has_critic: bool = False
    minibatches: int = 1
    samples_held_out: bool = False  # whether sft or dpo samples at its evaluations, as the other commands do
    max_turns: int | None = None  # of a sample, where each turn has a prompt of its own
    max_concurrent: int | None = None  # of such samples, on one rank
    speech_models: list[AudioModel] = field(default_factory=list)  # a codec, and those that listen for a reward
    _shapes: dict[str, ModelShape] = field(default_factory=dict)

    def shape(self, settings: ModelConfig) -> ModelShape:
        """The policy's, a reward model's or a teacher's. Each is built once: a 7B model's takes a second."""
        key = settings.model_dump_json(include={"path", "lora", "adapter", "train", "freeze_router"})
        if key not in self._shapes:
            family = self.family if settings.path == self.family.settings.path else load_family(settings)
            self._shapes[key] = ModelShape(family, settings)
        return self._shapes[key]
