"""Every GPU-only call, for CUDA and ROCm. A port to another accelerator changes this file."""

import ctypes
import gc
import importlib.util
import math
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import TypeVar

import torch

from pagefuzz._harness.recorder import record

T = TypeVar("T")

# Long enough for the host to plan the next step before this one starts.
_LAG_SECONDS = 0.012
_BYTES_TO_KEEP = 2**31
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( error|\]):.*out of memory|(CU|HIP)BLAS_STATUS_ALLOC_FAILED"
    "|can't allocate memory|std::bad_alloc"
)


def preload() -> None:
    """Imports what every worker on a GPU needs. It leaves CUDA alone, so workers can still fork."""
    if torch.backends.cuda.is_built():
        # The first call of any custom operator imports this, which takes seconds.
        importlib.import_module("torch._dynamo")
        if importlib.util.find_spec("triton"):
            # Before its first launch, Triton hashes its own library for half a second.
            importlib.import_module("triton.runtime.cache").triton_key()


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpus() -> list[tuple[str, int]]:
    """The UUID and the bytes of each."""
    properties = map(torch.cuda.get_device_properties, range(gpu_count()))
    return [(str(each.uuid), each.total_memory) for each in properties]


def select(kind: str, index: int | None) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if index is not None:
        torch.cuda.set_device(index % gpu_count())
    return torch.device("cuda", torch.cuda.current_device())


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def architecture(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    if torch.version.hip:  # Its capability would make gfx90a pass for sm90.
        return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]
    return "sm{}{}".format(*torch.cuda.get_device_capability(device))


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def memory_left(device: torch.device) -> tuple[int, int]:
    """The bytes of a GPU that are free or in this process's allocator, and all its bytes."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device), total


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def fault(device: torch.device) -> str | None:
    """The error that has poisoned this process's context, if there is one."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def forget_failed_launch(device: torch.device) -> None:
    """A library may leave its error set, and torch would raise it from our next operator."""
    if device.type == "cuda":
        with suppress(RuntimeError):
            torch.ones(1, device=device)


def lag(device: torch.device, held_until: float) -> float:
    """Delays the stream, as the rest of a model would, by a host callback that leaves the GPU free.

    Returns the earliest time at which it resumes. Pass that back, so that delays do not add up.
    """
    now = time.monotonic()
    if device.type == "cuda":
        stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
        microseconds = math.ceil(1e6 * (now + _LAG_SECONDS - max(now, held_until)))
        sleep, length = _library(None).usleep, ctypes.c_void_p(microseconds)
        if torch.version.hip:
            # Found through torch's extension, so that it is in the runtime that torch has loaded.
            launch = _library(torch._C.__file__).hipLaunchHostFunc
        else:
            launch = _library("libcuda.so.1").cuLaunchHostFunc
        if status := launch(stream, sleep, length):
            raise RuntimeError(f"queuing a delay on the stream failed with status {status}")
    return now + _LAG_SECONDS


_library = cache(ctypes.CDLL)


def is_out_of_memory(error: BaseException) -> bool:
    """On a shared GPU, the driver or BLAS may find it full before torch's allocator does."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def refused_allocations() -> int:
    """So far in this process. Some libraries, such as those on torch's stable ABI, reword them."""
    return int(torch.cuda.memory_stats_as_nested_dict().get("num_ooms", 0))


def release_memory(device: torch.device) -> None:
    """Frees cached memory after a large scenario, since workers share the GPU."""
    if device.type == "cuda":
        # `memory_reserved` flattens and sorts all the statistics, in half a millisecond.
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        if statistics["allocated_bytes"]["all"]["current"] > _BYTES_TO_KEEP:
            # An adapter that refers to itself keeps its caches until the next full collection.
            gc.collect()
        if statistics["reserved_bytes"]["all"]["current"] > _BYTES_TO_KEEP:
            torch.cuda.empty_cache()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def capture(device: torch.device, work: Callable[[], T]) -> Callable[[], T]:
    """Warms `work` up and captures it. Each replay returns the captured call's result, refilled."""
    if device.type == "cpu":
        work()
        return record(work)
    stream, anchor = _capture_context()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        # An earlier scenario's graph may be garbage, and to destroy it now would spoil the capture.
        with ExitStack() as capturing:
            if gc.isenabled():
                gc.disable()
                capturing.callback(gc.enable)
            graph.capture_begin(anchor.pool())
            capturing.callback(graph.capture_end)
            result = work()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> T:
        graph.replay()
        return result

    return replay


@cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A side stream, and a graph that keeps one memory pool alive for all later ones."""
    stream, anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, anchor
