"""Parse a user's row into chat messages and undecoded media. `parse_row` is the whole path.

`columns` and `layouts` find the standard columns. `chats`, `tool_calls` and `merge` make one chat of them, `media`
places the items in it, and `unread` refuses what none of those acted on.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightrft.config.data import DataConfig
from lightrft.data.rows.boxes import box_fields
from lightrft.data.rows.chats import parse_history, parse_message, parse_part, parse_turns, text_of
from lightrft.data.rows.choices import lettered_choices
from lightrft.data.rows.columns import (
    as_list,
    column_value,
    fill_template,
    find_columns,
    is_blank,
    is_configured,
    named_fields,
    optional_column,
    shown_columns,
    template_columns,
)
from lightrft.data.rows.layouts import clip_in_column, infer_columns
from lightrft.data.rows.media import Item, compared_media, cut_to_segment, media_source, place_media, refuse_newer_forms
from lightrft.data.rows.merge import ONLY_TEXT_IS_COMPARED, merge_chats, reply_text
from lightrft.data.rows.times import is_transcript, refuse_span_labels
from lightrft.data.rows.tool_calls import functions_of, pair_results, parse_schemas
from lightrft.data.rows.unread import (
    consume_item_keys,
    consume_turn_keys,
    reasoning_of,
    refuse_unread,
    refuse_unread_columns,
)
from lightrft.data.sources.table import Cells
from lightrft.errors import UserError
from lightrft.types import Message

__all__ = ["Row", "add_speech_columns", "closing_reply", "compared_media", "parse_row", "text_of"]

_TRANSCRIPT_COLUMNS = ("answer", "completion", "chosen")
_MOST_CHARACTERS = 2_000_000  # far past any context, and the tokenizer would take long to say so
_MOST_PREFILL_CHARACTERS = 200  # a longer turn that leaves a tag open is a reply that was cut off


@dataclass
class Row:
    """A parsed row: its columns, its chat messages and its undecoded media."""

    fields: dict[str, Any]  # the user's columns, plus the standard ones that go by another name
    messages: list[Message]  # a last turn of the assistant's is a prefill, which the completion continues
    media: list[Item]  # not yet decoded, in the order of the messages
    reply: str | None  # a closing assistant turn that is not part of the prompt
    inferred: tuple[str, ...] = ()  # those of `fields` that come from the row's layout
    trains_reply: bool = True  # false if its reply is marked `weight: 0` or `loss: false`
    trained_turns: tuple[int, ...] = ()  # the indices of the earlier messages that `sft` learns too
    why_untrained: str | None = None  # if `sft` must not learn from the row at all
    reply_calls: Sequence[dict[str, Any]] = ()  # the tool calls that end its reply, or its `completion`
    is_for_recognizer: bool = False  # to which its text is context, such as hot words, and never a question
    clips: dict[str, Any] = field(default_factory=dict)  # for a model that speaks: `speech` and `voice`, undecoded
    text_to_say: str = ""  # for such a model, if a template adds to it

    def name(self, index: int) -> str:
        """Return the id that files store: the row's `id`, or else its index. Messages use `Dataset.label`."""
        return str(index if self.fields.get("id") is None else self.fields["id"])

    def is_greeting(self, turn: int) -> bool:
        """Return whether an assistant's turn comes before any user's. It answers nothing, and so is never sampled."""
        return all(earlier["role"] == "system" for earlier in self.messages[:turn])

    @property
    def is_silent(self) -> bool:
        """Whether its transcript is empty, which says that nothing is spoken in its clip. A null one is missing."""
        texts = [text for text in (self.reply, *map(self.fields.get, _TRANSCRIPT_COLUMNS)) if text is not None]
        is_empty = bool(texts) and all(isinstance(text, str) and not text.strip() for text in texts)
        return is_empty and self.asks_for_transcript

    @property
    def asks_for_transcript(self) -> bool:
        """Whether it has a clip, and either no question or one for the words that are spoken."""
        question = text_of(self.messages)
        has_clip = any(modality == "audio" for modality, _ in self.media)
        return has_clip and (self.is_for_recognizer or not question.strip() or is_transcript(question))

    def add_inferred(self, columns: dict[str, Any]) -> None:
        """Set columns that follow from the row's others."""
        self.inferred += tuple(name for name in columns if name not in self.fields)
        self.fields |= columns


def parse_row(
    raw: Any, settings: DataConfig, needs_prompt: bool = True, is_observation: bool = False, may_be_empty: bool = False
) -> Row:
    """Parse a raw row, applying `data.columns`, `data.template` and `data.system`.

    An observation's text comes from outside, such as a web page, so no path in it is opened, and no URL is fetched.
    """
    # 1. The standard columns, under the user's names or a known layout's.
    fields = named_fields(raw, settings)
    inferred = infer_columns(fields, settings, needs_prompt)
    fields |= inferred
    refuse_unread_columns(fields, settings)

    # 2. One chat, from all the columns that hold turns, and the template.
    prompt_turns = parse_turns(fields["prompt"]) if isinstance(fields.get("prompt"), list | tuple) else []
    chat = list(prompt_turns)
    completion_turn: Message = {}
    if not settings.is_legacy_run:
        chat, completion_turn = merge_chats(chat, fields, settings)
    answer_path = find_columns(tuple(raw), tuple(settings.columns.items())).get("answer", ("answer",))
    messages = _build_messages(chat, fields, settings, answer_path, needs_prompt and not may_be_empty)
    schemas = [] if is_observation else _read_tools(messages, fields, settings, is_chat=bool(chat))
    size = len(text_of(messages))
    if size > _MOST_CHARACTERS:
        raise UserError(f"the row has {size:,} characters of text, over the limit of {_MOST_CHARACTERS:,}. Shorten it")

    # 3. A closing assistant turn is the reply, and no part of the prompt.
    closing = _pop_closing_turn(messages, False if is_observation else settings.prefill)
    reply = None if closing is None else reply_text(closing, settings)
    for message in messages:
        consume_turn_keys(message, settings)

    # 4. The media, and then the system prompt.
    media = cut_to_segment(place_media(messages, fields, settings, is_observation), fields, settings)
    if not (media or text_of(messages).strip() or may_be_empty):
        raise UserError("the prompt is empty" if needs_prompt else f"the row has no media. It has {list(fields)}")
    if settings.is_legacy_run and settings.skip_bad_rows:
        refuse_newer_forms(media, fields, settings)
    _add_system_turn(messages, fields, settings, is_layout=bool(inferred.keys() & {"prompt", "system"}))
    if schemas:
        messages[0]["tools"] = schemas
    row = Row(fields, messages, media, reply, tuple(inferred), is_for_recognizer=not needs_prompt)
    if is_observation or settings.is_legacy_run:
        return row

    # 5. The targets: which replies are learnt, and whether they agree with each other, the segment and the boxes.
    has_no_text = reply is None and all(fields.get(name) is None for name in _TRANSCRIPT_COLUMNS)
    if isinstance(raw, Cells) and has_no_text and row.asks_for_transcript:  # a CSV has no other way to write ""
        fields |= {name: "" for name in _TRANSCRIPT_COLUMNS if name in fields}
    row.trains_reply = "trains" not in completion_turn and "trains" not in (closing or {})
    row.reply_calls = _reply_calls(fields, closing, completion_turn)
    # Where another column holds the reply, the prompt's own turns are examples to read, as in TRL.
    row.trained_turns = _trained_turns(messages, examples=prompt_turns if closing is None else [])
    own_reply = fields.get("completion") if reply is None else reply
    row.why_untrained = _why_untrained(row, own_reply, settings)
    if fields.get("rejected") is not None and fields.get("chosen") is None and own_reply is not None:
        row.add_inferred({"chosen": own_reply})  # as in ms-swift
    _require_one_reply(row)
    is_corpus = not needs_prompt or ("answer" in inferred and "choices" not in fields)
    if not is_corpus:
        refuse_span_labels(fields, media, text_of(messages), reply, settings)
    has_pictures = any(modality != "audio" for modality, _ in media)
    row.add_inferred(box_fields(fields, text_of(messages), reply, has_pictures, settings))
    return row


def _build_messages(
    chat: list[Message], fields: dict[str, Any], settings: DataConfig, answer: tuple[str, ...], needs_prompt: bool
) -> list[Message]:
    """Build the messages from the row's chat or its string prompt, and the template. Their media is not yet placed."""
    prompt, template, shown = fields.get("prompt"), settings.template, shown_columns(settings)
    if "lettered_choices" in shown and "lettered_choices" not in fields:
        fields = {"lettered_choices": lettered_choices(fields)} | fields
    if chat:
        if template is not None:
            _apply_template(chat, template, fields, answer)
        return chat
    if template is not None and not isinstance(prompt, list | tuple):
        prompt = fill_template(template, fields, answer)
    if prompt is None and not needs_prompt:
        prompt = ""
    if not isinstance(prompt, str):
        if "prompt" not in fields:
            raise UserError(f"no 'prompt' column; it has {list(fields)}. Name yours in data.columns.prompt")
        if prompt is None:
            raise UserError("the prompt is empty. Fill it, remove the row, or set data.template")
        raise UserError(f"the prompt should be a string or a list of chat messages, not {prompt!r}")
    is_strict = not (settings.is_legacy_run or "history" in shown)
    history = parse_history(optional_column(fields, settings, "history"), is_strict)
    return [*history, parse_message({"role": "user", "content": prompt})]


def _read_tools(
    messages: list[Message], fields: dict[str, Any], settings: DataConfig, is_chat: bool
) -> list[dict[str, Any]]:
    """Match the tools' results to their calls, and return the schemas of the row's tools."""
    if not settings.is_legacy_run:
        pair_results(messages)
        return parse_schemas(fields, settings, is_chat)
    has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in messages)
    if has_calls or (is_chat and optional_column(fields, settings, "tools") and parse_schemas(fields, settings, False)):
        raise UserError("the release that began this run did not read tools or their calls. Start a new run")
    return []


def _reply_calls(fields: dict[str, Any], closing: Message | None, completion_turn: Message) -> list[dict[str, Any]]:
    """Return the tool calls that end the row's reply, which closes its chat or its `completion`."""
    turn = completion_turn if closing is None else closing
    if closing and not is_blank(fields.get("completion")) and functions_of(closing) != functions_of(completion_turn):
        raise UserError("the chat's last turn and 'completion' differ in their tool calls. Remove one of the two")
    if "tool_calls" in turn and fields.get("rejected") is not None:
        raise UserError(f"the reply ends with a tool call, and with 'rejected' {ONLY_TEXT_IS_COMPARED}")
    return [{"type": "function", "function": function} for function in functions_of(turn)]


def _apply_template(messages: list[Message], template: str, fields: dict[str, Any], answer: tuple[str, ...]) -> None:
    """Rewrite the user's last text with the template, in which `{prompt}` stands for that text."""
    user_turns = [message for message in messages if message["role"] == "user"]
    if not user_turns:
        return
    content = user_turns[-1]["content"]
    if not any(part["type"] == "text" for part in content):
        content.append(parse_part(""))
    last = next(part for part in reversed(content) if part["type"] == "text")
    last["text"] = fill_template(template, fields | {"prompt": last["text"]}, answer)


def _pop_closing_turn(messages: list[Message], is_prefill: bool | None) -> Message | None:
    """Remove and return a closing assistant turn, unless it is a prefill, which the completion continues."""
    last = messages[-1]
    if last["role"] != "assistant":
        return None
    flags = [last.get("other", {}).pop(key, None) for key in ("prefix", "partial")]  # as chat APIs mark a prefill
    if is_prefill is None:
        text = text_of([last])
        has_open_tag = any(text.count(f"<{tag}>") > text.count(f"</{tag}>") for tag in ("think", "answer"))
        is_prefill = True in flags or (has_open_tag and len(text) <= _MOST_PREFILL_CHARACTERS)
    if not is_prefill:
        return messages.pop()
    if "tool_calls" in last or any(part["type"] != "text" for part in last["content"]):
        raise UserError("the last assistant turn is a prefill, so it can hold only text")
    return None


def _add_system_turn(messages: list[Message], fields: dict[str, Any], settings: DataConfig, is_layout: bool) -> None:
    """Add the row's `system`, or else `data.system`. A system turn in the chat overrules `data.system`."""
    system = optional_column(fields, settings, "system")
    is_meant = is_layout or "system" in settings.columns or isinstance(fields.get("prompt"), list | tuple)
    if not isinstance(system, str):
        is_nested = isinstance(system, list | tuple | Mapping) and not is_blank(system)
        if is_nested and "system" not in shown_columns(settings):
            refuse_unread(["system"], "the row", settings, "A system prompt is one text. ")
        system = None
    elif not is_meant and re.fullmatch(r"[\w./:+-]*\w", system, re.ASCII):
        if not is_configured("system", settings) and not settings.is_legacy_run:
            raise UserError(
                f"its 'system' is the one word {system!r:.40}, which may be a prompt, or a name such as a TTS's. "
                "Set data.columns.system=system to show it to the model, or data.columns.system=null"
            )
        system = None
    if messages[0]["role"] != "system":
        if (text := settings.system if system is None else system) is not None:
            messages.insert(0, parse_message({"role": "system", "content": text}))
    elif system is not None and system.strip() != text_of(messages[:1]).strip() and not settings.is_legacy_run:
        raise UserError(
            "the 'system' column and the chat's system turn differ. data.columns.system=null keeps the turn"
        )


def _trained_turns(messages: list[Message], examples: list[Message]) -> tuple[int, ...]:
    """The indices of the assistant's turns to learn. One that ends the messages is a prefill."""
    return tuple(
        index
        for index, turn in enumerate(messages[:-1])
        if turn["role"] == "assistant" and "trains" not in turn and not any(turn is example for example in examples)
    )


def _why_untrained(row: Row, own_reply: Any, settings: DataConfig) -> str | None:
    """Say why `sft` must not learn from the row, or return None if it may."""
    for name in ("kto_tag", "label"):
        is_bad = str(row.fields.get(name)).lower() == "false" and not is_configured(name, settings)
        if is_bad and own_reply is not None:
            return (
                f"its '{name}' is false, by which KTO marks a bad reply, and sft would learn it. "
                f"Remove such rows, or set data.ignore_keys={name}"
            )
    learns_reply = row.trains_reply and (row.reply or row.reply_calls)
    learnt = [*row.trained_turns, len(row.messages)] if learns_reply else row.trained_turns
    if any(turn and row.messages[turn - 1]["role"] == "assistant" for turn in learnt):
        return "two turns of the assistant's follow each other, and the model writes one at a time. Join them into one"
    if row.trains_reply or row.trained_turns:
        return None
    return (
        "each of its replies is marked as not to be learnt (weight: 0 or loss: false). "
        "Remove the row, or set data.ignore_keys=weight,loss"
    )


def _require_one_reply(row: Row) -> None:
    """Raise if the prompt closes with the assistant's reply, and a column would replace that by another."""
    if row.reply is None:
        return
    for columns in (("completion",), ("chosen", "rejected")):
        others = [str(text).strip() for column in columns for text in as_list(row.fields.get(column))]
        if not is_blank(row.fields.get(columns[0])) and row.reply.strip() not in others:
            raise UserError(
                f"the prompt ends with an assistant's turn, and '{columns[0]}' is another reply. Set data.prefill=true "
                f"if it continues that turn, or data.columns.{columns[0]}=null to leave it out"
            )


def add_speech_columns(row: Row, raw: Mapping[str, Any], settings: DataConfig) -> None:
    """Read the columns of a model that speaks: its text, the clip that it is taught, and a voice with its words."""
    row.fields["voice_text"] = column_value(raw, settings.columns.get("voice_text", "voice_text"))
    for name in ("speech", "voice"):
        if not is_blank(value := clip_in_column(raw, settings.columns.get(name, name), settings)):
            row.fields[name] = value
            row.clips[name] = consume_item_keys("audio", media_source("audio", value), settings)
    if "speech" in row.clips:  # the row's times are those of its text, and so not of the voice
        [(_, row.clips["speech"])] = cut_to_segment([("audio", row.clips["speech"])], row.fields, settings)
    if names := template_columns(settings.template or ""):
        # What the template adds, such as the name of one of Orpheus's voices, is not spoken.
        prompts = ("prompt", (settings.columns.get("prompt") or "").lower())
        spoken = [name for name in names if name.strip().lower() in prompts][:1] or list(set(names))
        if len(spoken) > 1:
            raise UserError(
                "data.template has several columns, so the text to say is not known. "
                "Name its column in data.columns.prompt, and write it as {prompt}"
            )
        bare = settings.model_copy(update={"template": f"{{{spoken[0]}}}"})
        row.text_to_say = text_of(parse_row(raw, bare).messages)


def closing_reply(turns: list[Any]) -> str:
    """Return the text of the assistant's turn that ends a list of chat messages."""
    last = parse_message(turns[-1])
    if last["role"] != "assistant":
        raise UserError("a reply in chat messages should end with the assistant's turn")
    if "tool_calls" in last:
        raise UserError(f"a reply ends with a tool call, and {ONLY_TEXT_IS_COMPARED}")
    return reasoning_of(last.get("other", {})) + text_of([last])
