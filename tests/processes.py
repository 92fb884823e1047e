"""Watches the processes that a test has started."""

import os
import signal
import time
from pathlib import Path

import psutil

PATIENCE = 300


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def _stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["X", "0"]


def parent_of(pid):
    return int(_stat(pid)[1])


def family_of(pid):
    """It and all its descendants."""
    # They may get killed, and the parent of an orphan is init, whose family is the whole machine.
    assert psutil.Process() in psutil.Process(pid).parents(), "the test did not start this process"
    return [pid, *(each.pid for each in psutil.Process(pid).children(recursive=True))]


def is_running(pid):
    """A zombie that waits for init to collect it has ended."""
    return _stat(pid)[0] not in "ZX"


def all_end(pids):
    """Survivors are killed, so that a failing test leaves none behind."""
    ended = eventually(lambda: not any(map(is_running, pids)), seconds=30)
    for pid in filter(is_running, pids):
        os.kill(pid, signal.SIGKILL)
    return ended
