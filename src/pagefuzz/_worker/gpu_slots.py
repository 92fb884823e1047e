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
from pathlib import Path

from pagefuzz._worker.messages import Gpu
from pagefuzz._worker.process import call

# A worker's context, its largest usual scenario and a spare process.
_BYTES_PER_SLOT = 4 * 2**30
_SECONDS_BETWEEN_TRIES = 0.2


@cache
def gpus() -> list[Gpu]:
    """Asks a child, since this process must stay clear of CUDA."""
    return [Gpu(*each) for each in call("list the GPUs", "pagefuzz._harness.device:gpus")]


def slots(devices: Sequence[Gpu]) -> list[tuple[int, str]]:
    """(GPU index, name), with every GPU's first slot before any GPU's second."""
    places = [
        (number, index, f"{gpu.uuid}-{number}")
        for index, gpu in enumerate(devices)
        for number in range(max(1, gpu.total_bytes // _BYTES_PER_SLOT))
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
