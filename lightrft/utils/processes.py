"""Child processes that do not outlive their parent."""

import os
import signal
import threading
import time

_POLL_SECONDS = 0.1


def exit_with_parent(parent_pid: int, grace_seconds: float = 0.0) -> None:
    """Kill this process `grace_seconds` after its parent ends, even if the parent was killed or this process hangs.

    A process that leads its own group takes the whole group along. The parent must pass its own pid, because it may
    be gone before the child can ask.
    """

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_SECONDS)
        time.sleep(grace_seconds)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
