"""Convert GSM8K (`question`, and an `answer` that ends in `#### number`) into rows."""

from pathlib import Path
from typing import Any

from common import exit_on_user_error
from splits import convert_splits

from lightrft import UserError

INSTRUCTION = " Please reason step by step, and put your final answer within \\boxed{}."


def convert(row: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    """Convert one row. Only the final number of its solution is kept."""
    _, marked, answer = str(row["answer"]).rpartition("####")
    if not (row["question"] and marked and answer.strip()):
        raise UserError(f"Row {name} lacks its question, or the '#### number' that ends its answer.")
    return {"id": name, "prompt": row["question"] + INSTRUCTION, "answer": answer.strip().replace(",", "")}


if __name__ == "__main__":
    with exit_on_user_error():
        # The data set comes with a second, "socratic" copy of every question.
        convert_splits(__doc__, "openai/gsm8k", ("question", "answer"), convert, subset="main")
