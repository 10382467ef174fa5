"""The `math` reward's child process: a JSON question on each line in, a verdict on each line out."""

import json
import logging
import re
import signal
import sys
from typing import Any

from math_verify import parse, verify

from lightrft.rewards.answers import last_boxed

_DELIMITED = re.compile(r"\$.+\$|\\\(|\\\[", re.DOTALL)


def _expression(text: str) -> list[Any]:
    """A bare answer is LaTeX as a whole. Read as prose, `2\\sqrt{3}` would be 2."""
    text = (last_boxed(text) or text).replace("{,}", "")  # 1{,}000
    parsed: list[Any] = parse(text if _DELIMITED.search(text) else f"\\boxed{{{text}}}", parsing_timeout=None)
    return parsed


def is_right(given: str, marked: bool, right: list[str]) -> bool:
    """Return whether `given` equals any right answer. `marked`: it came from a box or an answer block."""
    if any(given.split() == answer.split() for answer in right):
        return True
    parsed = _expression(given) if marked else parse(given, parsing_timeout=None)
    return any(verify(_expression(answer), parsed, timeout_seconds=None) for answer in right)


def main() -> None:
    """Answer the parent's questions until it closes standard input."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the run ends its step first, and then closes our input
        signal.signal(number, signal.SIG_IGN)
    logging.disable(logging.WARNING)  # it warns that its own time limit is off
    replies, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(is_right("1+1", True, ["2"])), file=replies, flush=True)  # ready, with the parser warm
    for line in sys.stdin:
        print(json.dumps(is_right(**json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
