"""Convert AVQA (its original JSON, or R1-AQA's JSON Lines) into rows with R1-AQA's prompt."""

from pathlib import Path
from typing import Any

from common import exit_on_user_error
from questions import Row, build_prompt, convert_file, paths_in_column

from lightrft import UserError

SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".mp4")


def convert(row: Row, think: bool) -> dict[str, Any]:
    """Convert one row. Its question says audio where AVQA's says video, as in R1-AQA."""
    question, choices, answer = (row.get(key) for key in ("question_text", "multi_choice", "answer"))
    if not isinstance(question, str) or not question.strip() or not isinstance(choices, list):
        raise UserError(
            f"it needs text in 'question_text' and a list in 'multi_choice', not {question!r} and {choices!r}"
        )
    if isinstance(answer, bool) or not isinstance(answer, int | float) or answer not in range(len(choices)):
        raise UserError(f"its 'answer' should be an index into its {len(choices)} choices, not {answer!r}")
    prompt = build_prompt(question.replace("video", "audio"), choices, think)
    kept = {key: row[key] for key in ("id", "question_type", "question_relation") if key in row}
    return kept | {"prompt": prompt, "choices": choices, "answer": choices[int(answer)]}


def clip_paths(row: Row, folder: Path) -> list[Path]:
    """Where the clip may be. AVQA writes its start time as NAME_000006, and VGGSound's files as NAME_6."""
    if row.get("audio_path"):
        return paths_in_column("audio_path", row, folder)
    name = row.get("video_name")
    if not isinstance(name, str):
        raise UserError("it has neither 'audio_path' nor 'video_name'")
    video, _, start = name.rpartition("_")
    stems = [f"{video}_{int(start)}", name] if start.isdecimal() else [name]
    return [folder / (stem + suffix) for suffix in SUFFIXES for stem in stems]


if __name__ == "__main__":
    with exit_on_user_error():
        convert_file(__doc__, convert, clip_paths)
