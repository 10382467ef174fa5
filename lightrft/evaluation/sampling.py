"""Evaluation by sampling, with separate settings and seeds, so that it does not change training's random numbers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.data.order import derive_seed
from lightrft.evaluation.results import completion_record, mean_scores
from lightrft.models.policy import Policy
from lightrft.rewards.scoring import Rewards
from lightrft.rollout import Engine, add_text
from lightrft.types import Group, Prompt, Turn, episodes_of
from lightrft.utils import distributed


def eval_batches(rows: Sequence[int], config: Config) -> list[list[int]]:
    """Split rows into batches that give each rank as many samples as a training step has."""
    size = distributed.world_size() * max(1, config.rollout.prompts * config.rollout.samples // config.eval.samples)
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


def generate_and_score(
    prompts: list[Prompt], engine: Engine, policy: Policy, rewards: Rewards, config: Config
) -> list[Group]:
    """Sample and reward a group for each prompt. A row has the same seed on any rank and in any batch."""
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
    """Evaluate during training. Returns the metrics, and each row's line of eval.jsonl."""
    local_rows = []
    for batch, upcoming in pairwise([*map(distributed.local_share, eval_batches(dataset.usable, config)), []]):
        groups = generate_and_score(dataset.prompts(batch, upcoming), engine, policy, rewards, config)
        for episode in episodes_of(groups):
            episode.turns = [Turn(state.without_media(), action) for state, action in episode.turns]
        local_rows += [(group.prompt.id, group.completions) for group in groups]

    completions, rows, lines = [], [], []
    for row_id, row_completions in distributed.join_shares(local_rows):
        records = [completion_record(completion, rewards) for completion in row_completions]
        answers = [{"text": record["text"], "rewards": record["rewards"]} for record in records]
        completions += row_completions
        rows.append(records)
        lines.append({"id": row_id, "completions": answers})
    metrics = rewards.summarize(completions)  # as for a training step, so that the two curves compare
    for name, (_, interval) in sorted(mean_scores(rows, rewards).items()):
        if interval:
            metrics[f"interval/{name}/low"], metrics[f"interval/{name}/high"] = interval
    return metrics, lines
