"""The data of a run: a `Prompt`, its `Completion`s in a `Group`, and each completion's `Experience`.

A sample is one flat sequence: a prompt's ids, and then a completion's. An *action* is a token of the completion that
the policy chose. Everything that trains is computed for the actions alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from easydict import EasyDict
from torch import Tensor

Modality = Literal["audio", "image", "video"]
MODALITIES: tuple[Modality, ...] = get_args(Modality)
# {"role", "content": [{"type": "text", "text"} or {"type": Modality}]}, and "trains": False on a turn not to be learnt.
# As in transformers, an assistant's may have "tool_calls". The first of a chat lists the schemas of any "tools".
Message = dict[str, Any]
# At a stop token, at the limit of tokens, at the limit of turns, or because what answers the model failed.
FinishReason = Literal["stop", "length", "turns", "error"]
Metrics = dict[str, Any]  # by the names that metrics.jsonl has


class Recording(NamedTuple):
    """A clip that is too long to hold in memory. It is decoded again whenever it is read."""

    samples: int
    digest: str  # of those
    blocks: Callable[[], Iterator[np.ndarray]]  # yields them in order, each block as float32 [samples]


@dataclass(eq=False)
class Media:
    """One decoded clip, picture or video."""

    modality: Modality
    source: str  # its path, or a note that it came from memory
    data: np.ndarray  # audio: float32 [samples]; image: uint8 [height, width, 3]; video: [frames, height, width, 3]
    rate: float = 0.0  # samples or frames a second
    cropped: bool = False
    sound: "Media | None" = None  # a video's, if the model hears it
    stored_rate: int = 0  # a clip's samples or a video's frames a second, as its file has them
    span: tuple[float, float] | None = None  # a segment's start and end in its source, in seconds
    stored_size: tuple[int, int] | None = None  # a picture's or frame's upright width and height, before any resize
    sampled_from: tuple[list[int], int, float] | None = None  # a video's frames' indices, of how many, at what rate
    recording: Recording | None = None  # all of a held-out clip that is over Whisper's 30 s. `data` has only those

    @property
    def seconds(self) -> float:
        """The length of a clip or video."""
        return (self.recording.samples if self.recording else len(self.data)) / self.rate


def seconds_of_sound(media: list[Media]) -> float:
    """The length of all clips and videos' sound tracks together."""
    clips = (item.sound or item for item in media)
    return sum(clip.seconds for clip in clips if clip.modality == "audio")


@dataclass(eq=False)
class Speech:
    """What a model that speaks has said in one completion."""

    text: str  # that it was to say
    clip: Media | None  # None if it cannot be decoded, and on the ranks that did not sample it
    seconds: float = 0.0
    pitch_spread: float | None = None  # in semitones
    fault: str | None = None  # why it ranks last, whatever the rewards would say
    heard: str | None = None  # by the recogniser that pays the reward
    eval_heard: str | None = None  # by the one that only evaluates

    def record(self) -> dict[str, Any]:
        """What the logs keep of it."""
        return {name: value for name, value in vars(self).items() if name != "clip" and value is not None}


class BoxUnits(NamedTuple):
    """How the model writes coordinates on one picture."""

    size: tuple[int, int]  # the upright file's width and height, in pixels
    frame: tuple[int, int]  # the same in the model's units, such as (1000, 1000)
    y_first: bool = False


class Votes(NamedTuple):
    """The answers of several replies to one row, for the reward `consensus`."""

    by: str  # how they compare: words, choice, math or exact
    answers: list[str | None]  # None where a reply has none


@dataclass(eq=False)
class Prompt:
    """One row, ready for the model. `Family.build_prompt` makes it."""

    id: str
    row: dict[str, Any]  # what rewards see
    messages: list[Message]
    text: str  # after the chat template, with one placeholder for each item of media
    token_ids: list[int]  # with the placeholders expanded
    media: list[Media]  # raw, for vLLM and SGLang
    model_kwargs: EasyDict  # the media's tensors: audio_values, feature_attention_mask, pixel_values, grids
    features: list[Tensor] | None = None  # a frozen encoder's output, kept for as long as the prompt lives
    index: int = -1  # its row in the data set, from which another rank can build it again
    augment_seed: int | None = None  # decides its augmentation and its options' order. None: the row as it is
    label: str = ""  # what messages call it, such as "row 3 (id x)"
    data_source: str = ""  # the named source that its row is from, which may have rewards of its own
    encoder_tokens: int = 0  # with an encoder-decoder: the encoder's outputs, which are not among `token_ids`
    needs_language: bool = False  # Whisper's, until `detect_languages` has put the clip's among its start tokens
    box_units: list[BoxUnits] = field(default_factory=list)  # of each picture, or else of each video
    unexpanded_ids: list[int] | None = None  # with one placeholder for each item, where `text` would not give them
    # For tools, which read a row's media again at its full size: each item as the row names it, and where paths start.
    sources: list[Any] = field(default_factory=list)
    base: Path = Path()
    text_to_say: str = ""  # for a model that speaks
    voice: Media | None = None  # the clip whose voice it is to speak in. Its codes are among `token_ids`
    votes: Votes | None = None  # the starting model's, if `consensus` trains on them

    def without_media(self) -> Self:
        """A light copy, to send to other ranks."""
        media = [replace(item, data=np.empty(0), sound=None, recording=None) for item in self.media]
        return replace(self, row={}, media=media, model_kwargs=EasyDict(), features=None, voice=None)

    def sliced(self, start: int, stop: int | None = None) -> Self:
        """A part of its tokens, which must hold all of its media."""
        model_kwargs = EasyDict(self.model_kwargs)
        for name, value in self.model_kwargs.items():
            if name.endswith("token_type_ids"):  # [1, tokens]
                model_kwargs[name] = value[:, start:stop]
        return replace(self, token_ids=self.token_ids[start:stop], model_kwargs=model_kwargs, features=None)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank encodes the media for itself."""
        return vars(self) | {"features": None, "sources": []}


class MediaSpan(NamedTuple):
    """Tokens of a sequence that hold media, such as a chat's later turns. The family builds them as a prompt."""

    start: int  # the index of its first token in that sequence
    inputs: Prompt  # its ids, media and model kwargs

    @property
    def stop(self) -> int:
        """The index after its last token."""
        return self.start + len(self.inputs.token_ids)

    def moved(self, by: int) -> "MediaSpan":
        """The same span in a sequence that has `by` more tokens before it."""
        return MediaSpan(self.start + by, self.inputs)


class TimedText(NamedTuple):
    """A segment of a transcript, with its times in seconds from the start of its file."""

    start: float
    end: float
    text: str


@dataclass(eq=False)
class Completion:
    """Everything after the group's prompt, for one sample, and later its rewards and its experience."""

    token_ids: list[int]  # as sampled or appended, never tokenised again. With the stop token if one came
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one for each action
    finish_reason: FinishReason | None = "stop"  # None while it is being sampled
    # For each token: false for a user's turn, a tool's result and the template's own tokens. By default all are true.
    action_mask: list[bool] = field(default_factory=list)
    media: list[MediaSpan] = field(default_factory=list)  # that came among its tokens, in order
    # Where the history is rewritten at each turn, no one sequence holds it. These then train in its place.
    turns: list["Turn"] = field(default_factory=list)
    error: str | None = None  # the reason, if `finish_reason` is "error"
    has_cut_reply: bool = False  # whether a reply before the last one reached the limit of tokens
    messages: list[Message] = field(
        default_factory=list
    )  # with tools: its replies and results, as TRL's rewards get them
    environment: Any = None  # the `Instance` of an `environment_factory` that it ran in
    experience: "Experience | None" = None
    text: str = ""
    speech: Speech | None = None  # its tokens as sound, with a model that speaks
    rewards: dict[str, float | None] = field(default_factory=dict)  # None where that reward failed
    reward: float | None = None  # their weighted sum; None if any failed
    advantage: float = 0.0  # the mean of its actions', for the log
    trains: bool = True  # false if it is only there for the critic's value of its prompt
    answer: str | None = None  # what a built-in reward read from the text; None if it found no answer
    errors: dict[str, str] = field(default_factory=dict)  # by name, why a reward failed
    weights: dict[str, float] = field(default_factory=dict)  # by name, of the rewards that make up `reward`
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)  # of the rewards, for a model that speaks
    failures: list[str] = field(default_factory=list)  # the rewards that this reply made fail. An outage is not one
    data_source: str = ""  # its prompt's, once it is scored
    segments: list[TimedText] | None = None  # of a transcript that was decoded with time stamps

    def __post_init__(self) -> None:
        self.action_mask = self.action_mask or [True] * len(self.token_ids)

    @property
    def action_ids(self) -> list[int]:
        """The tokens that the policy chose."""
        return [token for token, is_action in zip(self.token_ids, self.action_mask, strict=True) if is_action]

    @property
    def action_count(self) -> int:
        """Its length, as every loss, penalty and metric counts it."""
        return sum(self.action_mask)

    @property
    def truncated(self) -> bool:
        """Whether it, or any of its turns, was cut off at the length limit."""
        is_cut = self.finish_reason == "length" or self.has_cut_reply
        return is_cut or any(turn.action.truncated for turn in self.turns)

    @property
    def longest_reply(self) -> int:
        """The most actions in a row, which is what `max_new_tokens` bounds."""
        masks = (sequence.action_mask for sequence in self.sequences)
        return max(sum(run) for mask in masks for _, run in groupby(mask))

    @property
    def sequences(self) -> list["Completion"]:
        """What trains: the completion itself, or else each of its turns."""
        return [turn.action for turn in self.turns] or [self]

    def append_action(self, token_id: int, logprob: float) -> None:
        """Append a token that the policy has chosen."""
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.action_mask.append(True)

    def append_observation(self, observation: Prompt) -> None:
        """Append tokens that the policy did not choose, with their media."""
        if observation.media:
            self.media.append(MediaSpan(len(self.token_ids), observation))
        self.token_ids += observation.token_ids
        self.action_mask += [False] * len(observation.token_ids)

    def drop_media(self) -> None:
        """Free the media of a completion that will not train."""
        self.turns = [Turn(prompt.without_media(), action) for prompt, action in self.turns]
        self.speech = self.speech and replace(self.speech, clip=None)
        for sequence in (self, *self.sequences):
            sequence.media, sequence.messages = [], []

    def __getstate__(self) -> dict[str, Any]:
        """Only the rewards read the results, the environment and the sound, on the rank that sampled it."""
        replies = [message for message in self.messages if message["role"] == "assistant"]
        speech = self.speech and replace(self.speech, clip=None)
        return vars(self) | {"messages": replies, "environment": None, "speech": speech}

    def update_experience(self, **columns: Tensor) -> None:
        """Set fields of its experience, each [actions]. The first call begins that experience."""
        self.experience = replace(self.experience or Experience.from_completion(self), **columns)


class Turn(NamedTuple):
    """One reply of a multi-turn sample, with the whole prompt that it answered."""

    prompt: Prompt
    action: Completion


@dataclass(eq=False)
class Group:
    """A prompt and its completions: the unit of sampling, of advantages and of each forward pass."""

    prompt: Prompt
    completions: list[Completion]
    rank: int = 0  # the process that holds its media and computes its gradient
    is_padding: bool = False  # it only keeps this rank in step with the others, and has no weight in the loss


@dataclass(frozen=True, eq=False)
class Experience:
    """What the loss needs of one completion, or of several end to end. Each tensor but `lengths` is [actions]."""

    token_ids: Tensor
    lengths: Tensor  # [completions]
    rollout_logprobs: Tensor  # from the engine that sampled it
    advantages: Tensor
    loss_mask: Tensor  # 1 where the policy loss applies. The KL and entropy terms apply to every action
    loss_weight: Tensor  # of each token in its update's loss, which is a weighted sum
    old_logprobs: Tensor | None = None  # from the policy before this step's updates. None: it has not changed yet
    old_entropy: Tensor | None = None  # from the same pass
    ref_logprobs: Tensor | None = None  # with a KL term
    teacher_logprobs: Tensor | None = None  # with a teacher
    values: Tensor | None = None  # with a critic: the value before each token
    returns: Tensor | None = None  # with a critic: its target

    @classmethod
    def from_completion(cls, completion: Completion) -> Self:
        """The experience before any pass: no advantages yet, nothing masked, and no weight."""
        count = completion.action_count
        return cls(
            token_ids=torch.tensor(completion.action_ids),
            lengths=torch.tensor([count]),
            rollout_logprobs=torch.tensor(completion.logprobs),
            advantages=torch.zeros(count),
            loss_mask=torch.ones(count),
            loss_weight=torch.zeros(count),
        )

    @classmethod
    def cat(cls, experiences: Sequence[Self], device: torch.device | None = None) -> Self:
        """Join experiences end to end, on `device`."""
        joined = {}
        for name in (column.name for column in fields(cls)):
            tensors = [getattr(experience, name) for experience in experiences]
            if all(tensor is not None for tensor in tensors):
                joined[name] = torch.cat(tensors).to(device)
        return cls(**joined)

    def log_ratio(self, logprobs: Tensor) -> Tensor:
        """log(policy / old policy), from the policy's present `logprobs`."""
        return logprobs - (logprobs.detach() if self.old_logprobs is None else self.old_logprobs)


def completions_of(groups: list[Group]) -> list[Completion]:
    """All the groups' completions, in order."""
    return [completion for group in groups for completion in group.completions]


def experiences_of(completions: Sequence[Completion]) -> list[Experience]:
    """The experience of each of the completions that has one."""
    return [completion.experience for completion in completions if completion.experience]


def by_prompt(groups: list[Group]) -> list[Group]:
    """Regroup as the model reads them: a completion that has turns gives way to those, each under its own prompt."""
    regrouped: dict[Prompt, Group] = {}
    for group in groups:
        for completion in group.completions:
            for prompt, sequence in completion.turns or [Turn(group.prompt, completion)]:
                regrouped.setdefault(prompt, Group(prompt, [], group.rank)).completions.append(sequence)
    return list(regrouped.values())
