"""The self-test's work that needs torch, done in child processes."""

import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pagefuzz._errors import ToolError
from pagefuzz._selftest.planted._catalog import Planted, catalog
from pagefuzz._selftest.results import GridRun
from pagefuzz._worker.context import start

T = TypeVar("T")

_BACKENDS_OWN_DEATHS = {
    -signal.SIGALRM: "a hang",
    -signal.SIGABRT: "a crash",
    -signal.SIGSEGV: "a crash",
}


class Inventory(NamedTuple):
    backends: list[Planted]
    has_gpu: bool


class _Died(ToolError):
    def __init__(self, status: int | None) -> None:
        super().__init__(f"a child of the self-test ended with status {status}")
        self.status = status


def inventory() -> Inventory:
    (found,) = _in_child(_take_inventory)
    return found


def run_baseline(name: str, device: str, answers: Path, timeout: float) -> GridRun:
    run = GridRun(cases=0)
    try:
        for failure in _in_child(_run_grid, name, device, answers, timeout):
            run = GridRun(cases=run.cases + 1, failure=failure)
    except _Died as death:
        if death.status not in _BACKENDS_OWN_DEATHS:
            raise
        return GridRun(cases=run.cases + 1, failure=_BACKENDS_OWN_DEATHS[death.status])
    return run


def _take_inventory() -> Iterator[Inventory]:
    from pagefuzz._harness.device import gpu_count

    yield Inventory(list(catalog().values()), gpu_count() > 0)


def _run_grid(name: str, device: str, answers: Path, timeout: float) -> Iterator[str | None]:
    from pagefuzz._selftest.baseline import run_grid

    for failure in run_grid(name, device, answers, timeout):
        yield failure
        if failure:
            return


def _in_child(work: Callable[..., Iterator[T]], *arguments: Any) -> Iterator[T]:
    process, ours = start(_serve, work, arguments)
    try:
        while True:
            message = ours.recv()
            if isinstance(message, ToolError):
                raise message
            yield message
    except EOFError:
        process.join()
        if process.exitcode:
            raise _Died(process.exitcode) from None
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(parent: Connection, work: Callable[..., Iterator[Any]], arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        for message in work(*arguments):
            parent.send(message)
    except Exception:
        parent.send(ToolError(f"the self-test failed in a child:\n{traceback.format_exc()}"))
