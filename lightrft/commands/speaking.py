"""The part of the preflight that holds a config against whether its model speaks."""

from lightrft.config import Config
from lightrft.config.data import SPEECH_COLUMNS
from lightrft.errors import UserError
from lightrft.models.families.base import Family
from lightrft.models.families.text_to_speech import TextToSpeech
from lightrft.rewards.manager import RewardManager
from lightrft.utils.console import warn

_REWARDS = {"intelligibility", "voice"}
_TEMPERATURE = 0.8  # greedy decoding of a codec's tokens tends to loop or fall silent
_DEFAULT_SECONDS = 20


def check_speaking(command: str, config: Config, family: Family, rewards: RewardManager | None) -> None:
    """Refuse what only a model that speaks can do, or what it cannot, and choose how such a model is evaluated."""
    built_in = {name for own in rewards.sets.values() for name in own.built_in} if rewards else set()
    path = config.model.path
    if not isinstance(family, TextToSpeech):
        unused = [f"The reward '{name}'" for name in sorted(built_in & _REWARDS)]
        if unused := unused + [f"data.columns.{name}" for name in SPEECH_COLUMNS if config.data.columns.get(name)]:
            raise UserError(f"{unused[0]} is for a model that speaks, and {path} writes text.")
        return
    unsupported = {
        command: command in ("dpo", "reward-model"),
        "algorithm.teacher": config.algorithm.teacher,
        "tools": config.has_tools,
        "an agent": config.agent,
    }
    if name := next((name for name, is_set in unsupported.items() if is_set), None):
        raise UserError(f"{path} speaks, and such a model does not support {name}.")
    if command == "train" and config.algorithm.mask_truncated:
        raise UserError(f"{path} speaks, and with algorithm.mask_truncated, never stopping would cost it nothing.")
    if others := built_in - _REWARDS:
        raise UserError(f"The reward '{min(others)}' reads text, and {path} speaks. Use intelligibility or voice.")
    settings, data, sampling = config.reward_settings.intelligibility, config.data, config.eval
    is_evaluated = rewards and (command == "eval" or data.eval or data.eval_share)
    if command == "train" and is_evaluated and settings and not settings.eval_model:
        warn(
            "The held-out error rates come from the recogniser that pays the reward, so they will not show if the "
            "policy fools it. Name another in reward_settings.intelligibility.eval_model."
        )
    if "temperature" not in sampling.model_fields_set and (is_evaluated or command == "predict"):
        sampling.temperature = _TEMPERATURE


def set_token_limits(config: Config, family: TextToSpeech) -> None:
    """Give each `max_new_tokens` that is unset a sentence's length. The default for text is only a few seconds."""
    tokens = round(_DEFAULT_SECONDS * family.codec.token_rate)
    tokens = min(tokens, (family.context_length or 2 * tokens) // 2)
    if "max_new_tokens" not in config.rollout.model_fields_set:
        config.rollout.max_new_tokens = tokens
    if "max_new_tokens" not in config.eval.model_fields_set:
        config.eval.max_new_tokens = max(tokens, config.rollout.max_new_tokens)
    family.use_run_settings(config)
