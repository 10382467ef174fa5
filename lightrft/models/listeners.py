"""The frozen models that listen to what a policy says: a speech recogniser, and a speaker encoder."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.models.audio_model import AudioModel
from lightrft.types import Media

_SHORTEST_SECONDS = 0.5  # the convolutions need a few frames
_WHISPER_SECONDS = 30
# Bounds the time of a transcript that loops. Speech has a few tokens a second, and some scripts three to a letter.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 30, 8


class Transcriber(AudioModel):
    """Whisper or a CTC model, decoded greedily."""

    def __init__(self, path: str, policy: ModelConfig, language: str | None) -> None:
        """`language` is for a multilingual Whisper, which otherwise detects each clip's."""
        super().__init__(path, policy)
        self.is_whisper, self.language = self.config.model_type == "whisper", language
        if self.is_whisper:
            self.model_class = transformers.WhisperForConditionalGeneration
        elif type(self.config) in transformers.MODEL_FOR_CTC_MAPPING:
            self.model_class = transformers.MODEL_FOR_CTC_MAPPING[type(self.config)]
        else:
            raise UserError(f"A recogniser is Whisper or a CTC model, but {path} is a {self.config.model_type} model.")
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"The tokenizer of the recogniser {path} cannot be loaded: {error}") from None
        self.rate = self.extractor.sampling_rate

    def transcribe(self, clips: list[Media]) -> list[str]:
        """Return the words of each clip."""
        waveforms = [self.resampled(clip, _SHORTEST_SECONDS) for clip in clips]
        if not self.is_whisper:
            return self.in_batches(self._ctc, waveforms, [len(waveform) / self.rate for waveform in waveforms])
        # Whisper would drop all after its first 30 s, and so never hear a model that rambles on.
        size = _WHISPER_SECONDS * self.rate
        windows = [np.split(waveform, range(size, len(waveform), size)) for waveform in waveforms]
        flat = [window for own in windows for window in own]
        texts = iter(self.in_batches(self._whisper, flat, [_WHISPER_SECONDS] * len(flat)))
        return [" ".join(next(texts) for _ in own) for own in windows]

    def _ctc(self, batch: list[np.ndarray]) -> list[str]:
        inputs = self.extractor(batch, sampling_rate=self.rate, return_tensors="pt").to(self.device)
        return list(self.tokenizer.batch_decode(self.model(**inputs).logits.argmax(-1).cpu()))

    def _whisper(self, batch: list[np.ndarray]) -> list[str]:
        """Whisper's own `generate` calls this one in a way that transformers deprecates, and warns at every run."""
        features = self.extractor(batch, sampling_rate=self.rate, return_tensors="pt").input_features
        encoded = self.model.get_encoder()(features.to(self.device))
        start = self._start_ids(encoded)
        most = self.config.max_target_positions - _SPARE_TOKENS
        limits = [min(most, _SPARE_TOKENS + _TOKENS_PER_SECOND * len(window) // self.rate) for window in batch]
        ids = transformers.GenerationMixin.generate(
            self.model,
            encoder_outputs=encoded,
            attention_mask=start.new_ones(encoded[0].shape[:2]),  # unread, but `generate` warns without one
            decoder_input_ids=start,
            max_length=start.shape[1] + max(limits),
            do_sample=False,
            num_beams=1,
            synced_gpus=False,  # ranks have different clips
        )[:, start.shape[1] :].tolist()
        cut = [own[:limit] for own, limit in zip(ids, limits, strict=True)]
        texts = self.tokenizer.batch_decode(cut, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    def _start_ids(self, encoded: Any) -> Tensor:
        """Whisper's start tokens [clips, tokens], for a transcript without time stamps."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        settings, names = self.model.generation_config, ["startoftranscript", "notimestamps"]
        is_multilingual, language = getattr(settings, "is_multilingual", False), (self.language or "en").lower()
        if is_multilingual:
            names[1:1] = TO_LANGUAGE_CODE.get(language, language), "transcribe"
            if f"<|{names[1]}|>" not in settings.lang_to_id:
                raise UserError(f"{self.path} does not know the language {self.language!r}.")
        ids = self.tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])
        start = torch.tensor([ids] * len(encoded[0]), device=self.device)
        if is_multilingual and not self.language:
            start[:, 1] = self.model.detect_language(encoder_outputs=encoded)
        return start


class SpeakerEncoder(AudioModel):
    """A model for speaker verification with an x-vector head, such as WavLM's."""

    def __init__(self, path: str, policy: ModelConfig) -> None:
        super().__init__(path, policy)
        if not any(name.endswith("ForXVector") for name in self.config.architectures or ()):
            raise UserError(f"reward_settings.voice.model must have an x-vector head, and {path} has none.")
        self.model_class = transformers.MODEL_FOR_AUDIO_XVECTOR_MAPPING[type(self.config)]
        self.rate = self.extractor.sampling_rate

    def embed(self, clips: list[Media]) -> list[Tensor]:
        """Return each clip's embedding [width], of length 1."""

        def run(batch: list[np.ndarray]) -> Tensor:
            inputs = self.extractor(batch, sampling_rate=self.rate, return_tensors="pt").to(self.device)
            return torch.nn.functional.normalize(self.model(**inputs).embeddings, dim=-1).cpu()

        waveforms = [self.resampled(clip, _SHORTEST_SECONDS) for clip in clips]
        return self.in_batches(run, waveforms, [len(waveform) / self.rate for waveform in waveforms])
