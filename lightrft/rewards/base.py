"""The `RewardFn` type, which scores a batch, and the text of a completion as rewards get it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from lightrft.data.rows import text_of
from lightrft.errors import Terminated
from lightrft.models.audio_model import AudioModel
from lightrft.types import Group, Message, Prompt
from lightrft.utils import distributed
from lightrft.utils.user_code import describe_error, user_traceback

_FIRST_TAG = re.compile(r"</?think>|<answer>|\\boxed|[\[{]|\Z")
_CONNECTION_ERRORS = {"ConnectionError", "ConnectError", "ClientConnectionError", "APIConnectionError"}


@dataclass(frozen=True)
class Failure:
    """A reward that could not be computed for one completion. It counts against the reply, unless it is an outage."""

    reason: str
    traceback: str = field(default="", compare=False)  # if a user's code raised
    is_abstention: bool = False  # it returned None or NaN, as a reward may for a completion that it cannot score
    is_outage: bool = False  # a service was unreachable, overloaded or down, whatever the reply

    @classmethod
    def of(cls, error: BaseException, hint: str = "") -> "Failure":
        """The failure of a reward that raised. Its `sys.exit` is one too, but that of a SIGTERM is raised again."""
        if isinstance(error, Terminated):
            raise error
        return cls(describe_error(error) + hint, user_traceback(error), is_outage=_is_outage(error))


def _is_outage(error: BaseException) -> bool:
    """Whether a user's own client found its service unreachable, overloaded or down."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status == 429 or status >= 500
    # Python's, requests', httpx's, aiohttp's and OpenAI's. A broken pipe may be a sandbox that the reply killed.
    names = {cls.__name__ for cls in type(error).__mro__}
    return bool(names & _CONNECTION_ERRORS) and not isinstance(error, BrokenPipeError)


class Itemized(NamedTuple):
    """A reward with the named parts that it was made of, which are only logged."""

    total: float
    parts: dict[str, float]


RewardValue = float | Itemized | Failure | None  # None: the reward does not apply to this completion
ScoreFn = Callable[[list[Group]], Sequence[RewardValue]]  # a score for each of `completions_of(groups)`


@dataclass(frozen=True, eq=False)
class RewardFn:
    """A named reward function of a batch, with what it needs from the data."""

    name: str
    score: ScoreFn
    columns: tuple[str, ...] = ()  # that the data must have
    check_row: Callable[[Prompt], object] | None = None  # raises UserError for a row it cannot grade
    read: Callable[[str, dict[str, Any]], str | None] | None = None  # the answer that it finds in a text, for a row
    perfect_replies: Callable[[dict[str, Any]], list[str]] | None = None  # a row's, which score 1
    is_binary: bool = False  # it gives 1 to a right answer and 0 to any other
    is_label_free: bool = False  # it reads no answer, so nothing but the guard notices a policy that collapses
    may_skip: bool = False  # some of its scores may be None
    bounds: tuple[float, float] | None = None  # its lowest and highest possible value, if they are known
    is_service: bool = False  # so its failures are no mistake in the user's code
    reads_media: bool = False  # the prompt's, so it cannot score a recording that is not in memory
    loads_weights: bool = False
    set_micro_batch_tokens: Callable[[int], None] | None = None  # of the model that it runs
    speech_models: tuple[AudioModel, ...] = ()  # that it runs, for the memory plan and the run's identity
    evaluate: Callable[[list[Group]], None] | None = None  # measures more of held-out completions, and pays nothing
    fingerprint: str | None = None  # of a user's code
    show_call: Callable[[list[Group]], str] | None = None  # how a user's function is called for these groups
    try_call: Callable[[Group], None] | None = None  # calls a user's function once, to learn what it needs
    bind_columns: Callable[[set[str]], Iterable[str]] = lambda _: ()  # takes the data's; returns more that it needs


class RewardRow(dict[str, Any]):
    """A row as a user's reward gets it. A built-in reward that is handed it also needs its prompt, as for box units."""

    prompt: Prompt

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy for another process is a plain dict, without the prompt's media."""
        return dict, (dict(self),)


def split_prefill(prompt: Prompt) -> tuple[list[Message], str]:
    """Return the conversation, and the start of the reply that the prompt already holds.

    That is a last assistant turn, after the `<think>` that a thinking model's chat template may have opened.
    """
    has_prefill = bool(prompt.messages) and prompt.messages[-1]["role"] == "assistant"
    messages, prefill = (prompt.messages[:-1], text_of(prompt.messages[-1:])) if has_prefill else (prompt.messages, "")
    template = prompt.text.rstrip().removesuffix(prefill.strip()).rstrip()
    if template.endswith("<think>") and "<think>" not in prefill:
        prefill = "<think>" + prefill
    return messages, prefill


def answer_text(prompt: Prompt, completion: str) -> str:
    """A completion as the built-in readers get it: after its prefill, from the first tag or bracket of that on."""
    _, prefill = split_prefill(prompt)
    first_tag = _FIRST_TAG.search(prefill)
    assert first_tag
    return prefill[first_tag.start() :] + completion


def samples_of(groups: list[Group]) -> list[tuple[str, Prompt]]:
    """Pair each whole reply, which is any prefill and the completion, with its prompt."""
    prefills = [split_prefill(group.prompt)[1] for group in groups]
    return [
        (prefill + completion.text, group.prompt)
        for group, prefill in zip(groups, prefills, strict=True)
        for completion in group.completions
    ]


def as_number(value: Any) -> float | Failure:
    """Return what a reward returned as a finite number, or else as a `Failure`."""
    if isinstance(value, Failure):
        return value
    try:
        if value is not None and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # the last two are a tensor's and a huge integer's
        return Failure(f"it returned {value!r:.60}, which is not a number")
    return Failure(f"it returned {value!r:.60}", is_abstention=True)


def call_reward(function: Callable[..., Any], *arguments: Any) -> float | Failure:
    """Call a built-in reward's function, and return its result as a finite number, or else a `Failure`."""
    try:
        return as_number(function(*arguments))
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


def per_answer(function: Callable[[str, Prompt], Any]) -> ScoreFn:
    """Adapt a built-in function of (`answer_text`, prompt) to score a batch."""
    return lambda groups: [
        call_reward(function, answer_text(group.prompt, completion.text), group.prompt)
        for group in groups
        for completion in group.completions
    ]


def ask_service(ask: Callable[[str, Prompt], Any], groups: list[Group], concurrency: int) -> list[float | Failure]:
    """Call `ask` on each whole reply and its prompt. `concurrency` is for all ranks together, but each has one."""
    threads = max(1, len(range(distributed.rank(), concurrency, distributed.world_size())))
    with ThreadPool(threads) as pool:  # its threads are daemons, so Ctrl-C waits for no request
        return pool.starmap(call_reward, [(ask, *sample) for sample in samples_of(groups)], chunksize=1)
