"""How long the search takes to find each founding report's fault in an engine's own glue.

    python benchmarks/engine_faults.py vllm/flash_attn

Each fault is patched into the installed engine. A failure counts only if the scenario passes
without the patch, so the engine's own defects do not. Times leave out starts and compiles.
"""

import argparse
import dataclasses
import math
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace

from pagefuzz._narrowing import narrowed
from pagefuzz._search.job import Job
from pagefuzz._search.sources import scenarios_for
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import load_ledger
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker
from pagefuzz.backends._loading import load
from pagefuzz.scenario._simple import one_step

LEDGER = Path(__file__).parents[1] / "regressions"


def wrapped(path, change):
    """Patches `path` to call `change(original, ...)`."""
    original = mock.patch(path).get_original()[0]
    return mock.patch(path, lambda *args, **named: change(original, *args, **named))


def vllm_stale_padding(original, tables, rows, starts, positions, tokens):
    """The slots of padding tokens keep what a larger batch left there."""
    before = tables.slot_mappings.clone()
    slots = original(tables, rows, starts, positions, tokens)
    return slots.copy_(torch.where(slots < 0, before[:, :tokens], slots))


def vllm_first_table(original, *args, **named):
    """Every group of layers reads through the first group's block table."""
    tables = original(*args, **named)
    for table in tables[1:]:
        width = min(table.shape[1], tables[0].shape[1])
        # Within what this group names, so that no kernel leaves the pool.
        table[:, :width] = torch.minimum(tables[0][:, :width], table.max())
    return tables


def vllm_temporary_lengths(original, *args, seq_lens, **named):
    """The graph is bound to a copy of the lengths, which no replay refreshes."""
    KEPT.append(seq_lens.clone())
    return original(*args, seq_lens=KEPT[-1], **named)


def vllm_base_two(original, *, prefix_lse, **named):
    """The context's LSE is in another base than the new tokens'."""
    return original(prefix_lse=prefix_lse * math.log2(math.e), **named)


def vllm_early_eviction(original, *args, sliding_window_reach, **named):
    """The block that holds a window's oldest key counts as evicted."""
    reach = [each - (each > 1) for each in sliding_window_reach]
    return original(*args, sliding_window_reach=reach, **named)


def sglang_stale_padding(original, slot, *sizes):
    """The slots of padding tokens keep what a larger batch left there."""
    return None if slot.name == "out_cache_loc" else original(slot, *sizes)


def sglang_primary_pool(original, pool, slots):
    """Layers with a window are given the full pool's slots."""
    return slots.long() % (pool.size_swa + pool.page_size)


def sglang_temporary_lengths(original, *args, **named):
    """Replays are planned for the lengths at capture."""
    view = original(*args, **named)
    view.seq_lens, view.seq_lens_cpu = map(torch.ones_like, (view.seq_lens, view.seq_lens_cpu))
    return view


def sglang_wide_window(original, module, *args, sliding_window_size, **named):
    """The window counts the query's own key twice."""
    wider = sliding_window_size + (sliding_window_size > 0)
    return original(module, *args, sliding_window_size=wider, **named)


# Freed memory would be used again, and then a kernel could read anywhere.
KEPT = []
PATCHES = ExitStack()
_TABLES = "vllm.v1.worker.gpu.block_table.BlockTables"
FAULTS = {
    "vllm": {
        "rtp-llm-980": (f"{_TABLES}.compute_slot_mappings", vllm_stale_padding),
        "trtllm-17643": (f"{_TABLES}.gather_block_tables", vllm_first_table),
        "atom-1412": (
            "vllm.v1.worker.gpu.model_states.default.build_attn_metadata",
            vllm_temporary_lengths,
        ),
        "vllm-ascend-5704": (
            "vllm.model_executor.layers.attention.mla_attention.merge_attn_states",
            vllm_base_two,
        ),
        "trtllm-16714": (f"{_TABLES}.__init__", vllm_early_eviction),
    },
    "sglang": {
        "rtp-llm-980": (
            "sglang.srt.model_executor.cuda_graph_buffer_registry.GraphSlot.reset_padding",
            sglang_stale_padding,
        ),
        "trtllm-17643": (
            "sglang.srt.mem_cache.swa_memory_pool.SWAKVPool.translate_loc_from_full_to_swa",
            sglang_primary_pool,
        ),
        "atom-1412": (
            "pagefuzz.backends.sglang.private.build_replay_fb_view",
            sglang_temporary_lengths,
        ),
        "trtllm-16714": (
            "sglang.srt.layers.radix_attention.RadixAttention.__init__",
            sglang_wide_window,
        ),
    },
}


def faults_for(backend):
    """An MLA backend has chunks to merge, and no window."""
    lacks = "trtllm-16714" if "mla" in backend else "vllm-ascend-5704"
    faults = FAULTS[backend.partition("/")[0]]
    return {name: fault for name, fault in faults.items() if name != lacks}


def planted(backend):
    """The backend's adapter, with a knob `fault` that counts its faults from 1."""
    real, faults = load(backend).source, list(faults_for(backend).values())

    def start(self, model, cache, limits):
        PATCHES.close()
        if number := model.knobs["fault"]:
            PATCHES.enter_context(wrapped(*faults[number - 1]))
        real.__init__(self, model, cache, limits)

    knobs = {**real.supports.knobs, "fault": range(len(faults) + 1)}
    supports = dataclasses.replace(real.supports, knobs=knobs)
    return type(real.__name__, (real,), {"__init__": start, "supports": supports})


def __getattr__(backend):
    """So that a worker loads `engine_faults.py:vllm/flash_attn`."""
    if "/" not in backend:
        raise AttributeError(backend)
    return planted(backend)


def search(plain, faulty, number, scenarios, limit):
    """The seconds and scenarios until the fault showed."""
    # The last fault may have ended the process.
    faulty.run(one_step(plain.info.supports, [(1, 5)]))
    seconds, started = 0.0, time.monotonic()
    for count, scenario in enumerate(scenarios, 1):
        setup = faulty.setup_seconds
        verdict = faulty.run(replace(scenario, knobs={**scenario.knobs, "fault": number}))
        compiling = verdict.compile_seconds + faulty.setup_seconds - setup
        seconds += time.monotonic() - started - compiling
        if verdict.failures and (right := plain.run(scenario)).calls and not right.failures:
            return f"`{verdict.failures[0].check}` after {seconds:.1f} s, in scenario {count}"
        if seconds > limit:
            break
        started = time.monotonic()
    return f"not found in {count} scenarios"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backend")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--time", type=float, default=60)
    given = parser.parse_args()
    job = Job(target=Target(given.backend), settings=Settings(seed=given.seed))
    with Worker(job.target) as plain, Worker(Target(f"{__file__}:{given.backend}")) as faulty:
        supports, _ = narrowed(plain.info.supports, job.settings)
        known = KnownDefects(plain, load_ledger(LEDGER))
        faulty.keep_warm_ups_off(known.must_never_run)
        for number, name in enumerate(faults_for(given.backend), 1):
            drawn = scenarios_for(supports, job, plain.info)
            safe = filter(None, map(known.without_unsafe_steps, drawn))
            print(f"{name}: {search(plain, faulty, number, safe, given.time)}", flush=True)


if __name__ == "__main__":
    main()
