"""A frozen CTC speech recogniser, such as wav2vec 2.0, which gives the likelihood of any text for a clip."""

import unicodedata

import torch
import torch.nn.functional as F
from torch import Tensor

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.models.audio_model import AudioModel
from lightrft.models.encoding import EncoderCache, content_key
from lightrft.types import Media
from lightrft.utils.languages import in_english_words

_CACHE_GB = 0.125  # with an alphabet of 32, that is 5 hours of speech
_SHORTEST_SECONDS = 0.1  # the convolutions need a few frames
_FLOATS_PER_SECOND = 3 * 512 * 3200  # wav2vec 2.0's first convolution, its norm and its activation


class Recognizer(AudioModel):
    """A CTC model with its alphabet, and a cache of the clips that it has heard."""

    def __init__(self, path: str, policy: ModelConfig) -> None:
        from transformers import MODEL_FOR_CTC_MAPPING, AutoFeatureExtractor, AutoTokenizer

        super().__init__(path, policy)
        if type(self.config) not in MODEL_FOR_CTC_MAPPING:
            raise UserError(f"reward_settings.ctc.path must be a CTC model, but {path} is a {self.config.model_type}.")
        self.model_class = MODEL_FOR_CTC_MAPPING[type(self.config)]
        try:
            self.extractor = AutoFeatureExtractor.from_pretrained(self.folder)
            self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{path} needs the feature extractor and the tokenizer of a recogniser: {error}") from None
        # Not `all_special_tokens` alone, which may lack <s> and </s>.
        pieces = (piece for piece in self.tokenizer.get_vocab() if not piece.startswith(("<", "[")))
        self.alphabet = {char for piece in pieces for char in piece} - {"|"}
        self.letters = "".join(filter(str.isalpha, self.alphabet))
        self.cache = EncoderCache(min(policy.encoder_cache_gb, _CACHE_GB) * 2**30)

    def activation_bytes(self, seconds: float) -> float:
        """The most that its pass over one clip holds."""
        return 4 * _FLOATS_PER_SECOND * seconds

    @torch.no_grad()
    def logprobs(self, clip: Media) -> Tensor:
        """Return the clip's log-probs [frames, vocabulary], in host memory."""
        rate, waveform = self.extractor.sampling_rate, self.resampled(clip, _SHORTEST_SECONDS)
        key = content_key([], [{"waveform": torch.from_numpy(waveform)}])
        if cached := self.cache.get(key):
            return cached[0]
        inputs = self.extractor(waveform, sampling_rate=rate, return_tensors="pt").to(self.model.device)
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

    def spelled(self, text: str) -> str:
        """Write a text as the recogniser would. A letter or digit that it lacks stays, and costs its unknown token."""
        if self.letters.isascii() and self.alphabet.isdisjoint("0123456789"):
            text = in_english_words(text)
        text = unicodedata.normalize("NFKC", text).replace("\u2019", "'")
        if self.letters.isupper() or self.letters.islower():
            text = text.upper() if self.letters.isupper() else text.lower()
        words = "".join(map(self._spelled_character, text)).split()
        return " ".join(filter(None, (word.strip("'") for word in words)))

    def _spelled_character(self, char: str) -> str:
        if char == "'":
            return char if char in self.alphabet else ""
        if unicodedata.category(char)[0] not in "LMN":
            return " "
        unaccented = unicodedata.normalize("NFD", char)[0]
        return unaccented if char not in self.alphabet and unaccented in self.alphabet else char
