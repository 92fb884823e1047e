"""Starts the processes that may load torch. They fork from one server, which imports it once."""

import fcntl
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType

_PRELOADED = ["pagefuzz._worker.child", "pagefuzz._worker.process", "pagefuzz._search.producer"]
_CHILD_ENVIRONMENT = {
    # Else a local `random.py` would shadow Python's.
    "PYTHONSAFEPATH": "1",
    # Else each worker's diagnoses would keep a thread of NumPy's spinning on every core.
    "OPENBLAS_NUM_THREADS": "1",
}


def start(
    main: Callable[..., None], *arguments: object, loads_torch: bool = True
) -> tuple[BaseProcess, Connection]:
    """Calls `main(connection, *arguments)` in a new process, and returns this end of the pipe."""
    forking, spawning = map(multiprocessing.get_context, ("forkserver", "spawn"))
    forking.set_forkserver_preload(_PRELOADED)
    # The server may have imported Triton, which decides then whether it is interpreted.
    forks = loads_torch and os.environ.get("TRITON_INTERPRET") != "1"
    context = forking if forks else spawning
    ours, theirs = context.Pipe()
    everything = (dict(os.environ), main, theirs, *arguments)
    process: BaseProcess = context.Process(target=_enter, args=everything)  # type: ignore[attr-defined]
    with _without_the_users_main(), _by_default(_CHILD_ENVIRONMENT):
        with _sigint_blocked():
            if forks:
                forkserver.ensure_running()
            else:
                process.start()
        if forks:
            # This waits for the server's imports, and the user must be able to interrupt that.
            process.start()
    theirs.close()
    return process, ours


def _enter(environ: dict[str, str], main: Callable[..., None], *arguments: object) -> None:
    os.environ.clear()
    os.environ.update(environ)
    main(*arguments)


@contextmanager
def _without_the_users_main() -> Iterator[None]:
    """Else a child would rerun the main script."""
    with ExitStack() as undo:
        undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        yield


@contextmanager
def _by_default(variables: dict[str, str]) -> Iterator[None]:
    with ExitStack() as undo:
        for name in (name for name in variables if not os.environ.get(name)):
            undo.callback(os.environ.pop, name)
            os.environ[name] = variables[name]
        yield


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A new process inherits the mask, so it prints no traceback from the middle of its imports."""
    resource_tracker.ensure_running()  # first, since starting it clears the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent() -> None:
    """When the parent's end of its pipe closes, the kernel sends this group SIGIO, which is fatal.

    Unlike a watching thread, this works while a hung kernel holds the interpreter's lock.
    """
    # A group of its own lets the parent kill whatever this starts, and keeps Ctrl-C out.
    os.setsid()
    parent = multiprocessing.parent_process()
    assert parent is not None
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    flags = fcntl.fcntl(parent.sentinel, fcntl.F_GETFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, flags | os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
