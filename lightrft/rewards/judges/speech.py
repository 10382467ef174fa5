"""`intelligibility` and `voice`: the rewards of a model that speaks. They never get a clip that has a fault."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lightrft.config import Config
from lightrft.config.rewards import IntelligibilityConfig, VoiceConfig
from lightrft.errors import UserError
from lightrft.models.listeners import Recognizer, SpeakerEncoder
from lightrft.rewards.base import RewardFn, RewardValue, as_number
from lightrft.rewards.builtin.transcript import Errors, Unit, normalize_transcript, speech_errors, speech_score
from lightrft.types import Group, Metrics, Prompt, Speech, completions_of


def intelligibility_reward(settings: IntelligibilityConfig, config: Config) -> RewardFn:
    """Build the reward. Each recogniser's weights load when it first listens."""
    paying = Recognizer(settings.model, config.model, settings.language)
    second = Recognizer(settings.eval_model, config.model, settings.language) if settings.eval_model else None
    models = (paying, second) if second else (paying,)
    if settings.language:
        _check_language(settings.language, models)

    def check_row(prompt: Prompt) -> None:
        if not normalize_transcript(prompt.text_to_say):
            raise UserError(f"the text {prompt.text_to_say!r:.80} has no words, so 'intelligibility' has no error rate")

    def transcribed(groups: list[Group], recognizer: Recognizer) -> list[tuple[Speech, str]]:
        speeches = _speeches_of(groups)
        texts = recognizer.transcribe([speech.clip for speech in speeches if speech.clip])
        return list(zip(speeches, texts, strict=True))

    def score(groups: list[Group]) -> list[RewardValue]:
        values: list[RewardValue] = []
        for speech, heard in transcribed(groups, paying):
            speech.heard = heard
            values.append(speech_score(speech.text, heard, settings.unit))
        return values

    def evaluate(groups: list[Group]) -> None:
        for speech, heard in transcribed(groups, second) if second else ():
            speech.eval_heard = heard

    return RewardFn(
        "intelligibility",
        score,
        check_row=check_row,
        bounds=(-1.0, 1.0),
        loads_weights=True,
        speech_models=models,
        evaluate=evaluate,
    )


def _check_language(language: str, recognizers: Sequence[Recognizer]) -> None:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    key = "reward_settings.intelligibility.language"
    if not any(recognizer.is_whisper for recognizer in recognizers):
        raise UserError(f"{key} has no effect, because no recogniser is a Whisper.")
    if language.lower() not in {*LANGUAGES, *TO_LANGUAGE_CODE}:
        raise UserError(f"{key} is {language!r}, which Whisper does not know. Give a code, such as en.")


def voice_reward(settings: VoiceConfig, config: Config) -> RewardFn:
    """Build the reward: the cosine between the speaker embeddings of a completion and of its row's `voice`."""
    encoder = SpeakerEncoder(settings.model, config.model)

    def check_row(prompt: Prompt) -> None:
        if prompt.voice is None:
            raise UserError("the reward 'voice' needs a reference clip in the row's 'voice'")

    def score(groups: list[Group]) -> list[RewardValue]:
        voices = encoder.embed([group.prompt.voice for group in groups if group.prompt.voice])
        spoken = iter(encoder.embed([speech.clip for speech in _speeches_of(groups) if speech.clip]))
        pairs = zip(groups, voices, strict=True)
        return [as_number((next(spoken) @ voice).clamp(-1, 1)) for group, voice in pairs for _ in group.completions]

    return RewardFn("voice", score, (), check_row, bounds=(-1.0, 1.0), loads_weights=True, speech_models=(encoder,))


def _speeches_of(groups: list[Group]) -> list[Speech]:
    speeches = [completion.speech for completion in completions_of(groups) if completion.speech]
    if len(speeches) != len(completions_of(groups)):
        raise UserError("The rewards 'intelligibility' and 'voice' need a model that speaks.")
    return speeches


def held_out_errors(speech: Mapping[str, Any], unit: Unit) -> Errors:
    """The errors of a `Speech.record`, by the second recogniser if there is one.

    A clip with a fault loses every word. No clip loses more, or one loop of the recogniser's would outweigh the set.
    """
    errors = speech_errors(speech["text"], speech.get("eval_heard", speech.get("heard", "")), unit)
    return errors if errors.rate <= 1 else speech_errors(speech["text"], "", unit)


def speech_metrics(speeches: Sequence[Mapping[str, Any]]) -> Metrics:
    """The pace and the pitch of the `Speech.record`s that have no fault, and the share that has one."""
    whole = [speech for speech in speeches if "fault" not in speech]
    words = sum(speech_errors(speech["text"], "").length for speech in whole)
    spreads = [speech["pitch_spread"] for speech in whole if "pitch_spread" in speech]
    return {
        "seconds_per_word": sum(speech["seconds"] for speech in whole) / words if words else None,
        "pitch_spread": fmean(spreads) if spreads else None,
        "failed_clips": 1 - len(whole) / len(speeches),
    }
