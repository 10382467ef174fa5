"""A run's samples as the page shows them, the most telling first, so that any number of them spans the run."""

import base64
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightrft.errors import UserError
from lightrft.utils.cache import digest
from lightrft.utils.console import printable
from lightrft.utils.run_files import complete_lines, parse_line, read_environment

_STEP = re.compile(rb'\{"step": (\d+)')
_TYPES = {"jpg": "image/jpeg", "mp3": "audio/mpeg"}


class ShownSamples:
    def __init__(self, run: Path) -> None:
        """The log may be far larger than a page, so only its offsets are held."""
        self.run, self.log = run, run / "samples.jsonl"
        self.offsets: dict[int, list[int]] = {}  # by step
        for offset, line in complete_lines(self.log):
            step = int(found[1]) if (found := _STEP.match(line)) else parse_line(self.log, line)["step"]
            self.offsets.setdefault(step, []).append(offset)
        self.count = sum(map(len, self.offsets.values()))
        self.weights = read_environment(run).get("rewards", {})

    def __iter__(self) -> Iterator[dict[str, Any]]:
        steps = sorted(self.offsets)
        for offset in (offset for at in spread(len(steps)) for offset in self.offsets[steps[at]]):
            with self.log.open("rb") as lines:
                lines.seek(offset)
                record, previews = parse_line(self.log, lines.readline()), set[str]()
            group = {"step": record["step"], "id": printable(str(record["id"])), **self._seen(record, previews)}
            yield group | {
                "completions": [self._said(own, previews) for own in record["completions"]],
                "previews": previews,
            }

    def _seen(self, record: dict[str, Any], previews: set[str]) -> dict[str, Any]:
        media = [
            {"kind": item["kind"], "source": printable(item["source"]), "span": item.get("span")}
            | {"preview": item.get("preview") or _preview_from_source(self.run, item)}
            for item in record["media"]
        ]
        previews.update(item["preview"] for item in media if item["preview"])
        return {"prompt": printable(record["prompt"]), "media": media}

    def _said(self, own: dict[str, Any], previews: set[str]) -> dict[str, Any]:
        terms = [(value, self.weights.get(name, 1)) for name, value in own["rewards"].items()]
        known = [value * weight for value, weight in terms if value is not None]
        is_whole = known and all(value is not None or not weight for value, weight in terms)
        said = {name: own[name] for name in ("rewards", "advantage", "truncated")}
        said["reward"] = sum(known) if is_whole else None
        if "turns" in own:
            turns = [self._seen(turn, previews) | self._said(turn, previews) for turn in own["turns"]]
            return said | {"turns": turns, "fault": own["fault"] and printable(own["fault"])}
        # Release 0.1 logged no token's text.
        tokens, logprobs = (own["tokens"], own["logprobs"]) if "tokens" in own else ([own["text"]], [])
        return said | {"tokens": list(map(printable, tokens)), "logprobs": [own and round(own, 3) for own in logprobs]}


def spread(count: int) -> Iterator[int]:
    """Every index once: the last, the first, and then always the middle of a widest gap."""
    yield from dict.fromkeys([count - 1, 0] if count else [])
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(middle, high), (low, middle)]


def data_of(run: Path, key: str) -> dict[str, str]:
    """A preview's files as data URLs, by their endings."""
    found = {ending: run / "media" / f"{key}.{ending}" for ending in _TYPES if re.fullmatch("[0-9a-f]+", key)}
    contents = {ending: base64.b64encode(file.read_bytes()).decode() for ending, file in found.items() if file.exists()}
    return {ending: f"data:{_TYPES[ending]};base64,{content}" for ending, content in contents.items()}


def _preview_from_source(run: Path, item: dict[str, Any]) -> str | None:
    """Release 0.1 logged only where an item lay. It may be there still."""
    key = f"{digest(item['source'], item.get('span')):016x}"
    if (run / "media" / f"{key}.jpg").exists():
        return key
    from lightrft.config.data import VideoConfig
    from lightrft.data.media import audio, image, segments, video
    from lightrft.report.previews import parts_of, write_preview

    with suppress(UserError, OSError):
        source = segments.cut(item["source"], *(item.get("span") or (None, None)))
        media = {
            "audio": lambda: audio.load_audio(source, Path(), 16_000),
            "image": lambda: image.load_image(source, Path()),
            "video": lambda: video.load_video(source, Path(), VideoConfig(), 2**16),
        }[item["kind"]]()
        write_preview(run / "media", key, *parts_of(media))
        return key
    return None
