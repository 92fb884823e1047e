"""Imports an engine once, which is slow, and forks a fresh process for each start of it.

An engine whose import initialises CUDA is started in this process instead, and only once.
"""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import cast

import torch

from pagefuzz._engines.drive import described, run_workload
from pagefuzz._engines.protocol import ENGINES, Description, Engine, Setup
from pagefuzz._errors import UsageError
from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._verdict import Phase
from pagefuzz._worker.compiles import CompileWatch
from pagefuzz._worker.messages import Unavailable
from pagefuzz.backends._loading import resolve

# No engine may call out, or listen anywhere but on the loopback address.
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SECONDS_BETWEEN_BEATS = 0.1


def serve(
    connection: Connection, spec: str, folder: str, flags: list[str], defects: list[EngineDefect]
) -> None:
    """Sends a description. Then, for each setup: the fork's id, its messages, and its status."""
    os.chdir(folder)
    os.environ.update(_OFFLINE)
    torch.set_num_threads(1)
    # An engine's locks then have no names, which a killed fork would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    kind = _load(spec)
    declared = kind.choices, kind.head_dims, kind.features, kind.workloads_per_start
    description = Description(*declared, *kind.sort_flags(flags), not torch.cuda.is_initialized())
    connection.send(description)
    gc.freeze()
    while True:
        # Anything else was meant for a fork that has died.
        if isinstance(setup := connection.recv(), Setup):
            if not (pid := description.forks and os.fork()):
                connection.send(os.getpid())
                return _serve_workloads(connection, kind, setup, defects)
            connection.send(("ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _load(spec: str) -> type[Engine]:
    try:
        return cast(type[Engine], resolve(ENGINES.get(spec, spec)))
    except Unavailable:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == spec:
            raise Unavailable(f"{spec} is not installed") from None
        raise UsageError(f"{spec} could not be imported:\n{described(error)}") from None


def _serve_workloads(
    connection: Connection, kind: type[Engine], setup: Setup, defects: list[EngineDefect]
) -> None:
    os.ftruncate(1, 0)
    try:
        engine = kind(setup)
        facts, _ = engine.facts, engine.probe
    except (UsageError, Unavailable):
        raise
    except Exception as error:
        raise UsageError(described(error)) from None
    connection.send(facts)
    compiles = CompileWatch(lambda on: connection.send(Phase.COMPILER if on else Phase.BACKEND))
    while True:
        workload, tell = connection.recv(), _teller(connection)
        os.ftruncate(1, 0)
        with torch.no_grad():
            connection.send(run_workload(engine, setup, workload, defects, tell))
        compiles.take_seconds()


def _teller(connection: Connection) -> Callable[[Phase], None]:
    """Sends each change of phase, and a sign of life now and then."""
    last, when = Phase.ORACLE, 0.0

    def tell(phase: Phase) -> None:
        nonlocal last, when
        if phase is not last or time.monotonic() - when > _SECONDS_BETWEEN_BEATS:
            last, when = phase, time.monotonic()
            connection.send(phase)

    return tell
