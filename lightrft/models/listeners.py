"""The frozen models that listen for a reward: a speech recogniser, and a speaker encoder."""

import unicodedata
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.models.audio_model import AudioModel
from lightrft.models.encoding import EncoderCache, content_key
from lightrft.types import Media
from lightrft.utils.languages import in_english_words

_SHORTEST_SECONDS = 0.5  # the convolutions need a few frames
_SHORTEST_SCORED_SECONDS = 0.1  # less, because each frame of padding counts in a likelihood
_WHISPER_SECONDS = 30
# Bounds the time of a transcript that loops. Speech has a few tokens a second, and some scripts three to a letter.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 30, 8


class Recognizer(AudioModel):
    """Whisper or a CTC model, decoded greedily. A CTC model also gives the likelihood of any text for a clip."""

    def __init__(self, path: str, policy: ModelConfig, language: str | None = None, cache_gb: float = 0.0) -> None:
        """`language` is for a multilingual Whisper, which otherwise detects each clip's. The cache is of `logprobs`."""
        super().__init__(path, policy)
        self.cache_bytes = cache_gb * 2**30
        self.cache = EncoderCache(self.cache_bytes)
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

    @torch.no_grad()
    def logprobs(self, clip: Media) -> Tensor:
        """Return the clip's log-probs [frames, vocabulary], in host memory."""
        waveform = self.resampled(clip, _SHORTEST_SCORED_SECONDS)
        key = content_key([], [{"waveform": torch.from_numpy(waveform)}])
        if cached := self.cache.get(key):
            return cached[0]
        inputs = self.extractor(waveform, sampling_rate=self.rate, return_tensors="pt").to(self.device)
        logprobs: Tensor = self.model(**inputs).logits[0].log_softmax(-1).cpu()
        self.cache.put(key, [logprobs])
        return logprobs

    def log_likelihoods(self, logprobs: Tensor, texts: list[str]) -> Tensor:
        """Sum over the alignments of each text -> [texts]. It is -inf for one that the frames are too few for."""
        targets = [self.tokenizer(self.spelled(text), add_special_tokens=False).input_ids for text in texts]
        return -F.ctc_loss(
            logprobs[:, None].expand(-1, len(texts), -1),
            torch.tensor([token for target in targets for token in target], dtype=torch.long),
            torch.tensor([len(logprobs)] * len(texts)),
            torch.tensor(list(map(len, targets))),
            blank=self.config.pad_token_id,
            reduction="none",
        )

    @cached_property
    def alphabet(self) -> set[str]:
        """The characters that it writes. `all_special_tokens` would not do to leave the rest out: it may lack <s>."""
        pieces = (piece for piece in self.tokenizer.get_vocab() if not piece.startswith(("<", "[")))
        return {char for piece in pieces for char in piece} - {"|"}

    def spelled(self, text: str) -> str:
        """Write a text as the recogniser would. A letter or digit that it lacks stays, and costs its unknown token."""
        letters = "".join(filter(str.isalpha, self.alphabet))
        if letters.isascii() and self.alphabet.isdisjoint("0123456789"):
            text = in_english_words(text)
        text = unicodedata.normalize("NFKC", text).replace("\u2019", "'")
        if letters.isupper() or letters.islower():
            text = text.upper() if letters.isupper() else text.lower()
        words = "".join(map(self._spelled_character, text)).split()
        return " ".join(filter(None, (word.strip("'") for word in words)))

    def _spelled_character(self, char: str) -> str:
        if char == "'":
            return char if char in self.alphabet else ""
        if unicodedata.category(char)[0] not in "LMN":
            return " "
        unaccented = unicodedata.normalize("NFD", char)[0]
        return unaccented if char not in self.alphabet and unaccented in self.alphabet else char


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
            return F.normalize(self.model(**inputs).embeddings, dim=-1).cpu()

        waveforms = [self.resampled(clip, _SHORTEST_SECONDS) for clip in clips]
        return self.in_batches(run, waveforms, [len(waveform) / self.rate for waveform in waveforms])
