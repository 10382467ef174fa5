"""An agent's phase: roll out and label, as any step does; then add replay, train, and propose the next tasks."""

import json
import math
import random
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any

from lightrft import ranks
from lightrft.console import say, warn
from lightrft.data.order import derive_seed
from lightrft.data.tasks import Tasks
from lightrft.errors import RunError
from lightrft.rollout.environments.episodes import EpisodeEngine
from lightrft.rollout.environments.proposer import Fields, find_proposer
from lightrft.training.checkpoint import read_state
from lightrft.training.experience import only
from lightrft.training.guards import Guard
from lightrft.training.optimizer import Named
from lightrft.training.replay import ReplayStore, choose
from lightrft.training.rl import RLTrainer
from lightrft.training.stopwatch import Stopwatch
from lightrft.training.trainer import Metrics
from lightrft.types import Completion, Group, Prompt, by_state, completions_of, episodes_of

_CANDIDATES = 2  # that a proposer is asked for, for each task that is wanted


class AgentTrainer(RLTrainer):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        tasks, engine = self.rollouts.dataset, self.rollouts.engine
        assert self.config.agent and isinstance(tasks, Tasks) and isinstance(engine, EpisodeEngine)
        self.settings, self.tasks, self.player = self.config.agent, tasks, engine.player
        self.store = ReplayStore(self.run.path / "replay", self.learner.policy.family)
        self.proposer = self.settings.curriculum and find_proposer(self.settings.curriculum)
        held_out = self.eval_set if self.proposer else None
        self.held_out = {_content(held_out.row(index).fields) for index in held_out.usable} if held_out else set()
        self.episode_guard, self.proposer_guard, self.proposer_fault = Guard(), Guard(), ""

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
            metrics["logprob_gap"] *= (
                1 + sum(len(own.turns[0].action.token_ids) for own in episodes_of(replayed)) / fresh
            )
        with timed("propose"):
            counts |= self._propose(step, sampled)
        line = "{tasks} tasks, {episodes} episodes, {pairs} pairs, {replayed_pairs} replayed pairs".format(**counts)
        say(f"Phase {step}: {line}")
        return metrics | counts

    def check(self, step: int, metrics: Metrics) -> None:
        lost = "Every episode was lost" if metrics["lost_episodes"] == metrics["episodes"] else None
        self.episode_guard.observe(lost, lambda: "Mend the environment, or raise agent.timeout.")
        self.proposer_guard.observe(self.proposer_fault or None, lambda: "Mend agent.curriculum.proposer.")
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

    def _propose(self, step: int, sampled: list[Group]) -> Metrics:
        """Set the tasks that the next phase takes first."""
        if not (settings := self.settings.curriculum):
            return {}
        labelled = [[own for own in group.completions if own.reward is not None] for group in sampled]
        shares = [fmean(map(self.rewards.has_succeeded, own)) if own else 1 for own in labelled]
        worst_first = sorted(zip(shares, sampled, strict=True), key=lambda pair: pair[0])
        failed = [self.tasks.row(group.prompt.index).fields for share, group in worst_first if share < 1]
        wanted = math.ceil(settings.share * self.config.rollout.prompts)
        self.proposer_fault, new = ranks.first_does(lambda: self._new_tasks(step, failed, _CANDIDATES * wanted))
        self.tasks.proposed, self.tasks.proposed_for = new, (step + 1, self.config.train.seed)

        candidates = [self.tasks.prompt(len(self.tasks.rows) + at) for at in range(len(new))]
        states = ranks.joined(self.player.first_states(ranks.own(candidates), self.config.rollout.max_new_tokens))
        playable = [(task, state) for task, state in zip(new, states, strict=True) if isinstance(state, Prompt)]
        if faults := [state.reason for state in states if not isinstance(state, Prompt)]:
            warn(f"{len(faults)} of {len(new)} proposed tasks do not start; {faults[0]}")
        if self.algorithm.is_webrl:
            groups = self.experience.measure([Group(state, [Completion([0])]) for _, state in playable], "values")
            values = [float(own.per_token["values"].sigmoid()) for own in completions_of(groups)]
            is_apt = [settings.min_value <= value <= settings.max_value for value in values]
            playable = [own for own, is_kept in zip(playable, is_apt, strict=True) if is_kept]
        self.tasks.proposed = [task for task, _ in playable[:wanted]]
        return {"failed_tasks": len(failed), "proposed_tasks": len(new), "accepted_tasks": len(self.tasks.proposed)}

    def _new_tasks(self, step: int, failed: list[Fields], count: int) -> tuple[str, list[Fields]]:
        """Why the proposer failed, if it did, and its distinct tasks as a checkpoint will hold them."""
        assert self.proposer
        try:
            tasks = self.proposer(deepcopy(failed), count) if failed else []
            if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
                raise RunError(f"it should return a list of dicts, not {tasks!r:.80}")
            distinct = dict.fromkeys(json.dumps(task | {"id": None}, allow_nan=False) for task in tasks)
        except Exception as error:
            return f"The proposer failed, so the next tasks are the data's ({type(error).__name__}: {error})", []
        tasks = [task for task in map(json.loads, distinct) if _content(task) not in self.held_out]
        if len(tasks) < len(distinct):
            warn(f"{len(distinct) - len(tasks)} proposed tasks are left out, because they are held-out tasks.")
        return "", [task | {"id": f"proposed-{step}-{at}"} for at, task in enumerate(tasks)]


def _content(task: Fields) -> frozenset[tuple[str, str]]:
    """As text, because a CSV file's 7 is a proposer's 7."""
    return frozenset((str(key), str(value)) for key, value in task.items() if key != "id")
