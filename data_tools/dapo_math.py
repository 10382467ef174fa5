"""Convert DAPO-Math-17k, or a test set with `problem` and `answer` such as AIME, into rows that ask for a box."""

import argparse
import re
from pathlib import Path
from typing import Any

from common import exit_on_user_error, log, require_new_file, warn
from splits import find_splits, read_split

from lightrft import UserError, write_rows

INSTRUCTION = " Please reason step by step, and put your final answer within \\boxed{}."
# DAPO's instruction surrounds each problem, and asks for another form of answer.
OPENING = re.compile(r"\ASolve the following math problem step by step\. The last line of your response .*\n+")
CLOSING = 'Remember to put your answer on its own line after "Answer:".'


def convert(row: dict[str, Any], number: int) -> tuple[str, str]:
    """Convert one row into its prompt and its answer."""
    match row:
        case {"prompt": [{"content": str(text)}], "reward_model": {"ground_truth": answer}}:
            problem = OPENING.sub("", text).rstrip().removesuffix(CLOSING)
        case {"problem": str(problem), "answer": answer}:
            pass
        case _:
            raise UserError(
                f"Row {number} needs a 'prompt' of one message and 'reward_model.ground_truth', "
                f"or 'problem' and 'answer'. It has: {', '.join(row)}."
            )
    if not problem.strip() or answer is None or not str(answer).strip():
        raise UserError(f"Row {number} lacks its problem or its answer.")
    return problem.strip() + INSTRUCTION, str(answer)


def main() -> None:
    """Convert the data that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="BytedTsinghua-SIA/DAPO-Math-17k, a folder, or a .parquet or .jsonl file")
    parser.add_argument("out", type=Path, help="a new .jsonl file")
    parser.add_argument("--unique", action="store_true", help="keep one of each set of equal rows")
    args = parser.parse_args()
    require_new_file(args.out)
    splits = find_splits(args.source)
    if len(splits) > 1:
        raise UserError(f"{args.source} holds several splits ({', '.join(splits)}). Name the file of one.")
    [files] = splits.values()
    pairs = [convert(row, number) for number, row in enumerate(read_split(files), 1)]
    distinct = list(dict.fromkeys(pairs))
    if repeats := len(pairs) - len(distinct):
        advice = "They are left out." if args.unique else "--unique leaves them out."
        warn(f"{repeats:,} of {len(pairs):,} rows repeat an earlier one. {advice}")
    kept = distinct if args.unique else pairs
    write_rows(args.out, [{"id": str(n), "prompt": text, "answer": answer} for n, (text, answer) in enumerate(kept, 1)])
    log(f"Wrote {len(kept):,} rows to {args.out}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
