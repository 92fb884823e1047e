"""Watches the processes that a test has started."""

import os
import signal
import time
from pathlib import Path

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
    everyone = (int(each.name) for each in Path("/proc").glob("[0-9]*"))
    children = [each for each in everyone if parent_of(each) == pid]
    return [pid, *(member for child in children for member in family_of(child))]


def is_running(pid):
    """A zombie that waits for init to collect it has ended."""
    return _stat(pid)[0] not in "ZX"


def all_end(pids):
    """Survivors are killed, so that a failing test leaves none behind."""
    ended = eventually(lambda: not any(map(is_running, pids)), seconds=30)
    for pid in filter(is_running, pids):
        os.kill(pid, signal.SIGKILL)
    return ended
