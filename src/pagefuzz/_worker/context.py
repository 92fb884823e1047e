"""Starts the processes that may load torch. They fork from one server, which imports it once."""

import fcntl
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess


def start(
    main: Callable[..., None], *arguments: object, loads_torch: bool = True
) -> tuple[BaseProcess, Connection]:
    """Calls `main(connection, *arguments)` in a new process, and returns this end of the pipe."""
    forking, spawning = map(multiprocessing.get_context, ("forkserver", "spawn"))
    forking.set_forkserver_preload(["pagefuzz._worker.child"])
    context = forking if loads_torch else spawning
    ours, theirs = context.Pipe()
    process: BaseProcess = context.Process(target=main, args=(theirs, *arguments))  # type: ignore[attr-defined]
    process.start()
    theirs.close()
    return process, ours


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
