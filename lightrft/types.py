"""The vocabulary of a run. A `Group` holds one `Prompt` and its `Completion`s from the data set to the loss."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from easydict import EasyDict
from torch import Tensor

Kind = Literal["audio", "image", "video"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Message = dict[str, Any]  # {"role", "content": [{"type": "text", "text"} or {"type": Kind}]}


@dataclass(eq=False)
class Media:
    """One decoded clip, picture or video."""

    kind: Kind
    source: str  # its path, or a note that it came from memory
    data: np.ndarray  # audio: float32 [samples]; image: uint8 [height, width, 3]; video: [frames, height, width, 3]
    rate: float = 0.0  # samples or frames a second
    cropped: bool = False
    sound: "Media | None" = None  # a video's, if `data.video.sound` is on
    stored_rate: int = 0  # a clip's, before resampling
    span: tuple[float, float] | None = None  # a segment's start and end in its source, in seconds


@dataclass(eq=False)
class Prompt:
    id: str
    row: dict[str, Any]  # what rewards see
    messages: list[Message]
    text: str  # after the chat template, with one placeholder for each item of media
    token_ids: list[int]  # with the placeholders expanded
    media: list[Media]
    inputs: EasyDict  # the model's other kwargs: audio_values, feature_attention_mask, pixel_values, grids
    features: list[Tensor] | None = None  # a frozen encoder's output, kept for as long as the prompt lives
    index: int = -1  # its row in the data set, from which another rank can build it again

    def without_media(self) -> Self:
        media = [replace(item, data=np.empty(0), sound=None) for item in self.media]
        return replace(self, row={}, media=media, inputs=EasyDict(), features=None)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank has another device."""
        return vars(self) | {"features": None}


@dataclass(eq=False)
class Task(Prompt):
    """A row that an agent's environment is reset with. It has no tokens."""

    base: Path = Path()  # where the relative paths of its observations start


@dataclass(eq=False)
class Completion:
    token_ids: list[int]  # as sampled, with the stop token if one came
    logprobs: list[float] = field(default_factory=list)  # the sampler's
    truncated: bool = False
    text: str = ""
    rewards: dict[str, float | None] = field(default_factory=dict)  # None where that reward failed
    reward: float | None = None  # their weighted sum; None if any failed
    advantage: float = 0.0  # the mean of its tokens', for the log
    per_token: dict[str, Tensor] = field(default_factory=dict)  # what the loss needs, each [tokens] on the host
    weight: float = 0.0  # of each of its tokens in its update's loss
    trains: bool = True  # false if it is only there for its state's value


class Turn(NamedTuple):
    state: Prompt
    action: Completion


@dataclass(eq=False)
class Episode(Completion):
    """An agent's completion: the tokens of all its actions, and the text of the last."""

    turns: list[Turn] = field(default_factory=list)
    outcome: float = 0.0  # the sum of the environment's rewards
    fault: str | None = None  # why it was lost

    @classmethod
    def of(cls, turns: list[Turn], reward: float | None) -> Self:
        episode = cls([], reward=reward)
        for turn in turns:
            episode.add(turn)
        return episode

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.token_ids += turn.action.token_ids
        self.logprobs += turn.action.logprobs
        self.text, self.truncated = turn.action.text, self.truncated or turn.action.truncated


@dataclass(eq=False)
class Group:
    prompt: Prompt
    completions: list[Completion]
    rank: int = 0  # the process that holds its media and computes its gradient


def completions_of(groups: list[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def episodes_of(groups: list[Group]) -> list[Episode]:
    return [own for own in completions_of(groups) if isinstance(own, Episode)]


def actions_of(completion: Completion) -> list[Completion]:
    return [turn.action for turn in completion.turns] if isinstance(completion, Episode) else [completion]


def by_state(groups: list[Group]) -> list[Group]:
    """What the model sees. A group of episodes becomes a group for each state, with the actions taken in it."""
    states: dict[Prompt, Group] = {}
    for group in groups:
        for own in group.completions:
            for state, action in own.turns if isinstance(own, Episode) else [(group.prompt, own)]:
                states.setdefault(state, Group(state, [], group.rank)).completions.append(action)
    return list(states.values())
