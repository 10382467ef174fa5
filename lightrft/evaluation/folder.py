"""One evaluation's folder. Answers are added as they come, so that it can resume, and never to another's."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightrft.errors import UserError, differences
from lightrft.evaluation.results import Record
from lightrft.utils import distributed
from lightrft.utils.files import flush, lock_folder, replacing, writing

_COMFORT = "The same command goes on from here."


class EvalFolder:
    """Every rank calls each method. The first one reads and writes."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """`identity` is all that decides the answers and their rewards."""
        self.path, self.answers = path, path / "answers.jsonl"
        self.identity = json.loads(json.dumps({"format_version": 1} | identity))
        self.remedy = f"Set output to another folder, or remove {path}."

    @contextmanager
    def claimed(self) -> Iterator[list[Record]]:
        """Yields the records that are there already."""
        with ExitStack() as held:
            records = distributed.run_on_rank0(lambda: self._claim(held))
            self.write("evaluation.json", self.identity)
            yield records

    def _claim(self, held: ExitStack) -> list[Record]:
        lock_folder(self.path, held, f"Another evaluation is writing to {self.path}.")
        try:
            return self._resume()
        except OSError as error:
            raise UserError(f"Cannot use {error.filename}: {error.strerror}. {self.remedy}") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.path} is damaged, or was not written by LightRFT. {self.remedy}") from None

    def _resume(self) -> list[Record]:
        written = self.answers.read_bytes() if self.answers.exists() else b""
        whole = written[: written.rfind(b"\n") + 1]  # a kill may have cut the last line
        was = json.loads((self.path / "evaluation.json").read_bytes()) if whole else self.identity
        if changes := differences(was, self.identity):
            raise UserError("\n".join([f"{self.path} holds a different evaluation:", *changes, self.remedy]))
        records = {(own["media"], own["row"]): own for own in map(json.loads, whole.splitlines())}
        with self.answers.open("ab") as file:
            file.truncate(len(whole))
        return list(records.values())

    def append(self, records: list[Record]) -> None:
        def add() -> None:
            with writing(self.answers, _COMFORT):
                with self.answers.open("a", encoding="ascii") as file:
                    file.writelines(json.dumps(record) + "\n" for record in records)
                flush(self.answers)

        distributed.run_on_rank0(add)

    def write(self, name: str, content: Any) -> None:
        """In ASCII, because the benchmarks' scripts open files in the machine's own encoding."""

        def replace() -> None:
            with writing(self.path / name, _COMFORT), replacing(self.path / name) as file:
                file.write(json.dumps(content, indent=2).encode() + b"\n")

        distributed.run_on_rank0(replace)
