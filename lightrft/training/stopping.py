"""SIGTERM and Ctrl-C end a run after its step, with a checkpoint."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NoReturn

from lightrft.utils import distributed

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # a launcher passes on a signal that its ranks have had already


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Yield what all ranks call for the signal that any of them has had, or 0. A second signal ends at once."""
    received: list[tuple[int, float]] = []

    def note(number: int, frame: object) -> None:
        if not received:
            received.append((number, monotonic()))
            if distributed.rank() == 0:  # print() must not be entered twice
                os.write(2, b"Stopping after this step, with a checkpoint. Once more stops at once.\n")
        elif monotonic() - received[0][1] > _ECHO_SECONDS:
            end_by(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
    try:
        yield lambda: max(distributed.gather(received[0][0] if received else 0))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def end_by(number: int) -> NoReturn:
    """End the process as this signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
