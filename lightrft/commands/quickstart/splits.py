"""The quickstarts' data: a file of media for each row, with the answers in turn."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lightrft.data.sources.files import write_rows
from lightrft.utils.files import make_folder

_FILES = {"audio": "clips/{}.wav", "image": "pictures/{}.png"}


def write_split(
    folder: Path,
    split: str,
    count: int,
    prompt: str,
    answers: Sequence[str],
    kind: str,
    save: Callable[[str, Path], None],
) -> list[dict[str, str]]:
    """Write `SPLIT.jsonl` and return its rows. `save(answer, file)` makes one row's media."""
    make_folder((folder / _FILES[kind]).parent)
    rows = []
    for number in range(count):
        name, answer = f"{split}-{number}", answers[number % len(answers)]
        file = _FILES[kind].format(name)
        save(answer, folder / file)
        rows.append({"id": name, "prompt": prompt, kind: file, "answer": answer})
    write_rows(folder / f"{split}.jsonl", rows)
    return rows
