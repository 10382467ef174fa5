"""A child that outlives a killed parent would hold its GPU, port or browser for good."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

CHILD = """
import os, subprocess, sys, time
from lightrft.utils.processes import exit_with_parent
exit_with_parent(int(sys.argv[1]))
print(os.getpid(), subprocess.Popen(["sleep", "120"]).pid, flush=True)
time.sleep(120)
"""
PARENT = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", sys.argv[1], str(os.getpid())], start_new_session=sys.argv[2] == "True")
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ends(pid):
    deadline = time.monotonic() + 30
    while is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_alive(pid)


@pytest.mark.parametrize("leads_group", [True, False])
def test_a_child_ends_with_its_killed_parent_and_takes_only_its_own_group_along(leads_group):
    command = [sys.executable, "-c", PARENT, CHILD, str(leads_group)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        child, grandchild = map(int, parent.stdout.readline().split())
        try:
            time.sleep(0.3)
            assert is_alive(child)
            parent.kill()
            assert ends(child)
            assert ends(grandchild) if leads_group else is_alive(grandchild)
        finally:
            for pid in filter(is_alive, (child, grandchild)):
                os.kill(pid, signal.SIGKILL)
