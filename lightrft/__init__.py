"""Reinforcement fine-tuning for audio- and vision-language models.

The names in `__all__` are the public API. Everything in the submodules is internal and may change.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightrft.config import Config
from lightrft.errors import RunError, UserError

__all__ = ["Config", "RunError", "UserError", "reward_model", "sft", "train"]

_Rows = Sequence[Mapping[str, Any]]
_Reward = Callable[..., Any] | str


def train(
    config: Config,
    dataset: _Rows | None = None,
    rewards: Sequence[_Reward] | Mapping[_Reward, float] | None = None,
    *,
    eval_dataset: _Rows | None = None,
    algorithm: Mapping[str, Callable[..., Any]] | None = None,
) -> Path:
    """Train by reinforcement learning and return the run folder. A folder that holds a checkpoint resumes.

    `dataset`, `eval_dataset` and `rewards` replace `data.train`, `data.eval` and `rewards` of the config.
    A reward is a function `(completion, row) -> float` or a name; a mapping gives each a weight.
    `algorithm` replaces parts of the preset by functions, under the keys advantage, loss, aggregation, kl and filter.
    """
    from lightrft.training.rl_command import run_rl  # torch takes seconds to import

    return run_rl(config, dataset, eval_dataset, rewards, algorithm)


def sft(config: Config, dataset: _Rows | None = None, *, eval_dataset: _Rows | None = None) -> Path:
    """Fine-tune on each row's `completion`, last assistant turn or `answer`, and return the run folder."""
    from lightrft.training.sft import ReplyTrainer
    from lightrft.training.supervised import run_supervised

    return run_supervised(ReplyTrainer, config, dataset, eval_dataset)


def reward_model(config: Config, dataset: _Rows | None = None, *, eval_dataset: _Rows | None = None) -> Path:
    """Train a scalar reward model on each row's `chosen` and `rejected` replies, and return the run folder."""
    from lightrft.training.reward_model import PreferenceTrainer
    from lightrft.training.supervised import run_supervised

    return run_supervised(PreferenceTrainer, config, dataset, eval_dataset)
