"""Starts the unruly backend, and finds the processes that it leaves."""

import unruly
from building import eager, row, scenario
from processes import eventually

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


def started_processes(folder):
    """(fork server, child, the child's helper)"""
    file = folder / "pids"
    assert eventually(lambda: file.exists() and file.read_text().endswith("\n"), PATIENCE)
    return tuple(map(int, file.read_text().split()))
