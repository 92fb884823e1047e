"""A correct backend that misbehaves in the way that its scenario's knob picks."""

import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from pagefuzz import supports
from pagefuzz._harness.overruns import GuardedAllocations
from pagefuzz.oracle import paged_attention

# The test names a folder here, for process ids.
FOLDER = "UNRULY_FOLDER"


def behave():
    pass


def segfault():
    ctypes.string_at(0)


def abort():
    os.write(2, b"assertion failed in kernel.cu\n")
    os.abort()


def leave():
    os._exit(7)


def leave_quietly():
    os._exit(0)


def hang():
    time.sleep(600)


def abort_in_operator():
    library = torch.library.Library("unruly", "DEF")
    library.define("die(Tensor x) -> ()")
    library.impl("die", lambda x: abort(), "CPU")
    # The harness enters this itself only on a GPU.
    with GuardedAllocations(torch.device("cpu")):
        torch.ops.unruly.die(torch.ones(1))


def fail():
    raise ValueError("bad shape")


def chatter():
    print("x" * 200_000, flush=True)
    print("warning", file=sys.stderr)
    os.write(1, b"\xff\x00\x80" * 1000)


def start_helper():
    """As a library that keeps compile workers does."""
    if not (helper := os.fork()):
        time.sleep(600)
        os._exit(0)
    with (Path(os.environ[FOLDER]) / "pids").open("a") as file:
        print(os.getppid(), os.getpid(), helper, file=file)


def start_helper_and_abort():
    start_helper()
    os.abort()


def start_helper_and_hang():
    start_helper()
    # A PyDLL call keeps the interpreter's lock, as a hung kernel launch may.
    ctypes.PyDLL(None).sleep(600)


ACTS = [
    behave,
    segfault,
    abort,
    leave,
    leave_quietly,
    hang,
    fail,
    chatter,
    start_helper,
    start_helper_and_abort,
    start_helper_and_hang,
    abort_in_operator,
]


@supports(knobs={"act": range(len(ACTS))})
def attention(q, act, **core):
    ACTS[act]()
    return paged_attention(q, **core)[0].to(q.dtype)


_calls = []


def right_only_once(q, **core):
    _calls.append(None)
    return paged_attention(q, **core)[0].to(q.dtype) + (len(_calls) > 1)


@supports(compiles_on=["dtype", "head_dim"])
def compiled(q, **core):
    with (Path(os.environ[FOLDER]) / "calls").open("a") as file:
        print(q.shape[-1], core["kv_lens"].item(), file=file)
    return paged_attention(q, **core)[0].to(q.dtype)


def threads_that_numpy_starts():
    before = psutil.Process().num_threads()
    np.ones((500, 500)) @ np.ones((500, 500))
    return psutil.Process().num_threads() - before
