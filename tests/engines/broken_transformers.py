"""transformers' continuous batching, each with one fault patched into its own code."""

import os
import signal
import time
from itertools import chain, repeat

import torch
from msgspec.structs import replace
from transformers.generation.continuous_batching import cache, requests, scheduler
from transformers.generation.continuous_batching.cache_allocators import cache_allocator

from pagefuzz._engines.transformers import Transformers
from pagefuzz.engines import Probe

Ledger, Allocator = cache_allocator.BlockLedger, cache_allocator.CacheAllocator


FAULTS = {}


def broken(owner, name):
    """The fault is called with the real function, and then with its arguments."""
    return lambda fault: FAULTS.setdefault(fault.__name__, (owner, name, fault))


@broken(cache_allocator, "compute_block_hash")
def hash_without_parent(real, parent, tokens):
    return real(None, tokens)


@broken(cache_allocator, "compute_block_hash")
def hash_without_last_token(real, parent, tokens):
    return real(parent, tokens[:-1])


@broken(Ledger, "release")
def page_given_away(real, ledger, block, *more):
    """A shared page is freed with its first owner, and forgotten by the others."""
    given = vars(ledger).setdefault("given", [])
    if block in given:
        given.remove(block)
        return False
    given += [block] * (ledger.shared_ref_counts.pop(block, 1) - 1)
    return real(ledger, block, *more)


@broken(Allocator, "copy_blocks")
def fork_not_copied(real, allocator, sources, copies):
    real(allocator, sources[:1], copies[:1])


@broken(requests.RequestState, "create_equivalent_initial_request")
def preemption_loses_a_token(real, state):
    again = real(state)
    if len(state.generated_tokens) > 1:
        again.remaining_prefill_tokens[-1] = again.remaining_prefill_tokens[-2]
    return again


@broken(requests.RequestState, "to_generation_output")
def answer_out_of_order(real, state):
    output = real(state)
    if state._true_initial_tokens:
        output.generated_tokens.reverse()
    return output


@broken(scheduler.Scheduler, "clear_cancelled_requests")
def abort_blocks_new_requests(real, self):
    cancelled = real(self)
    self.block_new_requests |= bool(cancelled)
    return cancelled


@broken(cache.PagedAttentionCache, "perform_cache_copy")
def fork_crashes(real, *_):
    os.kill(os.getpid(), signal.SIGSEGV)


@broken(cache.PagedAttentionCache, "perform_cache_copy")
def fork_hangs(real, *_):
    time.sleep(1000)


@broken(cache.PagedAttentionCache, "perform_cache_copy")
def fork_raises(real, *_):
    raise KeyError("no such block")


@broken(cache.PagedAttentionCache, "perform_cache_copy")
def fork_runs_short(real, *_):
    torch.cuda.memory_stats_as_nested_dict = lambda: {"num_ooms": 1}
    raise RuntimeError("aten::new_empty API call failed")


@broken(Probe, "end")
def decodes_go_unrecorded(real, probe, batch, hidden):
    if max(batch.q_lens) > 1:
        real(probe, batch, hidden)


@broken(cache.PagedAttentionCache, "search_prefix_match")
def never_hits(real, *_):
    return 0


@broken(Allocator, "copy_blocks")
def fork_not_copied_once_worn(real, allocator, sources, copies):
    """It needs what an earlier workload left, as a stale buffer does."""
    if vars(Broken).get("first", allocator) is allocator:
        Broken.first = allocator
        real(allocator, sources, copies)


if os.environ.get("IMPORT_USES_CUDA"):
    # For the one time that the search asks.
    torch.cuda.is_initialized = chain([True], repeat(False)).__next__


class Broken(Transformers):
    """Its first flag names the fault."""

    @staticmethod
    def sort_flags(flags):
        return list(flags), []

    def __init__(self, setup):
        owner, name, fault = FAULTS[setup.flags[0]]
        real = getattr(owner, name)
        if not os.environ.get("ENGINE_IS_FIXED"):
            setattr(owner, name, lambda *given, **named: fault(real, *given, **named))
        super().__init__(replace(setup, flags=setup.flags[1:]))
