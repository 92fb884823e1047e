"""Caps the workers on each GPU by its memory, and spreads them over the GPUs.

A slot is a lock on a file. So it holds across the processes of any number of runs, and a killed
process gives its slot up.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

from pagefuzz._errors import ToolError
from pagefuzz._worker.context import die_with_parent, start
from pagefuzz._worker.messages import Gpu

# A worker's context, its largest usual scenario and a spare process.
_BYTES_A_SLOT = 4 * 2**30
_SECONDS_BETWEEN_TRIES = 0.2


def _survey(connection: Connection) -> None:
    from pagefuzz._harness import device

    die_with_parent()
    try:
        connection.send(device.gpus())
    except RuntimeError as error:
        connection.send(str(error))


@cache
def gpus() -> list[Gpu]:
    """Asks a child, since this process must stay clear of CUDA."""
    process, connection = start(_survey)
    with connection:
        try:
            found: list[tuple[str, int]] | str = connection.recv()
        except EOFError:
            found = "the process that asked for them died"
    process.join()
    if isinstance(found, str):
        raise ToolError(f"the GPUs could not be listed: {found}")
    return [Gpu(*each) for each in found]


def slots(devices: Sequence[Gpu]) -> list[tuple[int, str]]:
    """(GPU index, name), with every GPU's first slot before any GPU's second."""
    places = [
        (number, index, f"{gpu.uuid}-{number}")
        for index, gpu in enumerate(devices)
        for number in range(max(1, gpu.total_bytes // _BYTES_A_SLOT))
    ]
    return [(index, name) for _, index, name in sorted(places)]


@contextmanager
def take_slot(devices: Sequence[Gpu]) -> Iterator[int]:
    """Waits for a free slot, and gives the index of its GPU."""
    folder = Path(tempfile.gettempdir(), f"pagefuzz-gpu-slots-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    while True:
        for index, name in slots(devices):
            with (folder / name).open("a") as slot:
                try:
                    fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield index
                return
        time.sleep(_SECONDS_BETWEEN_TRIES)
