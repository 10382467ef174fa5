"""Infer the standard columns that a row has under a corpus's or another trainer's names."""

from collections.abc import Mapping
from typing import Any

from lightrft.config.data import DataConfig
from lightrft.data.rows.chats import CHAT_COLUMNS, is_chat
from lightrft.data.rows.choices import KEY_COLUMNS, POSSIBLE_KEYS, infer_choices
from lightrft.data.rows.columns import as_list, column_value, is_blank, is_configured, parse_cell, shown_columns
from lightrft.data.rows.unread import refuse_unread
from lightrft.errors import UserError
from lightrft.types import MODALITIES
from lightrft.utils.languages import language_code

_TRANSCRIPTS = ("text", "sentence", "transcript", "transcription")
_TASKS = dict.fromkeys(("asr", "transcribe"), "transcribe")
_TASKS |= dict.fromkeys(("ast", "s2t_translation", "s2tt", "translation", "translate"), "translate")
_QUESTIONS = ("query", "instruction", "input", "question", "problem", "context")  # ms-swift's, Dolly's and NeMo's
_LANGUAGES = {"src_lang": "source_lang", "source_language": "source_lang"}
_LANGUAGES |= {"tgt_lang": "target_lang", "target_language": "target_lang"}
_SLACK_SECONDS = 0.05  # by which a supervision may pass its cut


def infer_columns(fields: dict[str, Any], settings: DataConfig, needs_prompt: bool = True) -> dict[str, Any]:
    """Return the standard columns that the row lacks and its layout gives. `data.columns` overrules each.

    For a recogniser, which does not need one, a prompt is no question: the row is still one of a speech corpus.
    """
    found, shown = _corpus_columns(fields, settings), shown_columns(settings)
    unclaimed = {name: value for name, value in fields.items() if name not in settings.columns.values()}
    if chat := next((name for name in ("conversations", "conversation") if name in unclaimed), None):
        turns = parse_cell("prompt", fields[chat])
        if isinstance(turns, list | tuple) and chat not in shown:
            found["prompt"] = turns
    more = {} if settings.is_legacy_run else _trainer_columns(found | fields, settings, needs_prompt)
    found |= more
    is_asked = needs_prompt or settings.is_legacy_run
    is_speech = "audio" in found or ("audio" in fields and not (is_asked and "prompt" in fields | found))
    # A column that the template shows is a part of the question.
    for name in (*KEY_COLUMNS, *_TRANSCRIPTS) if is_speech else KEY_COLUMNS:
        if name in unclaimed and name.lower() not in shown:
            found.setdefault("answer", fields[name])
    if not settings.ignores("choices") and not ("choices" in fields and "answer" in fields):
        usable = {name: value for name, value in unclaimed.items() if name not in shown & set(POSSIBLE_KEYS)}
        standard = {name: value for name, value in (found | fields).items() if name in ("answer", "choices")}
        found |= infer_choices(usable | standard)
    found = {name: value for name, value in found.items() if name not in fields and name not in settings.columns}
    found |= {name: value for name, value in more.items() if name not in settings.columns}  # they may fill a null
    if language := settings.columns.get("language"):
        found["language"] = column_value(fields, language)
    return found


def is_common_voice(columns: Any) -> bool:
    """Return whether these are the columns of one of Common Voice's tables."""
    return all(name in columns for name in ("client_id", "path", "sentence"))


def corpus_path(row: Any) -> Any:
    """Return the recording's path in a row of NeMo, Common Voice or Lhotse, or None for any other row."""
    if not isinstance(row, Mapping):
        return None
    names = ("path",) if is_common_voice(row) else ("audio_filepath", "recording.sources.0.source")
    return next(filter(None, (column_value(row, name) for name in names)), None)


def clip_in_column(row: Mapping[str, Any], name: str | None, settings: DataConfig) -> Any:
    """Return the clip in a column. If that is the path of a corpus's recording, it comes with the row's channel."""
    value = column_value(row, name)
    is_recording = isinstance(value, str) and value == corpus_path(row)
    return _corpus_columns(row, settings).get("audio", value) if is_recording else value


def _trainer_columns(row: Mapping[str, Any], settings: DataConfig, needs_prompt: bool) -> dict[str, Any]:
    """Read the columns of ms-swift, LLaMA-Factory, TRL and NeMo that stand for a standard one."""

    def given(name: str) -> bool:
        return not is_blank(row.get(name)) and not is_configured(name, settings)

    found: dict[str, Any] = {}
    aliases = {"system_prompt": "system", "rejected_response": "rejected", "rejected_messages": "rejected"}
    for alias, column in (aliases | {f"{modality}s": modality for modality in MODALITIES}).items():
        if given(alias) and column not in settings.columns:
            value, own = parse_cell(column, row[alias]), found.get(column, row.get(column))
            if is_blank(own):
                found[column] = value
            elif own is not value and str(own) not in (str(value), *(map(str, value) if len(value) == 1 else ())):
                raise UserError(f"the row has both '{column}' and '{alias}'. Choose one in data.columns.{column}")
    has_chat = any(map(given, CHAT_COLUMNS))
    if is_blank(row.get("prompt")) and not has_chat and settings.template is None and "prompt" not in settings.columns:
        # Beside a transcript and no reply, an instruction says how the clip was made.
        is_speech = "audio" in row and any(map(given, _TRANSCRIPTS))
        is_asked = not is_speech or any(map(given, ("response", "output", "answer", "completion")))
        if is_asked and (given("query") or given("instruction")):
            parts = ["query"] if given("query") else list(filter(given, ("instruction", "input")))
            found["prompt"] = row[parts[0]] if len(parts) == 1 else "\n".join(str(row[name]) for name in parts)
            others = [name for name in _QUESTIONS if given(name) and str(row[name]) not in str(found["prompt"])]
            refuse_unread(others, "the row", settings, f"The prompt would be '{parts[0]}'; data.template joins more. ")
        elif is_chat(chosen := parse_cell("prompt", row.get("chosen"))) and len(chosen) > 1:
            found["prompt"] = list(chosen[:-1])  # TRL's implicit prompt
    asked = settings.columns.get("prompt")
    if asked == "instruction" and given("input"):
        refuse_unread(["input"], "the row", settings, "Without data.columns.prompt it follows the instruction. ")
    if is_blank(row.get("completion")) and ("prompt" in found or "answer" not in row or "rejected" in found):
        for question, reply in (("query", "response"), ("instruction", "output")):
            if question in row and given(reply):
                found["completion"] = row[reply]
    has_prompt = not is_blank(row.get("prompt"))
    if "audio" in row and not (has_prompt and needs_prompt):
        if "audio_filepath" in row and "answer" in row and not has_prompt and "prompt" not in found:  # NeMo's SpeechLLM
            remedy = "Name the question in data.columns.prompt. "
            refuse_unread(filter(given, ("context", "question")), "the row", settings, remedy)
        found |= {column: row[name] for name, column in _LANGUAGES.items() if given(name) and column not in row}
        tasks = {_TASKS.get(str(row[name]).strip("<|>").lower()) for name in ("taskname", "task") if given(name)}
        if "translate" in tasks:
            found["task"] = "translate"
        elif "transcribe" in tasks and is_blank(row.get("task")):
            found["task"] = "transcribe"
    return found


def translation_columns(row: Mapping[str, Any], settings: DataConfig) -> list[str]:
    """List the columns by which a row of speech says that its text is a translation."""
    names = []
    if target := column_value(row, "target_lang"):
        sources = [value for name in ("language", "source_lang") if (value := column_value(row, name))] or ["en"]
        if language_code(str(target)) not in (language_code(str(source)) for source in sources):
            names.append("target_lang")
    names += [name for name in ("taskname", "task") if _TASKS.get(str(row.get(name)).lower()) == "translate"][:1]
    return [] if any(is_configured(name, settings) for name in names) else names


def _corpus_columns(row: Mapping[str, Any], settings: DataConfig) -> dict[str, Any]:
    if "audio_filepath" in row:  # NeMo
        language = row.get("source_lang") or row.get("lang")
        audio = row["audio_filepath"]
        if not is_blank(channel := row.get("channel_selector")) and channel != "average" and not settings.is_legacy_run:
            if str(channel).isdecimal():
                audio = {"path": audio, "channel": int(str(channel))}
            else:
                refuse_unread(["channel_selector"], "the row", settings, "It should be one channel's number. ")
        return {"audio": audio} | ({"language": language} if language else {})
    if is_common_voice(row):
        return {"audio": row["path"], "speaker": row["client_id"], "language": row.get("locale")}
    if "audio" not in row and str(row.get("type")).endswith("Cut") and "id" in row:
        return _lhotse_columns(row, settings)
    return {}


def _lhotse_columns(cut: Mapping[str, Any], settings: DataConfig) -> dict[str, Any]:
    """Read one of Lhotse's cuts. Its `start` and `duration` are read as those of any row."""
    remedy = "Save the cuts' audio with Lhotse's save_audios"
    try:
        if cut["type"] not in ("MonoCut", "MultiCut", "Cut"):
            raise UserError(f"a {cut['type']} is not one part of one file. {remedy}")
        recording, channels = cut["recording"], cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
        if changes := [step["name"] for step in recording.get("transforms") or () if step["name"] != "Resample"]:
            raise UserError(f"the cut's recording is changed by {changes[0]}. {remedy}, or use data.augment")
        source = next(source for source in recording["sources"] if channels[0] in source["channels"])
        if source["type"] != "file":
            raise UserError(f"the cut's audio is a {source['type']}, and only files are read. {remedy}")
        audio = source["source"]
        if channels != source["channels"]:
            if len(channels) > 1:
                raise UserError(f"the cut takes the channels {channels}, which are not those of one file. {remedy}")
            audio = {"path": audio, "channel": source["channels"].index(channels[0])}
        spoken = sorted(cut.get("supervisions") or (), key=lambda part: part["start"])
        end = cut["duration"] + _SLACK_SECONDS
        if any(part["start"] < -_SLACK_SECONDS or part["start"] + part["duration"] > end for part in spoken):
            raise UserError("a supervision passes the cut's edge, so some of its words are not heard. Trim the cuts")
        texts = [part["text"] for part in spoken if part.get("text") is not None]
        found = {"audio": audio, "answer": " ".join(texts) if texts else None}
        for column in ("speaker", "language"):
            values = {part.get(column) for part in spoken}
            found[column] = values.pop() if len(values) == 1 else None
        if not settings.is_legacy_run:
            if 0 < len(texts) < len(spoken):
                raise UserError("a supervision has no text, so some words that are heard are not in the answer")
            if any(not set(as_list(part.get("channel", channels))) & set(channels) for part in spoken):
                raise UserError("a supervision is on another channel than the cut, so its words are not heard")
            for custom in (part.get("custom") or {} for part in (cut, *spoken)):
                found |= {name: custom[name] for name in ("target_lang", "taskname") if custom.get(name)}
                translated = ["translated_text"] if custom.get("translated_text") else []
                refuse_unread(translated, "the cut", settings, "Its supervisions' 'text' is the answer. ")
        return found
    except (KeyError, IndexError, TypeError, AttributeError, StopIteration):
        raise UserError("a Lhotse cut needs its 'recording' with 'sources', its 'channel' and 'duration'") from None
