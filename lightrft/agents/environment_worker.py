"""The process that holds one environment. It is run by its path, so that it does not import torch."""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from lightrft.errors import UserError
from lightrft.utils.user_code import load_function

_SECONDS_TO_CLOSE = 5


def _answer(connection: Connection, held: list[Any]) -> None:
    while True:
        method, argument = pickle.loads(connection.recv_bytes())
        try:
            result = _start(held, *argument) if method == "start" else getattr(held[0], method)(argument)
            answer = pickle.dumps((None, result))  # `send` would share a tensor's memory, which takes a common key
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            answer = pickle.dumps((reason, None))
        connection.send_bytes(answer)


def _start(held: list[Any], spec: str, options: dict[str, Any]) -> bool:
    held.append(load_function(spec, "environment")(**options))
    for method in ("reset", "step"):
        if not callable(getattr(held[0], method, None)):
            raise UserError(f"it has no method '{method}'")
    return True


def _end_with(parent: int) -> None:
    """Even if the environment hangs, and with whatever it has started."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_TO_CLOSE)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    held: list[Any] = []
    try:
        with suppress(EOFError, ConnectionError):
            _answer(Connection(descriptor), held)
    finally:
        if held and hasattr(held[0], "close"):
            held[0].close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
