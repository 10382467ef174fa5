"""An engine whose samples are whole episodes. They run side by side, and each round of turns is one engine call."""

import math
from collections import deque
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from lightrft.agents.environment_pool import Fault, Pool
from lightrft.agents.tasks import observe
from lightrft.config import Config, longest_allowed
from lightrft.config.rollout import Sampling
from lightrft.data.order import derive_seed
from lightrft.errors import UserError
from lightrft.models.families.base import Family
from lightrft.models.policy import Policy
from lightrft.rollout import make_engine
from lightrft.rollout.builtin.sampler import sample_seeds
from lightrft.rollout.engine import Engine, text_of
from lightrft.rollout.support import check_prompt
from lightrft.types import Episode, Group, Media, Message, Prompt, Task, Turn
from lightrft.utils.cache import digest
from lightrft.utils.console import warn

Seen = tuple[list[Message], list[Media]]


@dataclass
class _Play:
    task: Prompt
    seed: int
    episode: Episode = field(default_factory=lambda: Episode([]))
    seen: list[Seen] = field(default_factory=list)  # each turn's observation


class Player:
    """All that needs no weights: it turns what environments answer into the model's prompts."""

    def __init__(self, config: Config, family: Family) -> None:
        assert config.agent
        self.config, self.settings, self.family, self.pool = config, config.agent, family, Pool(config.agent)

    def first_states(self, tasks: list[Prompt], new_tokens: int) -> list[Prompt | Fault]:
        states: list[Prompt | Fault] = []
        for start in range(0, len(tasks), self.settings.side_by_side):
            plays = dict(enumerate(_Play(task, 0) for task in tasks[start : start + self.settings.side_by_side]))
            found = self.advance(plays, {}, new_tokens)
            states += [found.get(slot) or Fault(str(play.episode.fault)) for slot, play in plays.items()]
        return states

    def advance(self, plays: dict[int, _Play], known: dict[Any, Prompt], new_tokens: int) -> dict[int, Prompt]:
        """Reset each slot's environment, or give it the last action. Returns the states of those that go on."""
        requests = {
            slot: ("step", play.episode.text) if play.episode.turns else ("reset", play.task.row)
            for slot, play in plays.items()
        }
        answers, states = self.pool.call(requests), {}
        for slot, play in plays.items():
            episode, answer = play.episode, answers[slot]
            try:
                if isinstance(answer, Fault):
                    raise UserError(answer.reason)
                observation, reward, is_done = _step_result(answer) if episode.turns else (answer, 0.0, False)
                episode.outcome += reward
                if not is_done and len(episode.turns) < self.settings.max_turns:
                    states[slot] = self._state(play, observation, known, new_tokens)
            except (UserError, OSError, UnicodeError) as error:
                episode.fault = str(error)
        return states

    def _state(self, play: _Play, observation: Any, known: dict[Any, Prompt], new_tokens: int) -> Prompt:
        """Equal states of a task are one `Prompt`, so that they are computed once, like a group's."""
        assert isinstance(play.task, Task)
        play.seen.append(observe(observation, play.task.base, self.family, self.config.data))
        first = 0 if self.settings.history is None else max(0, len(play.seen) - 1 - self.settings.history)
        system = self.config.data.system
        systems = [] if system is None else [{"role": "system", "content": [{"type": "text", "text": system}]}]
        systems += [own[0] for own, _ in play.seen if own[0]["role"] == "system"]
        messages: list[Message] = systems[-1:]
        media = []
        for at, (own_messages, own_media) in enumerate(play.seen[first:], first):
            messages += own_messages[own_messages[0]["role"] == "system" :]
            media += own_media
            for turn in play.episode.turns[at : at + 1]:
                messages.append({"role": "assistant", "content": [{"type": "text", "text": turn.action.text}]})
        key = play.task, digest(messages, [[item.data, item.sound and item.sound.data] for item in media])
        if key not in known:
            state = self.family.build_prompt(play.task.id, play.task.row, messages, media)
            length = len(state.token_ids)
            limits = self.config.data.max_prompt_tokens, (self.family.context_length or 2**31) - new_tokens
            if length > (limit := min(filter(None, limits))):
                raise UserError(f"a state has {length} tokens, over the limit of {limit}. Lower agent.history")
            check_prompt(self.config, self.family, state)
            known[key] = state
        return known[key]

    def close(self) -> None:
        self.pool.close()


class EpisodeEngine(Engine):
    def __init__(self, engine: Engine, player: Player) -> None:
        self.engine, self.player, self.has_own_weights = engine, player, engine.has_own_weights

    def sample(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> list[Group]:
        """A task's group has its first state for a prompt. A state, as a probe sends, is simply answered."""
        if not isinstance(prompts[0], Task):
            return self.engine.sample(prompts, seeds, sampling)
        plays = [
            [_Play(task, own) for own in sample_seeds(seed, sampling.samples)]
            for task, seed in zip(prompts, seeds, strict=True)
        ]
        self._play(deque(play for own in plays for play in own), sampling.model_copy(update={"samples": 1}))
        if lost := [play for own in plays for play in own if play.episode.fault]:
            count, example = len(prompts) * sampling.samples, f"task {lost[0].task.id}: {lost[0].episode.fault}"
            warn(f"{len(lost)} of {count} episodes were lost; {example}", any_rank=True)
        groups = []
        for task, own in zip(prompts, plays, strict=True):
            states = [turn.state for play in own for turn in play.episode.turns[:1]]
            groups.append(Group(replace([*states, task][0], index=task.index), [play.episode for play in own]))
        return groups

    def _play(self, waiting: deque[_Play], sampling: Sampling) -> None:
        plays: dict[int, _Play] = {}
        known: dict[Any, Prompt] = {}
        while plays or waiting:
            for slot in range(self.player.settings.side_by_side):
                if slot not in plays and waiting:
                    plays[slot] = waiting.popleft()
            states = self.player.advance(plays, known, sampling.max_new_tokens)
            plays = {slot: plays[slot] for slot in states}
            seeds = [derive_seed(play.seed, len(play.episode.turns)) for play in plays.values()]
            groups = self.engine.sample(list(states.values()), seeds, sampling) if states else []
            for play, group in zip(plays.values(), groups, strict=True):
                [action] = group.completions
                action.text = text_of(action, self.player.family)
                play.episode.add(Turn(group.prompt, action))

    def sync(self) -> None:
        self.engine.sync()

    def sleep(self) -> None:
        self.engine.sleep()

    def close(self) -> None:
        self.engine.close()


def open_player(config: Config, family: Family) -> AbstractContextManager[Player | None]:
    """Start an agent's environments, if the config has one."""
    return closing(Player(config, family)) if config.agent else nullcontext()


def open_engine(policy: Policy, config: Config, longest: int, logs: Path, player: Player | None) -> closing[Engine]:
    """Start the config's engine as `make_engine` does. With a `player`, its samples are whole episodes."""
    if player is None:
        return closing(make_engine(policy, config, longest, logs))
    engine = make_engine(policy, config, longest_allowed(config), logs)  # an agent's prompts are not known yet
    return closing(EpisodeEngine(engine, player))


def _step_result(answer: Any) -> tuple[Any, float, bool]:
    if not isinstance(answer, tuple) or len(answer) != 3:
        raise UserError(f"step should return (observation, reward, done), not {answer!r:.80}")
    observation, reward, is_done = (own.item() if getattr(own, "ndim", None) == 0 else own for own in answer)
    if not isinstance(reward, Real) or not math.isfinite(reward) or is_done not in (True, False):
        raise UserError(f"step returned the reward {reward!r:.40} and done {is_done!r:.40}")
    return observation, float(reward), bool(is_done)
