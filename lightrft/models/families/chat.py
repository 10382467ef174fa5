"""A model's text side: its chat template, its tokenizer, and the tokens that end a reply or are never sampled."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoProcessor

from lightrft.config.model import ModelConfig
from lightrft.errors import UserError
from lightrft.models.checkpoints.source import read_json
from lightrft.models.families.tool_format import ToolFormat, text_turn
from lightrft.types import Message, Modality, Prompt

_REPLY = "REPLY-0f3a"
_EMPTY_THINKING = re.compile(r"^\s*<think>\s*</think>\s*")
_OWN_TEMPLATE_KWARGS = ("messages", "add_generation_prompt")


class ChatFormat:
    """The part of a `Family` that turns messages into token ids, and token ids back into text."""

    modalities: tuple[Modality, ...] = ()  # the modalities that it reads beside text
    media_tokens: tuple[str, ...] = ()  # placeholders and their brackets, which are never sampled
    scores_suppressed = False  # whether a loss's softmax has the tokens that are never sampled too
    sampled_vocabulary: int | None = None  # if no id from this one on is ever sampled
    speaks = False  # whether it writes a codec's tokens, and no text
    needs_prompt = True  # false if a row needs only its media, and no text
    appends_turns = True  # false if a chat cannot go on by appending ids, as `Family.build_observation` does

    def __init__(self, folder: Path, config: Any, settings: ModelConfig) -> None:
        self.folder, self.config, self.settings = folder, config, settings
        try:
            self.processor = self.load_processor()
        except (ImportError, OSError, ValueError) as error:  # the first names the package that it needs
            raise UserError(f"The tokenizer or processor of {settings.path} cannot be loaded: {error}") from None
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if not self.tokenize("a"):  # transformers makes an empty one for a folder that has none
            raise UserError(f"{settings.path} has no tokenizer. Save its tokenizer or processor into the folder.")
        self.text_config = config.get_text_config()
        self.context_length: int | None = getattr(self.text_config, "max_position_embeddings", None)
        added = self.tokenizer.get_added_vocab() if self.media_tokens else {}
        self.suppress_tokens: list[int] = [added[token] for token in self.media_tokens if token in added]
        self.begin_suppress_tokens: list[int] = []  # more that a completion never begins with
        # For a model that speaks: [slots of a frame, vocabulary], true for the tokens that a slot never has.
        self.suppress_by_slot: np.ndarray | None = None
        self.named_stop_ids: list[int] = []  # of `model.stop_tokens`
        self.template_kwargs: dict[str, Any] = {}
        self.tool_format = ToolFormat(self)

    def load_processor(self) -> Any:
        """Load the Hugging Face processor, or the tokenizer of a text model."""
        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def use_template_kwargs(self, kwargs: Mapping[str, Any]) -> None:
        """Pass `data.chat_template_kwargs` to the chat template from now on, and refuse one that it does not read."""
        template = str(getattr(self.processor, "chat_template", None))
        for name in kwargs:
            if name in _OWN_TEMPLATE_KWARGS or not re.search(rf"\b{re.escape(name)}\b", template):
                raise UserError(
                    f"data.chat_template_kwargs.{name} has no effect: it is no option of the chat template of "
                    f"{self.settings.path}."
                )
        self.template_kwargs = dict(kwargs)

    def render_prompt(self, messages: list[Message]) -> str:
        """Render the messages up to where the completion begins. A last assistant turn is a prefill."""
        messages = self.tool_format.prepare([*map(self._without_turn_end, messages[:-1]), messages[-1]])
        if messages[-1]["role"] != "assistant":
            return self.render(messages)
        # Not the template's own rendering of that turn, which may drop its reasoning or add an empty one.
        opening = self.render(messages[:-1])
        prefill = "".join(part.get("text", "") for part in messages[-1]["content"])
        if self._has_closed_thinking(opening):
            self._refuse_thinking(prefill, "prefill")
            prefill = _EMPTY_THINKING.sub("", prefill)
        prefill = self.with_own_marks(prefill)
        if opening.rstrip().endswith("<think>") and prefill.lstrip().startswith("<think>"):
            return opening.rstrip() + prefill.lstrip().removeprefix("<think>")
        return opening + self._reply_lead(messages[:-1], opening, only_space=True) + prefill

    def render_after_reply(self, history: list[Message], turns: list[Message]) -> str:
        """Render what follows the reply that ends `history`: its end, `turns`, and the opening of the next reply."""
        # Of the earlier turns only the media counts, which some templates number.
        earlier = []
        for turn in history[:-1]:
            parts = [part | {"text": "."} if "text" in part else part for part in turn["content"]]
            earlier.append({"role": turn["role"], "content": parts or [{"type": "text", "text": "."}]})
        _, found, after = self.render_prompt([*earlier, text_turn("assistant", _REPLY), *turns]).partition(_REPLY)
        if not found:
            raise UserError("the model's chat template leaves out earlier replies, so a chat cannot go on")
        return after

    def _without_turn_end(self, message: Message) -> Message:
        """Drop the end token that an earlier reply was written with, because the template adds its own."""
        if message["role"] != "assistant" or not message["content"] or self.settings.is_legacy_run:
            return message
        *parts, last = message["content"]
        text = last.get("text", "").rstrip()
        if not self._turn_end_text or not text.endswith(self._turn_end_text):
            return message
        return message | {"content": [*parts, last | {"text": text.removesuffix(self._turn_end_text)}]}

    @cached_property
    def _turn_end_text(self) -> str:
        token = self.turn_end()
        return "" if token is None else str(self.tokenizer.decode([token]))

    def _has_closed_thinking(self, opening: str) -> bool:
        """Whether the template has written an empty think block, as it does when thinking is off."""
        return not self.settings.is_legacy_run and self.with_think_tags(opening).rstrip().endswith("</think>")

    @staticmethod
    def _refuse_thinking(text: str, what: str) -> None:
        if re.match(r"\s*<think>(?!\s*</think>)", text):
            raise UserError(
                f"a {what} has thinking, but the chat template has closed the think block before it. "
                "Set data.chat_template_kwargs.enable_thinking=true, or remove the thinking"
            )

    def chat_template(self, messages: list[Message]) -> str | None:
        """Return the template for these messages. None stands for the tokenizer's own."""
        return self.processor.chat_template if self.modalities else None

    def template_content(self, parts: list[dict[str, Any]]) -> Any:
        """Return a message's content in the form that the chat template takes."""
        return parts

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """Apply the chat template."""
        turns = [{**turn, "content": self._content(turn["role"], turn["content"])} for turn in messages]
        return self._apply_template(turns, self.chat_template(messages), add_generation_prompt)

    def _content(self, role: str, parts: list[dict[str, Any]]) -> Any:
        if role == "system" and all("text" in part for part in parts) and self._prints_system_parts:
            return "".join(part["text"] for part in parts)
        return self.template_content(parts)

    @cached_property
    def _prints_system_parts(self) -> bool:
        """Whether the template takes a system turn only as a string, as Gemma 4's does, and would print a list."""
        content = self.template_content([{"type": "text", "text": _REPLY}])
        if isinstance(content, str) or self.settings.is_legacy_run:
            return False
        turns = [{"role": role, "content": content} for role in ("system", "user")]
        return repr(_REPLY) in self._apply_template(turns, self.chat_template([]))

    def _apply_template(self, turns: list[Message], template: str | None, add_generation_prompt: bool = True) -> str:
        tools = {"tools": turns[0]["tools"]} if turns and "tools" in turns[0] else {}
        try:
            text: str = self.tokenizer.apply_chat_template(
                turns,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self.template_kwargs | tools,
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses these messages: {error}") from None
        return text

    def tokenize(self, text: str) -> list[int]:
        """Encode text without adding special tokens."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def prompt_ids(self, text: str) -> list[int]:
        """Encode a rendered prompt, with its placeholders not expanded. A chat template writes the start token."""
        return self.tokenize(text)

    def completion_text(self, token_ids: Sequence[int]) -> str:
        """Decode what the model wrote, given without its stop token. Only padding is left out."""
        if self.settings.is_legacy_run:
            return str(self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        padding = self.tokenizer.pad_token_id
        ids = [token for token in token_ids if token != padding]
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return self.with_think_tags(text)

    def with_think_tags(self, text: str) -> str:
        """Write the family's own thinking marks as `<think>` and `</think>`, which rewards read."""
        return text

    def with_own_marks(self, text: str) -> str:
        """Write `<think>` and `</think>` as the family's own thinking marks."""
        return text

    def reply_ids(self, prompt: Prompt, reply: str) -> list[int]:
        """Encode `reply` as the model would sample it after `prompt`, with its stop token."""
        self._refuse_media_tokens(reply)
        reply = self.with_own_marks(reply)
        has_prefill = prompt.messages[-1]["role"] == "assistant"
        lead = "" if has_prefill else self._reply_lead(prompt.messages, prompt.text)
        if not self.settings.is_legacy_run:
            if prompt.text.rstrip().endswith("<think>") and re.search(r"^\s*<think>|</think>", reply):
                lead, reply = "", reply.lstrip()  # the lead would close the block, as for a reply without thinking
            elif prompt.text.rstrip().endswith("</think>"):  # the template has written the empty block
                reply = _EMPTY_THINKING.sub("", reply)
        if (prompt.text + lead).rstrip().endswith("<think>"):  # the template opened it
            reply = reply.removeprefix("<think>").lstrip("\n")
        elif reply.lstrip().startswith("<think>") and "<think>" in lead:  # the template would add an empty one
            lead = lead.partition("<think>")[0]
        return self.with_stop(self.tokenize(lead + reply))

    def target_ids(self, prompt: Prompt, reply: str) -> list[int]:
        """Do as `reply_ids` for a reply that the policy is to learn, and refuse one that it could not sample."""
        ids = self.reply_ids(prompt, reply)
        if self.settings.is_legacy_run:
            return ids
        if stops := [token for token in ids[:-1] if token in self.stop_ids]:
            raise UserError(
                f"a reply goes on after {self.tokenizer.decode(stops[:1])!r}, where sampling stops. Remove that token"
            )
        if self._has_closed_thinking(prompt.text):
            self._refuse_thinking(reply, "reply")
        return ids

    def with_stop(self, ids: list[int]) -> list[int]:
        """End a reply's ids with the stop token, unless the reply was written with one."""
        if ids and ids[-1] in self.stop_ids and not self.settings.is_legacy_run:
            return ids
        return [*ids, self.stop_ids[0]]

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: the chat template's, `model.stop_tokens`, and the checkpoint's.

        The first is the one that `sft` teaches.
        """
        file = self.folder / "generation_config.json"
        stored = read_json(file) if file.is_file() else self.text_config.to_dict()
        named = [self.turn_end(), self.named_stop_ids, self.tokenizer.eos_token_id, stored.get("eos_token_id")]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        stops = [token for token in dict.fromkeys(ids) if token is not None]
        if not stops:
            raise UserError(f"{self.settings.path} names no end token. Set model.stop_tokens.")
        return stops

    def _reply_lead(self, messages: list[Message], opening: str, only_space: bool = False) -> str:
        """Return what the template writes between `opening`, the rendered messages, and a reply: often a space."""
        before, _ = self._around_reply(messages)
        lead = before.removeprefix(opening) if before.startswith(opening) else ""
        return "" if only_space and lead.strip() else lead

    def _around_reply(self, messages: list[Message]) -> tuple[str, str]:
        chat = self.tool_format.prepare([*messages, text_turn("assistant", _REPLY)])
        before, found, after = self.render(chat, add_generation_prompt=False).rpartition(_REPLY)
        return (before, after) if found else ("", "")  # some templates write no replies

    def turn_end(self) -> int | None:
        """Return the added token that the chat template ends a reply with, if there is one."""
        _, after = self._around_reply([text_turn("user", "Hi")])
        first = next(iter(self.tokenize(after.lstrip())), None)
        token = self.tokenizer.added_tokens_decoder.get(first)
        return first if token and (token.special or not self.settings.is_legacy_run) else None

    def stop_id(self, token: str) -> int:
        """Return the id of one of `model.stop_tokens`."""
        ids = self.tokenize(token)
        if len(ids) != 1:  # a SentencePiece tokenizer puts a space first, and Mistral's reads no control token
            ids = [index for index in [self.tokenizer.get_vocab().get(token)] if index is not None]
        if not ids:
            raise UserError(f"model.stop_tokens has {token!r}, which is not one token of {self.settings.path}.")
        if ids[0] in self.suppress_tokens:
            raise UserError(f"model.stop_tokens has {token!r}, which this model never samples. Remove it.")
        return ids[0]

    def resize_vocabulary(self, old_size: int, size: int) -> None:
        """Fit the suppressed tokens to a vocabulary that an adapter has resized."""
        self.suppress_tokens = sorted({token for token in self.suppress_tokens if token < size})

    def _refuse_media_tokens(self, text: str) -> None:
        for token in self.media_tokens:
            if token in text:
                raise UserError(
                    f"the text holds the model's own media token {token}. Remove it: media is placed for you"
                )
