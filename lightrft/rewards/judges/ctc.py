"""`ctc`: the likelihood that a frozen CTC recogniser gives a transcript, so the row needs no answer."""

import re

from lightrft.config import Config
from lightrft.config.rewards import CTCConfig
from lightrft.errors import UserError
from lightrft.models.listeners import Recognizer
from lightrft.rewards.base import RewardFn, RewardValue, answer_text
from lightrft.rewards.builtin.answers import final_answer, stated_text
from lightrft.types import Group, Media, Prompt
from lightrft.utils.languages import language_code

_CACHE_GB = 0.125  # with an alphabet of 32, that is 5 hours of speech


def ctc_reward(settings: CTCConfig, config: Config) -> RewardFn:
    """Build the reward. The recogniser's weights load at the first batch, and it hears each group's clip once."""
    if config.agent:
        raise UserError("The reward 'ctc' scores the transcript of a row's clip, which an agent's episode is not.")
    recognizer = Recognizer(settings.path, config.model, cache_gb=min(config.model.encoder_cache_gb, _CACHE_GB))
    if recognizer.is_whisper:
        raise UserError(f"reward_settings.ctc.path must be a CTC model, but {settings.path} is a whisper.")
    is_english = settings.is_default("path")

    def check_row(prompt: Prompt) -> None:
        _clip_of(prompt)
        if "<|translate|>" in prompt.text:
            raise UserError("'ctc' scores the words that were spoken, so it cannot score a translation")
        if is_english and (language := _language_of(prompt)) != "en":
            raise UserError(
                f"the language is {language}, and the default recogniser of 'ctc' knows only English. "
                "Name another in reward_settings.ctc.path"
            )

    def score_group(group: Group) -> list[RewardValue]:
        if is_english and _language_of(group.prompt) != "en":  # as Whisper has detected it
            return [None] * len(group.completions)
        logprobs = recognizer.logprobs(_clip_of(group.prompt))
        texts = [answer_text(group.prompt, completion.text) for completion in group.completions]
        totals = recognizer.log_likelihoods(logprobs, [stated_text(text) or "" for text in texts])
        # The geometric mean over the frames is bounded, so that one loop does not flatten its group's advantages.
        values = (totals / len(logprobs)).exp().clamp(max=1).tolist()
        return [0.0 if final_answer(text) is None else value for text, value in zip(texts, values, strict=True)]

    return RewardFn(
        "ctc",
        lambda groups: [value for group in groups for value in score_group(group)],
        check_row=check_row,
        is_label_free=True,
        may_skip=True,
        bounds=(0.0, 1.0),
        loads_weights=True,
        reads_media=True,
        speech_models=(recognizer,),
    )


def _clip_of(prompt: Prompt) -> Media:
    clips = [clip for item in prompt.media if (clip := item if item.modality == "audio" else item.sound)]
    if len(clips) != 1:
        raise UserError(f"'ctc' needs one clip in each row, and this one has {len(clips)}")
    return clips[0]


def _language_of(prompt: Prompt) -> str:
    """The language in Whisper's start tokens, or else the row's. English if neither names one."""
    if prompt.encoder_tokens:
        token = re.search(r"<\|([a-z]{2,3})\|><\|transcribe\|>", prompt.text)
        return token[1] if token else "en"
    named = prompt.row.get("language")
    return language_code(named) if isinstance(named, str) and named.lower() not in ("", "auto", "und") else "en"
