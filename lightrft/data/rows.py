"""Parse a user's row into chat messages and the media that they refer to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightrft.config.data import DataConfig
from lightrft.data.columns import SPAN, fill_template, find_columns, named_fields
from lightrft.data.media.segments import cut
from lightrft.errors import UserError
from lightrft.types import KINDS, Kind, Message

_ROLES = ("system", "user", "assistant")
_MOST_CHARACTERS = 2_000_000  # far past any context, and the tokenizer would take long to say so


@dataclass
class Row:
    """A parsed row: its columns, its chat messages and its undecoded media."""

    fields: dict[str, Any]  # the user's columns, plus the standard ones that go by another name
    messages: list[Message]
    media: list[tuple[Kind, Any]]  # not yet decoded, in the order of the messages
    reply: str | None  # a closing assistant turn, which is not part of the prompt

    def name(self, index: int) -> str:
        """Return the row's `id`, or else its index."""
        return str(index if self.fields.get("id") is None else self.fields["id"])


def parse_row(raw: Any, settings: DataConfig) -> Row:
    """Parse a raw row, applying `data.columns`, `data.template` and `data.system`."""
    fields = named_fields(raw, settings)
    unplaced = {kind: _as_list(fields.get(kind)) for kind in KINDS}
    prompt = fields.get("prompt")
    template, is_chat = settings.template, isinstance(prompt, list | tuple)
    answer = find_columns(tuple(raw), tuple(settings.columns.items())).get("answer", ("answer",))
    if template is not None and not is_chat:
        prompt = fill_template(template, fields, answer)
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        if "prompt" not in fields:
            raise UserError(f"no 'prompt' column; it has {list(fields)}. Name yours in data.columns.prompt")
        raise UserError(f"the prompt should be a string or a list of chat messages, not {prompt!r}")

    messages = [_message(turn) for turn in prompt]
    if template is not None and is_chat:
        _apply_template(messages, template, fields, answer)
    size = len(text_of(messages))
    if size > _MOST_CHARACTERS:
        raise UserError(f"the row has {size:,} characters of text, over the limit of {_MOST_CHARACTERS:,}. Shorten it")
    _place_markers(messages, [kind for kind in KINDS if kind in fields])
    reply = text_of([messages.pop()]) if messages[-1]["role"] == "assistant" else None
    first_user = next((message for message in messages if message["role"] == "user"), None)
    if first_user is None:
        raise UserError("the prompt has no user turn")
    placed = {part["type"] for message in messages for part in message["content"] if part.get("source") is None}
    first_user["content"][:0] = [{"type": kind} for kind in KINDS if kind not in placed for _ in unplaced[kind]]
    span = [fields.get(column) if settings.columns.get(column, "") is not None else None for column in SPAN]
    media = _with_span(_claim_media(messages, unplaced), *span)
    if not media and not text_of(messages).strip():
        raise UserError("the prompt is empty")
    if settings.system is not None and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": settings.system}))
    return Row(fields, messages, media, reply)


def closing_reply(turns: list[Any]) -> str:
    """Return the text of the assistant's turn that ends a list of chat messages."""
    last = _message(turns[-1])
    if last["role"] != "assistant":
        raise UserError("a reply in chat messages should end with the assistant's turn")
    return text_of([last])


def text_of(messages: list[Message]) -> str:
    """Join the text parts of chat messages."""
    return "".join(part.get("text", "") for message in messages for part in message["content"])


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes) and not value)


def _as_list(value: Any) -> list[Any]:
    if value is None or (isinstance(value, str) and not value):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping) or turn.get("role") not in _ROLES or turn.get("content") is None:
        raise UserError(f"a chat message needs a 'content' and a 'role' of {', '.join(_ROLES)}; got {turn!r:.80}")
    return {"role": turn["role"], "content": [_part(part) for part in _as_list(turn["content"])]}


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    given = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    # Qwen's parts may have no type.
    implied = [name for name in ("text", *KINDS) if name in given or f"{name}_url" in given]
    kind = str(given.get("type", implied[0] if len(implied) == 1 else None)).removesuffix("_url")
    if kind == "text" and isinstance(given.get("text"), str):
        return {"type": "text", "text": given["text"]}
    if kind not in KINDS:
        raise UserError(f"a message's part needs a 'type' of text, {', '.join(KINDS)}; got {part!r:.80}")
    if "base64" in given:
        given["url"] = f"data:;base64,{str(given['base64']).rpartition(',')[2]}"
    return {"type": kind, "source": _source(kind, given, is_part=True)}


def _source(kind: str, item: Any, is_part: bool = False) -> Any:
    """Unwrap a message's part or a column's item to its source and segment. None: it takes the column's next item."""
    if not isinstance(item, Mapping):
        return item
    keys = ("bytes", kind, f"{kind}_url", "path", "url")
    inner = next((item[key] for key in keys if not _is_blank(item.get(key))), None)
    source = item if item.get("array") is not None or (inner is None and not is_part) else _source(kind, inner)
    span = [item.get(f"{kind}_{key}") if item.get(key) is None else item[key] for key in SPAN]
    if any(time is not None for time in span) and (source is None or kind == "image"):
        raise UserError("start and end belong beside the path of a clip or video, or in columns of their own")
    return cut(source, *span)


def _with_span(media: list[tuple[Kind, Any]], start: Any, end: Any) -> list[tuple[Kind, Any]]:
    if start is None and end is None:
        return media
    if sum(kind != "image" for kind, _ in media) > 1:
        raise UserError("the row has start or end, and several recordings. Give each as {'path', 'start', 'end'}")
    return [(kind, source if kind == "image" else cut(source, start, end)) for kind, source in media]


def _apply_template(messages: list[Message], template: str, fields: dict[str, Any], answer: tuple[str, ...]) -> None:
    """Rewrite the user's last text with the template, in which `{prompt}` stands for that text."""
    user_turns = [message for message in messages if message["role"] == "user"]
    if not user_turns:
        return
    content = user_turns[-1]["content"]
    if not any(part["type"] == "text" for part in content):
        content.append(_part(""))
    last = next(part for part in reversed(content) if part["type"] == "text")
    last["text"] = fill_template(template, fields | {"prompt": last["text"]}, answer)


def _place_markers(messages: list[Message], kinds: list[Kind]) -> None:
    """Turn a marker such as `<image>` in a user's text into a media part, if the row has that column."""
    if not kinds:
        return
    for message in (message for message in messages if message["role"] == "user"):
        parts: list[dict[str, Any]] = []
        for part in message["content"]:
            pieces = re.split(f"<({'|'.join(kinds)})>", part.get("text", ""))  # text, kind, text, ...
            split = [{"type": piece} if index % 2 else _part(piece) for index, piece in enumerate(pieces) if piece]
            parts += split if len(pieces) > 1 else [part]
        message["content"] = parts


def _claim_media(messages: list[Message], unplaced: dict[Kind, list[Any]]) -> list[tuple[Kind, Any]]:
    """Give each media part its source, or else the next item of its kind's column. Every item must be used."""
    media = []
    for part in (part for message in messages for part in message["content"] if part["type"] != "text"):
        kind, source = part["type"], part.pop("source", None)
        if source is None and not unplaced[kind]:
            raise UserError(f"the prompt has more places for {kind} than the '{kind}' column has items")
        media.append((kind, _source(kind, unplaced[kind].pop(0)) if source is None else source))
    for kind, left in unplaced.items():
        if left:
            raise UserError(f"the '{kind}' column has {len(left)} more than the prompt has places for")
    return media
