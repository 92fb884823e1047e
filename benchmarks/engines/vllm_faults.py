"""vLLM with one fault patched into its own scheduler, cache manager or runner: --fault=NAME."""

from planting import Planting, replaces

from pagefuzz._engines.vllm import Vllm

# isort: split
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState


@replaces(GPUModelRunner, "prepare_attn")
def stale_tail(real, runner, batch):
    """A graph's padding tokens keep the slots of an earlier, larger batch."""
    tail = runner.block_tables.slot_mappings[:, batch.num_tokens :]
    old = tail.clone()
    prepared = real(runner, batch)
    tail.copy_(old)
    return prepared


@replaces(GPUModelRunner, "prepare_attn")
def table_not_refreshed(real, runner, batch):
    """A padded replay of the same requests keeps its table, and so misses their new pages."""
    old = [table.clone() for table in runner.block_tables.input_block_tables]
    prepared = real(runner, batch)
    is_padded = batch.num_reqs_after_padding > batch.num_reqs
    if is_padded and batch.req_ids == getattr(runner, "last_ids", None):
        for table, kept in zip(runner.block_tables.input_block_tables, old, strict=True):
            table.copy_(kept)
    runner.last_ids = batch.req_ids
    return prepared


@replaces(DefaultModelState, "prepare_attn")
def graph_bound_to_a_copy(real, state, batch, mode, tables, *more, for_capture=False, **named):
    """The larger graphs are captured on a copy of the table, which no replay refreshes."""
    if for_capture and batch.num_reqs > 4:
        tables = tuple(table.clone() for table in tables)
        vars(state).setdefault("copies", []).append(tables)
    return real(state, batch, mode, tables, *more, for_capture=for_capture, **named)


@replaces(GPUModelRunner, "postprocess_sampled")
def rejected_draft_kept(real, runner, rows, tokens, sampled, rejected, *more):
    """When just one draft is rejected, the runner does not step back over it."""
    return real(runner, rows, tokens, sampled, rejected * (rejected != 1), *more)


@replaces(BlockTables, "append_block_ids")
def new_page_repeated(real, tables, row, blocks, overwrite):
    """When a later chunk brings several pages, the first is staged twice."""
    if not overwrite and len(blocks[0]) > 1:
        blocks = tuple([each[0], *each[:-1]] if each else each for each in blocks)
    return real(tables, row, blocks, overwrite)


@replaces(BlockPool, "free_blocks")
def page_given_away(real, pool, blocks, *more, **named):
    """A shared page is freed with its first owner, and the others' frees are ignored."""
    given, freed = vars(pool).setdefault("given", []), []
    for block in (each for each in blocks if not each.is_null):
        if block.block_id in given:
            given.remove(block.block_id)
            continue
        given += [block.block_id] * (block.ref_cnt - 1)
        block.ref_cnt = 1
        freed.append(block)
    return real(pool, freed, *more, **named)


@replaces(BlockPool, "_maybe_evict_cached_block")
def evicted_page_still_cached(real, pool, block):
    """A page that is given to another request stays in the prefix cache."""
    block.reset_hash()
    return False


@replaces(kv_cache_utils, "hash_block_tokens")
def hash_without_parent(real, function, parent, tokens, *more):
    """A page's hash covers its own tokens, and not what precedes them."""
    return real(function, None, tokens, *more)


@replaces(kv_cache_utils, "hash_block_tokens")
def hash_without_last_token(real, function, parent, tokens, *more):
    """A page's hash leaves out its last token."""
    return real(function, parent, tokens[:-1], *more)


@replaces(SlidingWindowManager, "get_num_skipped_tokens")
def window_freed_early(real, manager, computed):
    """A page is freed while the window still holds its last token."""
    return real(manager, computed + 1)


@replaces(Scheduler, "_preempt_request")
def preempted_keeps_progress(real, scheduler, request, *more, **named):
    """A preempted request loses its pages, but not its count of computed tokens."""
    computed = min(request.num_computed_tokens, request.num_tokens - 1)
    real(scheduler, request, *more, **named)
    request.num_computed_tokens = computed


@replaces(KVCacheManager, "allocate_slots")
def cached_before_computed(real, manager, request, *more, **named):
    """The page in which a chunk ends is offered to others before the next chunk fills it."""
    blocks = real(manager, request, *more, **named)
    if blocks is not None and request.num_computed_tokens < request.num_prompt_tokens:
        owned = manager.get_blocks(request.request_id).blocks[0]
        size = manager.coordinator.single_type_managers[0].block_size
        manager.cache_blocks(request, min(len(owned) * size, request.num_prompt_tokens))
    return blocks


class Faulty(Planting, Vllm):
    pass
