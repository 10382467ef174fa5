"""Evaluation by sampling, with its own settings and seeds, so that it leaves training's randomness alone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.data.order import derive_seed
from lightrft.evaluation.statistics import mean_interval, share_interval
from lightrft.models.policy import Policy
from lightrft.rewards.scoring import Rewards
from lightrft.rollout import Engine, add_text
from lightrft.types import Completion, Group, Prompt, Turn, episodes_of
from lightrft.utils import distributed


def batches_of(rows: Sequence[int], config: Config) -> list[list[int]]:
    """Each gives a rank as many samples as a training step has."""
    size = distributed.world_size() * max(1, config.rollout.prompts * config.rollout.samples // config.eval.samples)
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def answer(prompts: list[Prompt], engine: Engine, policy: Policy, rewards: Rewards, config: Config) -> list[Group]:
    """A row's seed is its own, whichever rank and batch it falls in."""
    if not prompts:
        return []
    seeds = [derive_seed(config.train.seed, "eval", prompt.index) for prompt in prompts]
    groups = engine.sample(prompts, seeds, config.eval)
    add_text(groups, policy)
    rewards.score(groups)
    return groups


def evaluate(
    dataset: Dataset, engine: Engine, policy: Policy, rewards: Rewards, config: Config
) -> tuple[dict[str, float | None], list[dict[str, Any]]]:
    """The metrics, and a record of each row's answers."""
    own = []
    for batch, upcoming in pairwise([*map(distributed.local_share, batches_of(dataset.usable, config)), []]):
        groups = answer(dataset.prompts(batch, upcoming), engine, policy, rewards, config)
        for episode in episodes_of(groups):
            episode.turns = [Turn(state.without_media(), action) for state, action in episode.turns]
        own += [(group.prompt.id, group.completions) for group in groups]
    rows = distributed.join_shares(own)
    records = [
        {"id": name, "completions": [{"text": own.text, "rewards": own.rewards} for own in completions]}
        for name, completions in rows
    ]
    metrics = rewards.summarize([own for _, completions in rows for own in completions])
    return metrics | _intervals([completions for _, completions in rows], rewards), records


def _intervals(rows: list[list[Completion]], rewards: Rewards) -> dict[str, float]:
    """The ends of each main figure's 95% interval."""
    by_row = list(map(rewards.summarize, rows))
    found = {"reward": mean_interval([own["reward"] for own in by_row if own["reward"] is not None])}
    for name in {"accuracy", "success"} & by_row[0].keys():
        found[name] = share_interval([own[name] or 0.0 for own in by_row], len(rows[0]))
    ends = (
        (name, *own)
        for name, interval in sorted(found.items())
        for own in zip(("low", "high"), interval or (), strict=False)
    )
    return {f"interval/{name}/{end}": value for name, end, value in ends}
