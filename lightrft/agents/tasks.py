"""A data set of an agent's tasks. Its rows go to an environment, whose observations are what the model reads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydict import EasyDict

from lightrft.config.data import DataConfig
from lightrft.data.columns import named_fields
from lightrft.data.dataset import Dataset, Reader, decode
from lightrft.data.rows import Row, parse_row
from lightrft.errors import UserError
from lightrft.types import KINDS, Media, Message, Task


class Tasks(Dataset):
    holds_tasks = True
    proposed: Sequence[dict[str, Any]] = ()  # they follow the rows, and come first in the next phase
    proposed_for = (0, 0)  # that phase, and the seed of its rows

    def row(self, index: int) -> Row:
        is_proposed = index >= len(self.rows)
        fields = self.proposed[index - len(self.rows)] if is_proposed else named_fields(self.rows[index], self.settings)
        # The check finds a task in another set, and a resumed run's tasks, by its text.
        text = json.dumps({str(key): own for key, own in fields.items() if key != "id"}, default=_type_name)
        return Row(fields, [{"role": "user", "content": [{"type": "text", "text": text}]}], [], None)

    def rows_for_step(self, step: int, size: int, seed: int) -> list[int]:
        count = len(self.proposed) if (step, seed) == self.proposed_for else 0
        return [*range(len(self.rows), len(self.rows) + count), *super().rows_for_step(step, size, seed)][:size]

    def _prepared(self, index: int, row: Row, media: list[Media]) -> Task:
        base = self.place(index if index < len(self.rows) else 0)[0].base
        return Task(row.name(index), row.fields, row.messages, "", [], [], EasyDict(), index=index, base=base)


def observe(observation: Any, base: Path, reader: Reader, settings: DataConfig) -> tuple[list[Message], list[Media]]:
    """An observation has a row's form: a string, chat messages, or a `prompt` with media beside it."""
    raw = observation if isinstance(observation, Mapping) else {"prompt": observation}
    if unread := [key for key in raw if key not in ("prompt", *KINDS)]:
        raise UserError(f"an observation has prompt, {', '.join(KINDS)}, but no '{unread[0]}'")
    if isinstance(prompt := raw.get("prompt", ""), str):  # it is text, even if it is empty or looks like JSON
        prompt = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
        if raw.keys() <= {"prompt"}:
            return prompt, []
    row = parse_row({**raw, "prompt": prompt}, DataConfig())
    if row.reply is not None:
        raise UserError("an observation cannot end with the assistant's turn")
    return row.messages, [decode(*item, base, reader, settings) for item in row.media]


def _type_name(value: Any) -> str:
    return type(value).__name__
