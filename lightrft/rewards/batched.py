"""Functions in TRL's style: called once for a batch, by keyword, with a list for each argument."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import cache
from typing import Any

from lightrft.errors import UserError
from lightrft.rewards.base import Failure, Reward, Score, call_reward, samples_of
from lightrft.rewards.columns import columns_read
from lightrft.types import Group, completions_of

_BATCH_ARGUMENTS = {"prompts", "completions", "completion_ids"}
_TRL_ONLY = {"trainer_state", "log_metric", "log_extra", "environments"}


def is_batched(function: Callable[..., Any]) -> bool:
    """Return whether a reward function has TRL's signature, not (completion, row)."""
    parameters = inspect.signature(function).parameters
    only_keywords = [parameter.kind for parameter in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    return only_keywords or not _BATCH_ARGUMENTS.isdisjoint(parameters)


def batched_reward(name: str, function: Callable[..., Any]) -> Reward:
    """Wrap a TRL-style reward function, and work out which columns it needs."""
    parameters = inspect.signature(function).parameters.values()
    kwargs_name = next((param.name for param in parameters if param.kind is param.VAR_KEYWORD), "")
    named = {param.name: param for param in parameters if param.kind not in (param.VAR_KEYWORD, param.VAR_POSITIONAL)}
    needed = {key for key, param in named.items() if param.default is param.empty}
    needed |= set(columns_read(function, kwargs_name))
    if absent := needed & _TRL_ONLY:
        raise UserError(f"The reward '{name}' needs '{min(absent)}', which only TRL's trainer has. Make it optional.")
    if "prompt" in needed:
        raise UserError(f"The reward '{name}' scores a batch, so it gets 'prompts' and no 'prompt'.")
    columns = tuple(sorted(needed - _BATCH_ARGUMENTS))

    def score(groups: list[Group]) -> list[Score]:
        arguments, count = _arguments(groups, columns), len(completions_of(groups))
        form = "strings" if isinstance(groups[0].prompt.row["prompt"], str) else "lists of messages"
        try:
            values = function(**{key: value for key, value in arguments.items() if kwargs_name or key in named})
            if inspect.isawaitable(values):
                values = asyncio.run_coroutine_threadsafe(_awaited(values), _loop()).result()
        except Exception as error:
            hint = f" (like the prompts, its completions are {form})"
            hint = hint if isinstance(error, TypeError | AttributeError) else ""
            return [Failure(f"{type(error).__name__}: {error}{hint}")] * count
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
            raise UserError(f"The reward '{name}' returned {got} for {count} completions. Return a list, one for each.")
        return [None if value is None else call_reward(lambda result: result, value) for value in values]

    return Reward(name, score, columns, may_skip=True)


def _arguments(groups: list[Group], columns: tuple[str, ...]) -> dict[str, list[Any]]:
    samples = samples_of(groups)
    rows = [prompt.row for _, prompt in samples]
    names = {*columns, *(name for group in groups for name in group.prompt.row if isinstance(name, str))}
    return {name: [row.get(name) for row in rows] for name in names - {"prompt"}} | {
        # Copies, because such functions often append to the conversation.
        "prompts": [deepcopy(row["prompt"]) for row in rows],
        "completions": [
            text if isinstance(prompt.row["prompt"], str) else [{"role": "assistant", "content": text}]
            for text, prompt in samples
        ],
        "completion_ids": [list(completion.token_ids) for completion in completions_of(groups)],
    }


async def _awaited(values: Awaitable[Any]) -> Any:
    return await values


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Start one event loop for all batches (async clients bind to theirs), on a thread (a notebook runs its own)."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
