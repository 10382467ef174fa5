"""Convert GSM8K (`question`, and an `answer` that ends in `#### number`) into rows."""

from pathlib import Path
from typing import Any

from splits import convert_splits

from lightrft.errors import UserError
from lightrft.utils.console import reported

INSTRUCTION = " Please reason step by step, and put your final answer within \\boxed{}."


def convert(row: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    _, marked, answer = str(row["answer"]).rpartition("####")
    if not (row["question"] and marked and answer.strip()):
        raise UserError(f"Row {name} lacks its question, or the '#### number' that ends its answer.")
    return {"id": name, "prompt": row["question"] + INSTRUCTION, "answer": answer.strip().replace(",", "")}


if __name__ == "__main__":
    with reported():
        # The data set comes with a second, "socratic" copy of every question.
        convert_splits(__doc__, "openai/gsm8k", ("question", "answer"), convert, subset="main")
