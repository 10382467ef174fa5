"""What the rest of the library asks of a family of models."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from easydict import EasyDict
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import AutoProcessor, GenerationConfig
from transformers.video_utils import VideoMetadata

from lightrft.config.model import ModelConfig, Part
from lightrft.errors import UserError
from lightrft.models.source import load_weights
from lightrft.types import Kind, Media, Message, Prompt

Model = Any  # a transformers model
_REPLY = "REPLY-0f3a"


@dataclass
class Item:
    """One clip, picture or video, as its encoder takes it."""

    token_id: int  # the placeholder that its rows replace
    tensors: dict[str, Tensor]


def video_metadata(video: Media) -> VideoMetadata:
    """Tells a processor that these are all the frames, at their own rate."""
    return VideoMetadata(len(video.data), video.rate, frames_indices=list(range(len(video.data))))


class Family:
    """Turns messages and media into model kwargs, and those into embeddings and positions."""

    model_types: tuple[str, ...] = ()
    model_class: str  # its name in transformers
    media_tokens: tuple[str, ...] = ()  # placeholders and their brackets, which are never sampled
    fixed_modules: tuple[str, ...] = ()  # endings of the names of modules that never train
    kinds: tuple[Kind, ...] = ()
    sample_rate = 16_000
    longest_audio: float | None = None  # seconds
    frame_pixels = 768 * 28 * 28  # the most of a video's frame that the model is shown
    supports_video_audio = False
    engines: tuple[str, ...] = ("vllm", "sglang")  # that can sample it, beside the built-in one

    def __init__(self, folder: Path, config: Any, settings: ModelConfig) -> None:
        self.folder, self.config, self.settings = folder, config, settings
        try:
            self.processor = self.load_processor()
        except (OSError, ValueError) as error:
            raise UserError(f"The tokenizer or processor of {settings.path} cannot be loaded: {error}") from None
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if not self.tokenize("a"):  # transformers makes an empty one for a folder that has none
            raise UserError(f"{settings.path} has no tokenizer. Save its tokenizer or processor into the folder.")
        self.text_config = config.get_text_config()
        self.context_length: int | None = getattr(self.text_config, "max_position_embeddings", None)
        added = self.tokenizer.get_added_vocab()
        self.banned_ids: list[int] = [added[token] for token in self.media_tokens if token in added]
        self.configure_processor(dict(settings.processor))

    # Without weights

    def load_processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def configure_processor(self, options: dict[str, Any]) -> None:
        if options:
            raise UserError(f"model.processor has no effect on this model, but sets {', '.join(options)}.")

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.processor.chat_template if self.kinds else None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def build_prompt(
        self,
        row_id: str,
        row: dict[str, Any],
        messages: list[Message],
        media: list[Media],
        index: int = -1,
        text: str | None = None,
    ) -> Prompt:
        """Render the messages, expand the media's placeholders, and build the model's kwargs.

        `text` replaces what the chat template would render.
        """
        if text is None:
            for message in messages:
                for part in message["content"]:
                    self._refuse_media_tokens(part.get("text", ""))
            text = self.render(messages)
            text.encode()  # a lone surrogate fails here with a reason, and in the tokenizer without one
        if not media:
            return Prompt(row_id, row, messages, text, self.prompt_ids(text), media, EasyDict(), index=index)
        model_kwargs = self.process(text, media)
        model_kwargs.pop("attention_mask", None)
        token_ids = model_kwargs.pop("input_ids")[0].tolist()
        return Prompt(row_id, row, messages, text, token_ids, media, model_kwargs, index=index)

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def prompt_ids(self, text: str) -> list[int]:
        """A chat template writes its own start token."""
        return self.tokenize(text)

    def process(self, text: str, media: list[Media]) -> EasyDict:
        """`input_ids` [1, tokens] and the media's tensors, for one prompt that has media."""
        raise NotImplementedError

    def run_processor(self, source: str, **arguments: Any) -> Any:
        """The stock processor's tensors. What it refuses, such as a picture 200 times as wide as high, is a problem."""
        try:
            return self.processor(**arguments, return_tensors="pt")
        except ValueError as error:
            raise UserError(f"{source}: the model's processor refuses it: {error}") from None

    def hf_inputs(self, prompt: Prompt) -> dict[str, Any]:
        """The prompt's kwargs as the stock model's `forward` takes them, for the plain path."""
        return dict(prompt.model_kwargs)

    def video_size(self, frames: int) -> dict[str, int]:
        """The least and the most pixels of a video, as its processor counts them."""
        return {"shortest_edge": 1, "longest_edge": self.frame_pixels}

    def as_seen(self, prompt: Prompt) -> list[Media]:
        """The prompt's media with each video's frames at their final size, for an engine with one budget."""
        return prompt.media

    def engine_name(self, stored: str) -> str:
        """What vLLM and SGLang call the weight that the checkpoint calls `stored`."""
        return stored

    def reply_ids(self, prompt: Prompt, reply: str) -> list[int]:
        """The tokens of `reply` as the model would sample it after `prompt`, up to its stop token."""
        self._refuse_media_tokens(reply)
        before, _ = self._around_reply(prompt.messages)
        lead = before.removeprefix(prompt.text) if before.startswith(prompt.text) else ""
        return [*self.tokenize(lead + reply), self.stop_ids[0]]

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every end token that the checkpoint names, and the one that its chat template ends a reply with."""
        _, after = self._around_reply([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
        named = [self._turn_end(after), self.tokenizer.eos_token_id, getattr(self.text_config, "eos_token_id", None)]
        if (self.folder / "generation_config.json").is_file():
            named[2] = GenerationConfig.from_pretrained(self.folder).eos_token_id
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        if not (stops := [token for token in dict.fromkeys(ids) if token is not None]):
            raise UserError(f"{self.settings.path} names no end token. Set eos_token in its tokenizer_config.json.")
        return stops

    def _around_reply(self, messages: list[Message]) -> tuple[str, str]:
        reply = {"role": "assistant", "content": [{"type": "text", "text": _REPLY}]}
        before, _, after = self.render([*messages, reply], add_generation_prompt=False).rpartition(_REPLY)
        return before, after

    def _turn_end(self, after_reply: str) -> int | None:
        first = self.tokenize(after_reply.lstrip())[:1]
        return first[0] if first and first[0] in self._special_ids else None

    @cached_property
    def _special_ids(self) -> set[int]:
        return {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _refuse_media_tokens(self, text: str) -> None:
        if token := next((token for token in self.media_tokens if token in text), None):
            raise UserError(f"the text holds the model's own media token {token}. Remove it: media is placed for you")

    def why_not_shared(self) -> str | None:
        """Why the decoder cannot take a pack of shared prompts, if it cannot."""
        config = self.text_config
        layers = set(getattr(config, "layer_types", None) or ())
        if layers - {"full_attention"} or (not layers and getattr(config, "sliding_window", None)):
            return "some of its layers do not attend to the whole prompt"
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            return "its rotary embedding depends on the longest sequence in a batch"
        return None

    # With weights

    def load(self, folder: Path, **options: Any) -> Model:
        return load_weights(getattr(transformers, self.model_class), folder, **options)

    def other_spellings(self, name: str) -> tuple[str, ...]:
        """What else a checkpoint may call the weight that transformers would save as `name`."""
        return ()

    def decoder(self, model: Model) -> Model:
        """The stack of layers that takes `inputs_embeds`, without the output head."""
        return model.get_decoder()

    def media_parts(self, model: Model) -> dict[Part, list[nn.Module]]:
        """The encoder's and the projector's modules. A projector may lie inside its encoder."""
        return {}

    def items(self, prompt: Prompt) -> list[Item]:
        return []

    def encode(self, model: Model, item: Item) -> Tensor:
        """The encoder's output, before the projector. It is cached while the encoder is frozen."""
        raise NotImplementedError

    def project(self, model: Model, item: Item, features: Tensor) -> Tensor:
        """[placeholders, hidden]. Any columns past `hidden` go to `decoder_extras`."""
        raise NotImplementedError

    def positions(self, model: Model, prompt: Prompt) -> Tensor:
        """[tokens], or [3, tokens] for M-RoPE. A completion goes on from the largest, on every axis."""
        return torch.arange(len(prompt.token_ids))

    def decoder_extras(self, is_media: Tensor, extra: Tensor) -> dict[str, Any]:
        """More kwargs for the decoder, from `is_media` [1, tokens] and the extra columns [placeholders, width]."""
        return {}
