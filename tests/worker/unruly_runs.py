"""Starts the unruly backend, and watches the processes that it leaves."""

import os
import signal
import time
from pathlib import Path

import unruly
from building import eager, row, scenario

from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker

STEP = eager(row(0, 1, 6, [3, 1]))
PATIENCE = 120


def worker_for(name="attention", path=unruly.__file__):
    return Worker(Target(f"{path}:{name}", "cpu"), timeout=PATIENCE)


def acting(act):
    return scenario(STEP, knobs={"act": unruly.ACTS.index(act)})


def assert_passes(worker, act=unruly.behave):
    verdict = worker.run(acting(act))
    assert (verdict.failures, verdict.calls) == ((), 1)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def started_processes(folder):
    """(fork server, child, the child's helper)"""
    file = folder / "pids"
    assert eventually(lambda: file.exists() and file.read_text().endswith("\n"))
    return tuple(map(int, file.read_text().split()))


def is_running(pid):
    """A zombie that waits for init to collect it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def all_end(*pids):
    """Survivors are killed, so that a failing test leaves none behind."""
    ended = eventually(lambda: not any(map(is_running, pids)), seconds=30)
    for pid in filter(is_running, pids):
        os.kill(pid, signal.SIGKILL)
    return ended
