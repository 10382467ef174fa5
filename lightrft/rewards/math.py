"""`math`: the final answer equals the row's, by math-verify.

Checking runs in a child process. That is the only time limit that holds on any thread and inside a huge integer power.
"""

import atexit
import json
import re
import sys
import threading
from decimal import Decimal
from subprocess import PIPE, Popen
from typing import Any

from lightrft.rewards.answers import final_answer, last_boxed
from lightrft.rewards.exact import accepted_answers

_SECONDS = 5.0
_TAIL = 1000  # characters of an answer that is neither boxed nor tagged
_PROSE = re.compile(r"^\s*[A-Za-z]{3,} [a-z]{2,} ")  # as in "The answer is 5"


class _Checker:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.child: Popen[str] | None = None
        atexit.register(self.close)

    def ask(self, question: dict[str, Any], seconds: float) -> bool:
        with self.lock:
            try:
                return self._exchange(json.dumps(question), seconds)
            except BaseException:
                self.close()  # its late reply must not answer the next question
                raise

    def _exchange(self, line: str, seconds: float) -> bool:
        starting = self.child is None
        command = [sys.executable, "-m", "lightrft.rewards.math_worker"]
        child = self.child = self.child or Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        assert child.stdin and child.stdout
        if starting and not child.stdout.readline():
            raise RuntimeError("math-verify did not start")
        limit = threading.Timer(seconds, child.kill)
        limit.start()
        try:
            print(line, file=child.stdin, flush=True)
            reply = child.stdout.readline()
        finally:
            limit.cancel()
        if not reply:
            raise TimeoutError(f"math-verify gave no verdict within {seconds:g} s")
        return bool(json.loads(reply))

    def close(self) -> None:
        if child := self.child:
            self.child = None
            child.kill()
            child.communicate()


_checker = _Checker()


def math_answer(completion: str, row: dict[str, Any]) -> float:
    """Score 1 if the last box, else the answer block, else the text's last expression equals the row's answer."""
    if (text := final_answer(completion)) is None:
        return 0.0
    given = last_boxed(text)
    if given is None and "\\boxed" in text:  # cut off inside its box
        return 0.0
    marked = given is not None or ("<answer>" in completion and not _PROSE.search(text))
    question = {
        "given": given if given is not None else text[-_TAIL:],
        "marked": marked,
        "right": [
            f"{Decimal(repr(answer)):f}" if type(answer) is float else str(answer) for answer in accepted_answers(row)
        ],
    }
    return float(_checker.ask(question, _SECONDS))


def given_expression(completion: str, row: dict[str, Any]) -> str | None:
    """Extract the last box, else the answer block or a lone word, without white space. Equal values may differ."""
    text = final_answer(completion) or ""
    if "\\boxed" in text:
        text = last_boxed(text) or ""
    elif "<answer>" not in completion and len(text.split()) > 1:
        return None
    return "".join(text.split()) or None
