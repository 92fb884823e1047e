"""Correct backends that run out of memory, or are killed, on a context of 6 or more."""

import os
import signal
from pathlib import Path

import torch

from pagefuzz.oracle import paged_attention

# The test names a file here. It gets a character for each time that the backend misbehaved.
TALLY = "GREEDY_TALLY"


def backend(misbehave, times=1000):
    def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
        tally = Path(os.environ[TALLY])
        if kv_lens.max() >= 6 and len(tally.read_text()) < times:
            tally.write_text(tally.read_text() + "x")
            misbehave()
        call = (q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale)
        return paged_attention(*call)[0].to(q.dtype)

    return attention


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has ...")


asks_for_petabytes = backend(lambda: torch.empty(2**50))
exhausts, exhausts_twice = backend(exhaust), backend(exhaust, times=2)
is_killed, is_killed_twice = backend(kill), backend(kill, times=2)
