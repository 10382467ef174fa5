"""Engines, which sample completions."""

from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from lightrft import ranks
from lightrft.config import Config, longest_allowed
from lightrft.console import warn
from lightrft.models.families.base import Family
from lightrft.models.policy import Policy
from lightrft.rollout.builtin import BuiltinEngine
from lightrft.rollout.engine import Engine, text_of
from lightrft.rollout.environments.episodes import EpisodeEngine, Player
from lightrft.rollout.plain import PlainEngine
from lightrft.rollout.sglang.engine import SGLangEngine
from lightrft.rollout.vllm.local import LocalVLLM
from lightrft.rollout.vllm.remote import RemoteVLLM
from lightrft.types import Episode, Group


def open_player(config: Config, family: Family) -> AbstractContextManager[Player | None]:
    """An agent's environments, if the config has one."""
    return closing(Player(config, family)) if config.agent else nullcontext()


def make_engine(
    policy: Policy, config: Config, longest: int | None = None, logs: Path | None = None, player: Player | None = None
) -> Engine:
    """`longest` is the most tokens of a prompt with its completion. A child server's output goes into `logs`."""
    if player:  # its prompts are not known yet
        return EpisodeEngine(make_engine(policy, config, longest_allowed(config), logs), player)
    rollout = config.rollout
    if rollout.engine == "sglang":
        name = f"engine-{ranks.rank()}.log" if ranks.rank() else "engine.log"
        return SGLangEngine(policy, config, longest, logs and logs / name)
    if rollout.engine == "vllm":
        return RemoteVLLM(policy, config) if rollout.url else LocalVLLM(policy, config, longest)
    if not policy.shares:
        if rollout.kv_cache_gb:
            warn("rollout.kv_cache_gb has no effect on the plain path, which holds one sample at a time.")
        return PlainEngine(policy)
    return BuiltinEngine(policy, rollout.kv_cache_gb, config.train.micro_batch_tokens)


def add_text(groups: list[Group], policy: Policy) -> None:
    for group in groups:
        for action in (own for own in group.completions if not isinstance(own, Episode)):
            action.text = text_of(action, policy.family)
