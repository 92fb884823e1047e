"""How long the search takes to find each founding report's fault in an engine's own glue.

    python benchmarks/engine_faults.py vllm/flash_attn

Each fault is patched into the installed engine. A failure counts only if the scenario passes
without the patch, so the engine's own defects do not.
"""

import argparse
import math
import time
from unittest import mock

import torch

from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios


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


def search(host, fault, scenarios, seconds):
    """The seconds and scenarios until the fault showed, or None."""
    start = time.monotonic()
    for count, scenario in enumerate(scenarios, 1):
        with wrapped(*fault):
            failures = host.run_once(scenario).failures
        if failures and (plain := host.run_once(scenario)).calls and not plain.failures:
            return round(time.monotonic() - start, 1), count, failures[0].check
        if time.monotonic() - start > seconds:
            break
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backend")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--time", type=float, default=60)
    arguments = parser.parse_args()
    host = Host(Target(arguments.backend, None))
    for name, fault in faults_for(arguments.backend).items():
        drawn = seeded_scenarios(arguments.seed, host.info.supports, BUDGETS[host.info.device])
        print(name, search(host, fault, drawn, arguments.time) or "not found")


if __name__ == "__main__":
    main()
