"""An agent's phase: roll out and label, as any step does; then add replay, train, and propose the next tasks."""

import random
from pathlib import Path
from statistics import fmean
from typing import Any

from lightrft.console import say
from lightrft.data.order import derive_seed
from lightrft.data.tasks import Tasks
from lightrft.rollout.environments.episodes import EpisodeEngine
from lightrft.rollout.environments.proposer import Fields
from lightrft.training.checkpoint import read_state
from lightrft.training.curriculum import Curriculum
from lightrft.training.experience import only
from lightrft.training.guards import Guard
from lightrft.training.optimizer import Named
from lightrft.training.replay import ReplayStore, choose
from lightrft.training.rl import RLTrainer
from lightrft.training.stopwatch import Stopwatch
from lightrft.training.trainer import Metrics
from lightrft.types import Completion, Group, Prompt, by_state, completions_of, episodes_of


class AgentTrainer(RLTrainer):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        tasks, engine = self.rollouts.dataset, self.rollouts.engine
        assert self.config.agent and isinstance(tasks, Tasks) and isinstance(engine, EpisodeEngine)
        self.settings, self.tasks = self.config.agent, tasks
        self.store = ReplayStore(self.run.path / "replay", self.learner.policy.family)
        self.curriculum = self.settings.curriculum and Curriculum(self.config, tasks, self.eval_set, engine.player)
        self.episode_guard, self.proposer_guard = Guard(), Guard()

    def learn(self, step: int, sampled: list[Group], kept: list[Group], timed: Stopwatch) -> Metrics:
        pairs = sum(len(episode.turns) for episode in episodes_of(kept) if episode.reward is not None)
        counts: Metrics = {"tasks": len(sampled), "episodes": len(completions_of(sampled)), "pairs": pairs}
        with timed("replay"):
            replayed, tried = self._replay(step, sampled, pairs)
        counts |= {"replayed_pairs": len(completions_of(replayed)), "replay_tried": tried}
        groups = kept + replayed
        random.Random(derive_seed(self.config.train.seed, "mix", step)).shuffle(groups)
        metrics = super().learn(step, sampled, groups, timed)
        if replayed and metrics["logprob_gap"]:  # no sampler drew the replayed tokens, and they must not hide its gap
            fresh = sum(len(own.token_ids) for own in completions_of(kept) if own.reward is not None)
            again = sum(len(own.turns[0].action.token_ids) for own in episodes_of(replayed))
            metrics["logprob_gap"] *= 1 + again / fresh
        if self.curriculum:
            with timed("propose"):
                value = self._values if self.algorithm.is_webrl else None
                counts |= self.curriculum.propose(step, self._failed(sampled), value)
        line = "{tasks} tasks, {episodes} episodes, {pairs} pairs, {replayed_pairs} replayed pairs".format(**counts)
        say(f"Phase {step}: {line}")
        return metrics | counts

    def check(self, step: int, metrics: Metrics) -> None:
        lost = "Every episode was lost" if metrics["lost_episodes"] == metrics["episodes"] else None
        self.episode_guard.observe(lost, lambda: "Mend the environment, or raise agent.timeout.")
        if self.curriculum:
            self.proposer_guard.observe(self.curriculum.fault, lambda: "Mend agent.curriculum.proposer.")
        super().check(step, metrics)

    def stored(self) -> tuple[dict[str, Named], dict[str, Any]]:
        parts, state = super().stored()
        return parts, state | {"proposed": self.tasks.proposed}

    def restore(self, checkpoint: Path) -> None:
        super().restore(checkpoint)
        state = read_state(checkpoint)
        self.tasks.proposed, self.tasks.proposed_for = state["proposed"], (state["step"] + 1, self.config.train.seed)

    def _replay(self, step: int, sampled: list[Group], fresh_pairs: int) -> tuple[list[Group], int]:
        if not self.settings.replay:
            return [], 0
        self.store.add(step, only(sampled, self.rewards.has_succeeded))

        def rescore(groups: list[Group]) -> None:
            for action in completions_of(self.experience.measure(by_state(groups), "old")):
                action.logprobs = action.per_token.pop("old").tolist()

        stored = self.store.shuffled(step, derive_seed(self.config.train.seed, "replay", step))
        return choose(stored, fresh_pairs, self.settings.replay, rescore)

    def _failed(self, sampled: list[Group]) -> list[Fields]:
        """The tasks that have a failed episode, worst first."""
        labelled = only(sampled, lambda episode: episode.reward is not None)
        shares = {group: fmean(map(self.rewards.has_succeeded, group.completions)) for group in labelled}
        return [
            self.tasks.row(own.prompt.index).fields for own in sorted(shares, key=shares.__getitem__) if shares[own] < 1
        ]

    def _values(self, states: list[Prompt]) -> list[float]:
        groups = self.experience.measure([Group(state, [Completion([0])]) for state in states], "values")
        return [float(own.per_token["values"].sigmoid()) for own in completions_of(groups)]
