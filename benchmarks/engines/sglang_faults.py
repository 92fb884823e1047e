"""SGLang with one fault patched into its own scheduler, radix cache or allocator: --fault=NAME."""

from array import array

from planting import Planting, replaces

from pagefuzz._engines.sglang import Sglang

# isort: split
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


@replaces(UnifiedRadixCache, "checkpoint_into_tree")
def duplicate_not_repointed(real, cache, request, **named):
    """A request that computed what the tree already had keeps the pages that were freed for it."""
    row = cache.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
    old = row.clone()
    real(cache, request, **named)
    row.copy_(old)


@replaces(RadixKey, "__init__")
def key_drops_a_bit(real, key, token_ids, *more, **named):
    """Tokens that differ only in their lowest bit are one to the tree."""
    real(key, array("q", (token & ~1 for token in token_ids)), *more, **named)


@replaces(ScheduleBatch, "filter_batch")
def rows_not_moved_up(real, batch, *more, **named):
    """When one request leaves a batch, those after it keep their neighbours' rows of the table."""
    count, rows = len(batch.reqs), batch.req_pool_indices
    real(batch, *more, **named)
    if len(batch.reqs) == count - 1 > 0:
        batch.req_pool_indices = rows[:-1]


@replaces(PagedTokenToKVPoolAllocator, "alloc_decode")
def page_given_twice(real, allocator, *more, **named):
    """When several requests start a page in one step, the last of those pages stays free."""
    before = allocator.free_pages
    slots = real(allocator, *more, **named)
    if 1 < (taken := len(before) - len(allocator.free_pages)) < len(before):
        allocator.free_pages[0] = before[taken - 1]
    return slots


@replaces(PagedTokenToKVPoolAllocator, "free_segment")
def frees_the_page_before(real, allocator, slots, *, start_pos):
    """A freed run of several pages starts a page too early, at one that another may hold."""
    size = allocator.page_size
    if len(slots) > size and slots[0] >= 2 * size:
        slots = slots.clone()
        slots[:size] -= size
    real(allocator, slots, start_pos=start_pos)


class Faulty(Planting, Sglang):
    pass
