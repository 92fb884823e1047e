"""The child's main loop. The fork server imports this once, so a child starts with torch loaded."""

import faulthandler
import fcntl
import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection

import msgspec
import torch

from pagefuzz._data import vectors
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Phase, Target, Unavailable
from pagefuzz.scenario import Scenario

vectors.warm_up()


def serve(connection: Connection, target: Target, log_path: str, environ: dict[str, str]) -> None:
    # A group of its own lets the parent kill whatever the backend started, and keeps Ctrl-C out.
    os.setsid()
    _die_with_parent()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log, all_threads=False)
    os.environ.clear()
    os.environ.update(environ)
    torch.set_num_threads(1)

    def announce(backend_is_running: bool) -> None:
        connection.send(Phase.BACKEND if backend_is_running else Phase.ORACLE)

    try:
        host = Host(target)
        connection.send(host.info)
        while True:
            encoded, explain = connection.recv()
            os.ftruncate(log, 0)
            scenario = msgspec.msgpack.decode(encoded, type=Scenario)
            connection.send(host.run(scenario, explain, announce))
    except (Unavailable, UsageError, ToolError) as error:
        connection.send(error)
    except Exception:
        connection.send(ToolError(f"pagefuzz failed in its worker:\n{traceback.format_exc()}"))


def _die_with_parent() -> None:
    """When the parent's end of its pipe closes, the kernel sends SIGIO, which is fatal.

    Unlike a watching thread, this works while a hung kernel holds the interpreter's lock.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    flags = fcntl.fcntl(parent.sentinel, fcntl.F_GETFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, flags | os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
