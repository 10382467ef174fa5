"""Any other image-text or audio-text model, through its Hugging Face processor and the per-sample fallback."""

from pathlib import Path
from typing import Any

import transformers
from easydict import EasyDict
from PIL import Image
from torch import nn

from lightrft.config.model import ModelConfig, Part
from lightrft.errors import UserError
from lightrft.models.families.base import Family, Model, video_metadata
from lightrft.models.families.options import set_options
from lightrft.types import KINDS, Media

_MARKS = (*KINDS, "boi", "eoi", "boa", "eoa", "audio_bos", "audio_eos", "vision_start", "vision_end")


def multimodal_class(config: Any) -> str | None:
    """Return the auto class that loads this config as a multimodal decoder, or None."""
    reads_media = any(hasattr(config, name) for name in ("vision_config", "audio_config", "encoder_config"))
    for name, mapping in (
        ("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ("AutoModelForMultimodalLM", transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING),
        ("AutoModelForSeq2SeqLM", transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if reads_media else {}),
    ):
        if type(config) in mapping and not config.is_encoder_decoder:
            return name
    return None


class Generic(Family):
    """A multimodal model with no family. Its media kinds and placeholders are read from its processor."""

    engines = ()  # what they make of an unknown model's placeholders is untested

    def __init__(self, folder: Path, config: Any, settings: ModelConfig) -> None:
        super().__init__(folder, config, settings)
        self.model_class = str(multimodal_class(config))
        processor = self.processor
        if not processor.chat_template:
            raise UserError(f"{settings.path} has no chat template. Choose its chat or instruct form.")
        extractor = getattr(processor, "feature_extractor", None) or getattr(processor, "audio_processor", None)
        self.kinds = tuple(
            kind for kind in KINDS if (extractor if kind == "audio" else hasattr(processor, f"{kind}_processor"))
        )
        self.sample_rate = getattr(extractor, "sampling_rate", self.sample_rate)
        self.longest_audio = getattr(extractor, "chunk_length", None)
        token_ids = (getattr(owner, f"{mark}_token_id", None) for owner in (config, processor) for mark in _MARKS)
        self.banned_ids = sorted({token for token in token_ids if isinstance(token, int)})
        self.media_tokens = tuple(filter(None, self.tokenizer.convert_ids_to_tokens(self.banned_ids)))

    def configure_processor(self, options: dict[str, Any]) -> None:
        """Set the options on the processor's parts that have them."""
        images = getattr(self.processor, "image_processor", None)
        if images and hasattr(images, "merge_size"):  # Qwen2-VL and its kin keep their pixel budget in `size`
            edges = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
            if options.keys() & edges.values():
                options["size"] = {edge: options.pop(name, images.size[edge]) for edge, name in edges.items()}
        set_options(self.processor, options)

    def why_not_shared(self) -> str | None:
        """Always name a reason: an unknown decoder cannot share prompts."""
        return f"there is no family for {self.config.model_type} models"

    def prompt_ids(self, text: str) -> list[int]:
        """Encode a rendered prompt, and add the start token unless the template wrote it."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=self._lacks_start(text))
        return ids

    def _lacks_start(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def process(self, text: str, media: list[Media]) -> EasyDict:
        """Call the processor once for the prompt and all of its media."""
        clips, images, videos = ([item for item in media if item.kind == kind] for kind in KINDS)
        arguments: dict[str, Any] = {"text": [text], "add_special_tokens": self._lacks_start(text)}
        if clips:
            arguments |= {"audio": [clip.data for clip in clips], "sampling_rate": self.sample_rate}
        if images:
            arguments |= {"images": [[Image.fromarray(image.data) for image in images]]}
        if videos:
            metadata = [video_metadata(video) for video in videos]
            arguments |= {"videos": [video.data for video in videos], "video_metadata": metadata}
            arguments["do_sample_frames"] = False
        inputs = self.run_processor(", ".join(item.source for item in media), **arguments)
        if not set(inputs["input_ids"][0].tolist()) & set(self.banned_ids):
            raise UserError("the model's chat template left no place for the row's media")
        return EasyDict(dict(inputs))

    def media_parts(self, model: Model) -> dict[Part, list[nn.Module]]:
        """Outside the decoder and the head, take each `PreTrainedModel` for an encoder and the rest for projectors."""
        language = {*model.get_decoder().modules(), model.get_output_embeddings()}
        parts: dict[Part, list[nn.Module]] = {"encoder": [], "projector": []}

        def sort(module: nn.Module) -> None:
            for child in (child for child in module.children() if child not in language):
                if language.intersection(child.modules()):
                    sort(child)
                else:
                    parts["encoder" if isinstance(child, transformers.PreTrainedModel) else "projector"].append(child)

        sort(model)
        return parts
