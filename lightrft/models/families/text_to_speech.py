"""Language models that speak: after a prompt of text, they write one stream of a codec's tokens.

A frame has one token for each of the codec's slots, and each slot has a range of ids of its own. So the tokens that
are valid at a position are those of its slot, and between two frames the stop token too.
"""

import unicodedata
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from easydict import EasyDict

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError, require_extra, suggestion
from lightrft.models.checkpoints.source import source_name
from lightrft.models.codecs import Codec, open_codec
from lightrft.models.families.text import Text
from lightrft.models.prosody import is_silent, pitch_spread
from lightrft.types import Group, Media, Message, Prompt, Speech

_NEUTTS_LANGUAGES = {
    "neutts-air": "en-us",
    "neutts-nano": "en-us",
    "neutts-nano-french": "fr-fr",
    "neutts-nano-german": "de",
    "neutts-nano-spanish": "es",
}
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class TextToSpeech(Text):
    """What all formats share. A subclass names its tokens, and builds its prompt in `speech_prompt`."""

    engines = ()
    speaks = True
    codec: Codec
    marker: str  # a token that only this format's tokenizers have
    code_token: str  # with a place for its number
    first_number = 0
    decodes_voice = False  # whether the reference voice, which ends the prompt, is decoded with the reply
    start_token, end_token = "<|SPEECH_GENERATION_START|>", "<|SPEECH_GENERATION_END|>"
    defaults: tuple[tuple[str, Any], ...]  # of `model.processor`

    def __init__(self, folder: Path, config: Any, settings: ModelConfig) -> None:
        super().__init__(folder, config, settings)
        if settings.stop_tokens:
            raise UserError(f"model.stop_tokens has no effect: a model that speaks stops only at {self.end_token}.")
        codec = self.codec = open_codec(str(self.options["codec"]), settings, self.options.get("codebooks"))
        self.sample_rate = codec.input_rate
        self.first_code_id = self.token_id(self.code_token.format(self.first_number))
        count, vocabulary = codec.slots * codec.codebook_size, self.tokenizer.get_vocab()
        ids = [vocabulary.get(self.code_token.format(self.first_number + code)) for code in range(count + 1)]
        has_more = ids.pop() is not None and codec.slots == 1  # Orpheus has spare tokens after its last slot's
        all_ids, end = np.arange(self.text_config.vocab_size), self.stop_ids[0]
        if has_more or ids != all_ids[self.first_code_id :][:count].tolist():
            raise UserError(f"The speech tokens of {settings.path} are not the {count:,} codes of {codec.path}.")
        slot_of = (all_ids - self.first_code_id) // codec.codebook_size
        slot_of[end] = 0
        self.suppress_tokens = all_ids[(slot_of < 0) | (slot_of >= codec.slots)].tolist()
        self.suppress_by_slot = np.stack([slot_of != slot for slot in range(codec.slots)])

    def configure_processor(self, options: dict[str, Any]) -> None:
        """Take each option from `model.processor`, the tokenizer's config or the defaults. An export keeps all."""
        defaults, stored = dict(self.defaults), self.tokenizer.init_kwargs
        for name in options.keys() - defaults.keys():
            raise UserError(f"model.processor.{name} has no effect on this model. {suggestion(name, defaults)}")
        self.options = stored["speech_options"] = defaults | stored.get("speech_options", {}) | options

    def token_id(self, token: str) -> int:
        """Return the id of one of the format's own tokens."""
        index = self.tokenizer.convert_tokens_to_ids(token)
        if index is None or self.tokenizer.convert_ids_to_tokens(index) != token:
            raise UserError(f"The tokenizer of {self.settings.path} lacks {token}, which {type(self).__name__} has.")
        return int(index)

    @cached_property
    def stop_ids(self) -> list[int]:
        return [self.token_id(self.end_token)]

    @cached_property
    def _control_ids(self) -> set[int]:
        return set(self.tokenizer.get_added_vocab().values())

    def resize_vocabulary(self, old_size: int, size: int) -> None:
        raise UserError("model.adapter resizes the vocabulary, which a model that speaks does not support.")

    def speech_prompt(self, text: str, voice_text: str, voice_ids: list[int]) -> list[int]:
        """Return the ids after which the model says `text`. Without a reference voice, the other two are empty."""
        raise NotImplementedError

    def build_prompt(
        self,
        row_id: str,
        row: dict[str, Any],
        messages: list[Message],
        media: list[Media],
        index: int = -1,
        text: str | None = None,
    ) -> Prompt:
        """Build the model's own prompt. `media` holds the row's reference voice, if it has one."""
        if text is not None:
            return super().build_prompt(row_id, row, messages, media, index, text)
        if [message["role"] for message in messages] != ["user"]:
            raise UserError("a model that speaks takes only the text to say: no system prompt, and no other turns")
        text, voice_text = self.template_content(messages[0]["content"]), row.get("voice_text") or ""
        if not isinstance(voice_text, str) or bool(media) != bool(voice_text.strip()):
            raise UserError("a reference voice needs both its clip in 'voice' and that clip's words in 'voice_text'")
        words = f"{text} {voice_text}"
        words.encode()  # a lone surrogate fails here with a reason, and in the tokenizer without one
        if own := self._control_ids.intersection(self.tokenize(words)):
            raise UserError(f"the text holds the model's own token {self.tokenizer.decode([min(own)])}. Remove it")
        ids = self.speech_prompt(text, voice_text, self.speech_ids(media[0]) if media else [])
        codes = range(self.first_code_id, self.first_code_id + self.codec.slots * self.codec.codebook_size)
        shown = self.tokenizer.decode([token for token in ids if token not in codes])
        prompt = Prompt(row_id, row, messages, shown, ids, [], EasyDict(), index=index)
        prompt.text_to_say, prompt.voice = text, media[0] if media else None
        return prompt

    @property
    def _slot_starts(self) -> np.ndarray:
        return self.first_code_id + self.codec.codebook_size * np.arange(self.codec.slots)

    def speech_ids(self, clip: Media) -> list[int]:
        """Encode a clip as the model would write it, without the stop token."""
        ids: list[int] = (self.codec.encode(clip.data) + self._slot_starts).flatten().tolist()
        return ids

    def _frames(self, ids: list[int]) -> np.ndarray:
        """Token ids -> the codes [frames, slots] of their whole frames."""
        slots = self.codec.slots
        return np.array(ids[: len(ids) - len(ids) % slots], np.int64).reshape(-1, slots) - self._slot_starts

    def add_speech(self, groups: list[Group]) -> None:
        """Decode each completion's tokens into its `speech`, once for all rewards."""
        codec = self.codec
        samples = [(group.prompt, completion) for group in groups for completion in group.completions]
        voices, replies = [], []  # each [frames, slots]
        for prompt, completion in samples:
            voice_length = prompt.token_ids[::-1].index(self.token_id(self.start_token)) if self.decodes_voice else 0
            voices.append(self._frames(prompt.token_ids[len(prompt.token_ids) - voice_length :]))
            replies.append(self._frames(completion.token_ids if completion.truncated else completion.token_ids[:-1]))
        is_valid = [len(each) > 0 and each.min() >= 0 and each.max() < codec.codebook_size for each in replies]
        waveforms = iter(codec.decode(list(map(np.concatenate, compress(zip(voices, replies, strict=True), is_valid)))))
        for (prompt, completion), voice, valid in zip(samples, voices, is_valid, strict=True):
            start = round(len(voice) * codec.output_rate / codec.frame_rate)
            waveform = next(waveforms)[start:] if valid else np.zeros(0, np.float32)
            if not (len(waveform) and np.isfinite(waveform).all()):
                completion.speech = Speech(prompt.text_to_say, None, fault="it cannot be decoded")
                continue
            clip = Media("audio", "the model's speech", waveform.clip(-1, 1), codec.output_rate)
            fault = "it never stops" if completion.truncated else "it is silent" if is_silent(clip) else None
            completion.speech = Speech(prompt.text_to_say, clip, len(waveform) / clip.rate, pitch_spread(clip), fault)


class Llasa(TextToSpeech):
    """The chat of Llasa's model card. The reference voice is the beginning of the reply."""

    marker = "<|s_0|>"
    code_token = "<|s_{}|>"
    decodes_voice = True
    defaults = (("codec", "HKUSTAudio/xcodec2-hf"),)

    def speech_prompt(self, text: str, voice_text: str, voice_ids: list[int]) -> list[int]:
        words = f"{voice_text} {text}" if voice_ids else text
        request = f"Convert the text to speech:<|TEXT_UNDERSTANDING_START|>{words}<|TEXT_UNDERSTANDING_END|>"
        opening = self.render([{"role": "user", "content": [{"type": "text", "text": request}]}])
        return [*self.prompt_ids(opening), self.token_id(self.start_token), *voice_ids]


class NeuTTS(TextToSpeech):
    """The prompt of Neuphonic's `neutts` package, whose text is eSpeak's phonemes unless the config says BPE."""

    marker = "<|SPEECH_REPLACE|>"
    code_token = "<|speech_{}|>"
    defaults = (("codec", "neuphonic/neucodec"), ("language", "auto"))

    def __init__(self, folder: Path, config: Any, settings: ModelConfig) -> None:
        super().__init__(folder, config, settings)
        self.reads_phonemes = (getattr(config, "neuphonic", None) or {}).get("input_format", "phonemes") == "phonemes"
        language, name = self.options["language"], Path(source_name(folder)).name.lower()
        if not self.reads_phonemes and language not in ("auto", None):
            raise UserError(f"model.processor.language has no effect, because {settings.path} reads no phonemes.")
        if self.reads_phonemes and language == "auto":
            if name not in _NEUTTS_LANGUAGES:
                raise UserError(
                    f"Set model.processor.language to eSpeak's language for {settings.path}, such as en-us."
                )
            self.options["language"] = _NEUTTS_LANGUAGES[name]

    @cached_property
    def _phonemizer(self) -> Any:
        require_extra("phonemizer", " It needs the library espeak-ng too.")
        from phonemizer.backend import EspeakBackend

        try:
            return EspeakBackend(
                self.options["language"], preserve_punctuation=True, with_stress=True, language_switch="remove-flags"
            )
        except RuntimeError as error:
            raise UserError(f"NeuTTS needs espeak-ng, and one of its languages in model.processor: {error}") from None

    def _phonemes(self, text: str) -> str:
        """With `language: null`, the model reads the text as it is."""
        if self.options["language"] is None:
            return text
        phonemes = " ".join(self._phonemizer.phonemize([text]))
        if self.options["language"] == "fr-fr":  # the French model learnt without eSpeak's hyphens
            phonemes = phonemes.replace("-", "")
        return " ".join(phonemes.split())

    def speech_prompt(self, text: str, voice_text: str, voice_ids: list[int]) -> list[int]:
        texts = [voice_text, text] if voice_ids else [text]
        if self.reads_phonemes:
            words = " ".join(map(self._phonemes, texts))
            request = f"user: Convert the text to speech:<|TEXT_PROMPT_START|>{words}<|TEXT_PROMPT_END|>\nassistant:"
        else:
            words = unicodedata.normalize("NFKC", " ".join(texts).translate(_STRAIGHT_QUOTES))
            request = f"<|TEXT_PROMPT_START|>{words}<|TEXT_PROMPT_END|>"
        return [*self.tokenizer.encode(request), self.token_id(self.start_token), *voice_ids]


class Orpheus(TextToSpeech):
    """The prompt of Canopy Labs' `orpheus_tts` package. The reference voice is an earlier turn."""

    marker = "<custom_token_28681>"
    code_token = "<custom_token_{}>"
    first_number = 10
    start_token, end_token = "<custom_token_1>", "<custom_token_2>"
    defaults = (("codec", "hubertsiuzdak/snac_24khz"),)

    def speech_prompt(self, text: str, voice_text: str, voice_ids: list[int]) -> list[int]:
        start, end, human, end_of_human, ai, end_of_ai = (self.token_id(self.code_token.format(n)) for n in range(1, 7))

        def turn(words: str) -> list[int]:
            return [human, *self.tokenizer.encode(words), self.token_id("<|eot_id|>"), end_of_human, ai, start]

        return [*turn(voice_text), *voice_ids, end, end_of_ai, *turn(text)] if voice_ids else turn(text)


class ComposedSpeech(TextToSpeech):
    """What `lightrft compose --codec` writes: the text, a start token and the speech."""

    marker = "<|codec_token_0|>"
    code_token = "<|codec_token_{}|>"
    decodes_voice = True  # the reply continues it, and a decoder's output depends on the frames before
    defaults = (("codec", None), ("codebooks", None))

    def speech_prompt(self, text: str, voice_text: str, voice_ids: list[int]) -> list[int]:
        # With a space before it, the first word has the token that it has later in a text.
        words = f" {voice_text} {text}" if voice_ids else f" {text}"
        start = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        return [*start, *self.tokenize(words), self.token_id(self.start_token), *voice_ids]


def speech_format(folder: Path) -> type[TextToSpeech] | None:
    """Return the format whose tokens a tokenizer has. Their checkpoints' configs are those of plain language models."""
    # Loading the tokenizer only to ask it would cost every text model a second.
    files = [folder / name for name in ("tokenizer.json", "added_tokens.json")]
    stored = b"".join(file.read_bytes() for file in files if file.is_file())
    formats = ComposedSpeech, Llasa, NeuTTS, Orpheus
    return next((family for family in formats if f'"{family.marker}"'.encode() in stored), None)
