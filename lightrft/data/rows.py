"""A user's row becomes chat messages and the media that they refer to."""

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
    fields: dict[str, Any]  # the user's columns, and ours beside those that go by another name
    messages: list[Message]
    media: list[tuple[Kind, Any]]  # not yet decoded, in the order of the messages
    reply: str | None  # a closing assistant turn, which is not part of the prompt

    def name(self, index: int) -> str:
        return str(index if self.fields.get("id") is None else self.fields["id"])


def parse_row(raw: Any, settings: DataConfig) -> Row:
    fields = named_fields(raw, settings)
    waiting = {kind: _as_list(fields.get(kind)) for kind in KINDS}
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
    if (size := len(text_of(messages))) > _MOST_CHARACTERS:
        raise UserError(f"the row has {size:,} characters of text, over the limit of {_MOST_CHARACTERS:,}. Shorten it")
    _place_markers(messages, [kind for kind in KINDS if kind in fields])
    reply = text_of([messages.pop()]) if messages[-1]["role"] == "assistant" else None
    first_user = next((message for message in messages if message["role"] == "user"), None)
    if first_user is None:
        raise UserError("the prompt has no user turn")
    placed = {part["type"] for message in messages for part in message["content"] if part.get("source") is None}
    first_user["content"][:0] = [{"type": kind} for kind in KINDS if kind not in placed for _ in waiting[kind]]
    span = [fields.get(own) if settings.columns.get(own, "") is not None else None for own in SPAN]
    media = _with_span(_claim_media(messages, waiting), *span)
    if not media and not text_of(messages).strip():
        raise UserError("the prompt is empty")
    if settings.system is not None and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": settings.system}))
    return Row(fields, messages, media, reply)


def closing_reply(turns: list[Any]) -> str:
    if (last := _message(turns[-1]))["role"] != "assistant":
        raise UserError("a reply in chat messages should end with the assistant's turn")
    return text_of([last])


def text_of(messages: list[Message]) -> str:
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
    implied = [
        own for own in ("text", *KINDS) if own in given or f"{own}_url" in given
    ]  # Qwen's parts may have no type
    kind = str(given.get("type", implied[0] if len(implied) == 1 else None)).removesuffix("_url")
    if kind == "text" and isinstance(given.get("text"), str):
        return {"type": "text", "text": given["text"]}
    if kind not in KINDS:
        raise UserError(f"a message's part needs a 'type' of text, {', '.join(KINDS)}; got {part!r:.80}")
    if "base64" in given:
        given["url"] = f"data:;base64,{str(given['base64']).rpartition(',')[2]}"
    return {"type": kind, "source": _source(kind, given, is_part=True)}


def _source(kind: str, item: Any, is_part: bool = False) -> Any:
    """What a part or a column's item wraps, with its segment. A part that names nothing takes the column's next."""
    if not isinstance(item, Mapping):
        return item
    keys = ("bytes", kind, f"{kind}_url", "path", "url")
    inner = next((item[key] for key in keys if not _is_blank(item.get(key))), None)
    source = item if item.get("array") is not None or (inner is None and not is_part) else _source(kind, inner)
    span = [item.get(f"{kind}_{own}") if item.get(own) is None else item[own] for own in SPAN]
    if any(own is not None for own in span) and (source is None or kind == "image"):
        raise UserError("start and end belong beside the path of a clip or video, or in columns of their own")
    return cut(source, *span)


def _with_span(media: list[tuple[Kind, Any]], start: Any, end: Any) -> list[tuple[Kind, Any]]:
    if start is None and end is None:
        return media
    if sum(kind != "image" for kind, _ in media) > 1:
        raise UserError("the row has start or end, and several recordings. Give each as {'path', 'start', 'end'}")
    return [(kind, source if kind == "image" else cut(source, start, end)) for kind, source in media]


def _apply_template(messages: list[Message], template: str, fields: dict[str, Any], answer: tuple[str, ...]) -> None:
    """In chat messages it rewrites the user's last text, for which `{prompt}` then stands."""
    for message in [message for message in messages if message["role"] == "user"][-1:]:
        if not (texts := [part for part in message["content"] if part["type"] == "text"]):
            message["content"] += (texts := [_part("")])
        texts[-1]["text"] = fill_template(template, fields | {"prompt": texts[-1]["text"]}, answer)


def _place_markers(messages: list[Message], kinds: list[Kind]) -> None:
    """`<image>` in a user's text is the place of an image, if the row has that column. Otherwise it stays text."""
    if not kinds:
        return
    for message in (message for message in messages if message["role"] == "user"):
        parts: list[dict[str, Any]] = []
        for part in message["content"]:
            pieces = re.split(f"<({'|'.join(kinds)})>", part.get("text", ""))  # text, kind, text, ...
            split = [{"type": own} if at % 2 else _part(own) for at, own in enumerate(pieces) if own]
            parts += split if len(pieces) > 1 else [part]
        message["content"] = parts


def _claim_media(messages: list[Message], waiting: dict[Kind, list[Any]]) -> list[tuple[Kind, Any]]:
    """Each media part's own source, or else the next item of its kind's column. Every item must find a place."""
    media = []
    for part in (part for message in messages for part in message["content"] if part["type"] != "text"):
        kind, source = part["type"], part.pop("source", None)
        if source is None and not waiting[kind]:
            raise UserError(f"the prompt has more places for {kind} than the '{kind}' column has items")
        media.append((kind, _source(kind, waiting[kind].pop(0)) if source is None else source))
    for kind, left in waiting.items():
        if left:
            raise UserError(f"the '{kind}' column has {len(left)} more than the prompt has places for")
    return media
