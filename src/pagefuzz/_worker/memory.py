"""Tells a backend that takes too much memory from a machine that has too little."""

import re
import resource
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from pagefuzz._verdict import Failure, Verdict
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import buffer_tokens, cache_elements, cached_layers

_GIB = 2**30
# What a library may take whatever the batch: workspaces, loaded kernels, a compiler.
_FIXED_BYTES = {"host": 2 * _GIB, "GPU": 4 * _GIB}
_RERUNS = 2
_REQUEST = re.compile(r"allocate (?:more than )?(\d+(?:\.\d+)?) ?(?:bytes|([KMGTPE])i?B)")
# By cgroup version: the mount, the limit, the usage, and the statistics that count page cache.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "(?:in)?active_file"),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_(?:in)?active_file",
    ),
}


class Memory(NamedTuple):
    kind: str
    # What other processes leave for this one.
    free: int
    total: int


def host_memory(root: Path = Path("/")) -> Memory:
    """Within the limits of this process's cgroups and of its address space."""
    machine = psutil.virtual_memory()
    limits = [(machine.available, machine.total), *_cgroup_limits(root)]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append((address_space - psutil.Process().memory_info().vms, machine.total))
    free, total = map(min, zip(*limits, strict=True))
    return Memory("host", max(0, free), total)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, page_cache = _CGROUP_FILES[controller]
        for group in (Path(own), *Path(own).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            # A container sees only some of the groups, and a group with no limit has "max".
            with suppress(OSError, ValueError):
                limit, used = (
                    int((folder / name).read_text()) for name in (limit_file, usage_file)
                )
                statistics = (folder / "memory.stat").read_text()
                cached = re.findall(rf"^{page_cache} (\d+)", statistics, re.MULTILINE)
                yield limit - used + sum(map(int, cached)), limit


def weighed(verdict: Verdict, scenario: Scenario, memory: Memory) -> Verdict:
    """Suspects the backend only if plenty was free. Asking for more than exists is a failure."""
    suspect, asked = verdict.suspect, _bytes_asked(verdict.shortage or "")
    assert suspect is not None
    free = (
        f"{memory.free / _GIB:,.1f} of {memory.total / _GIB:,.1f} GiB of {memory.kind} memory free"
    )
    cause = suspect.message
    if suspect.check == "error":
        # Allocators list what every process holds, which would make each failure look new.
        cause = f"{cause.partition(':')[0]}: out of memory"
        cause += f", asking for {asked / _GIB:,.2f} GiB" * bool(asked)
    suspect = replace(suspect, message=f"{cause}, with {free}")
    if asked > memory.total:
        return _failed(verdict, suspect)
    fixed = min(_FIXED_BYTES[memory.kind], memory.total // 4)
    ours, naive = _bytes_needed(scenario)
    is_plenty = memory.free - ours >= min(fixed + naive, memory.total // 2)
    return replace(verdict, suspect=suspect if is_plenty else None)


class Repeats:
    """Memory can be short for a moment only, so a suspect must fail again to be a finding."""

    def __init__(self) -> None:
        # These are not rerun, which keeps shrinking quick.
        self._proven: set[str | None] = set()

    def settled(self, verdict: Verdict, rerun: Callable[[], Verdict]) -> Verdict:
        if not (suspect := verdict.suspect):
            return verdict
        for _ in range(0 if suspect.origin in self._proven else _RERUNS):
            again = rerun()
            if again.failures:
                return again
            if not again.suspect:
                # Even a pass says little: the process that failed had run other scenarios.
                return replace(verdict, suspect=None)
        self._proven.add(suspect.origin)
        return _failed(verdict, suspect)


def _failed(verdict: Verdict, suspect: Failure) -> Verdict:
    return replace(verdict, failures=(suspect,), out_of_memory=False, shortage=None, suspect=None)


def _bytes_asked(message: str) -> float:
    match = _REQUEST.search(message)
    return float(match[1]) * 1024.0 ** " KMGTPE".index(match[2] or " ") if match else 0.0


def _bytes_needed(scenario: Scenario) -> tuple[int, int]:
    """By the harness, and by a kernel that gathers and scores everything at once in float32."""
    layers, steps = cached_layers(scenario), scenario.steps
    caches = sum(cache_elements(layer, scenario.pools[layer.pool]) for layer in layers)
    width = sum(
        (each.q_heads + each.kv_heads) * (each.head_dim + each.value_dim) for each in layers
    )
    scores = max(
        heads * sum(row.kv_len * (row.q_len + dim) for row in step.rows)
        for heads, dim in {(layer.q_heads, layer.head_dim) for layer in layers}
        for step in steps
    )
    # In 16 bits, the harness keeps up to three copies of a cache and four of a step's tensors.
    return 6 * caches + 8 * width * sum(map(buffer_tokens, steps)), 4 * caches + 8 * scores
