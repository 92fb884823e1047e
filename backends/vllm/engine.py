"""vLLM's attention layer on its TRITON_ATTN backend, called as its model runner calls it.

vLLM keeps the block tables, maps tokens to slots, groups the layers, builds their metadata and
writes the cache. pagefuzz stands in for the scheduler, the checkpoint and the cache's allocation.
"""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Unsupported
from pagefuzz.backends._common import attention_layers, offsets
from pagefuzz.backends._interpreter import INTERPRETED, prepare_interpreter
from pagefuzz.backends.vllm.triton_kernels import (
    UnifiedAttention,
    pretend_hopper,
    refuse_other_conventions,
)

with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm.config import (
        CacheConfig,
        CUDAGraphMode,
        DeviceConfig,
        VllmConfig,
        set_current_vllm_config,
    )
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import attention
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer as HostBuffer
    from vllm.v1.worker.gpu import attn_utils, buffer_utils
    from vllm.v1.worker.gpu.block_table import BlockTables

KERNEL = UnifiedAttention.supports
CACHE_DTYPES = {None: "auto", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
# The scheduler runs no further ahead, and vLLM's pinned buffers rely on that.
STEPS_IN_FLIGHT = 2

if INTERPRETED:
    # As vLLM's CPU worker does: without a GPU, no memory can be pinned.
    buffer_utils.UvaBuffer = HostBuffer


def name_of(layer_id: int) -> str:
    return f"model.layers.{layer_id}.self_attn.attn"


def engine_config(model: Model, limits: Limits) -> Any:
    """vLLM's defaults, with the little that attention reads of a checkpoint and a draft model."""
    config = VllmConfig(device_config=DeviceConfig(model.device.type))
    config.model_config = SimpleNamespace(
        dtype=model.dtype, max_model_len=limits.max_kv_len, is_mm_prefix_lm=False, rswa_window=None
    )
    if drafts := model.knobs["draft_tokens"]:
        config.speculative_config = SimpleNamespace(
            num_speculative_tokens=drafts,
            speculator_config=SimpleNamespace(parallel_drafting=False),
        )
    config.scheduler_config.max_num_seqs = limits.max_rows
    sizes = sorted({bucket.tokens for bucket in limits.buckets})
    config.compilation_config.cudagraph_capture_sizes = sizes
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL if sizes else CUDAGraphMode.NONE
    return config


def attention_layer(layer: Layer) -> Any:
    module = attention.Attention(
        layer.q_heads,
        layer.head_dim,
        layer.scale,
        layer.kv_heads,
        alibi_slopes=layer.alibi and list(layer.alibi),
        cache_config=CacheConfig(cache_dtype=CACHE_DTYPES[layer.cache_dtype]),
        logits_soft_cap=layer.softcap,
        per_layer_sliding_window=layer.window,
        prefix=name_of(layer.id),
        kv_sharing_target_layer_name=(
            None if layer.shares_cache is None else name_of(layer.shares_cache)
        ),
        attn_backend=TritonAttentionBackend,
        sinks=layer.sinks and torch.tensor(layer.sinks, dtype=torch.float32),
    )
    module._k_scale.fill_(layer.k_scale)
    module._v_scale.fill_(layer.v_scale)
    return module


def vllm_cache_view(cache: KVCache) -> Tensor:
    """`[pages, heads, slots, K and V]`, and as bytes if it is FP8."""
    k = cache.k.transpose(1, 2)
    fused = k.as_strided((*k.shape[:3], 2 * k.shape[3]), k.stride())
    return fused.view(torch.uint8) if fused.itemsize == 1 else fused


def check_kv_sharing(layers: list[Layer]) -> None:
    """A layer that reads another's cache gets that layer's block table and causal flag."""
    rules = {layer.id: (layer.window, layer.causal) for layer in layers}
    for layer in layers:
        if layer.shares_cache is not None:
            window, causal = rules[layer.shares_cache]
            if causal != layer.causal or (window and (layer.window or window + 1) > window):
                raise Unsupported("a layer sees further than the one whose cache it reads")


class Engine:
    supports = replace(
        KERNEL,
        # It refuses both kinds of FP8 on a GPU that lacks e4m3.
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"] if KERNEL.cache_dtypes else [],
        storages=["fused"],
        masks=[],
        # With drafts, rows of several queries may take the split path too.
        knobs={"draft_tokens": (0, 3, 7)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        layers = attention_layers(model)
        prepare_interpreter(layers)
        check_kv_sharing(layers)
        self.device, self.config = model.device, engine_config(model, limits)
        with set_current_vllm_config(self.config), set_default_torch_dtype(model.dtype):
            with model.device:
                self.modules = modules = {
                    name_of(layer.id): attention_layer(layer) for layer in layers
                }
            owners = [layer for layer in layers if layer.shares_cache is None]
            groups = self.cache_groups(model, owners, modules)
            self.cache_config = KVCacheConfig(max(pool.pages for pool in model.pools), [], groups)
            self.attention_groups, *_ = attn_utils.init_attn_backend(
                self.cache_config, self.config, model.device
            )
        caches = {name_of(layer.id): vllm_cache_view(cache[layer.id]) for layer in owners}
        every_group = [group for groups in self.attention_groups for group in groups]
        attn_utils.bind_kv_caches(caches, modules, self.cache_config, self.config, every_group)

        self.tables = BlockTables(
            block_sizes=[group.block_size for group in groups],
            max_num_reqs=limits.max_rows,
            max_num_batched_tokens=limits.max_tokens,
            max_num_blocks_per_group=[
                group.block_table_width(self.config, limits.max_kv_len) for group in groups
            ],
            device=model.device,
            sliding_window_reach=[group.sliding_window_reach for group in groups],
        )
        # Each request's row in vLLM's tables, and the blocks that each row was sent.
        self.req_indices: dict[int | None, int] = {}
        self.sent: dict[int, list[tuple[int, ...]]] = {}
        self.seq_lens = torch.zeros(limits.max_rows, dtype=torch.int32, device=model.device)
        self.in_flight: deque[torch.Event] = deque()

    def cache_groups(self, model: Model, owners: list[Layer], modules: dict[str, Any]) -> list[Any]:
        """Layers that can have one block table and one causal flag."""
        alike: dict[tuple[int, bool, int | None], dict[str, Any]] = {}
        for layer in owners:
            self.config.cache_config.block_size = model.pools[layer.pool].page_size
            group = alike.setdefault((layer.pool, layer.causal, layer.window), {})
            group[name_of(layer.id)] = modules[name_of(layer.id)].get_kv_cache_config(self.config)
        self.pools = [pool for pool, _, _ in alike]
        self.causal = {index: causal for index, (_, causal, _) in enumerate(alike)}
        return [KVCacheGroup.from_layers(group) for group in alike.values()]

    def plan(self, batch: Batch) -> None:
        self.batch, rows = batch, len(batch.rows)
        self.tokens = len(batch.slots[0])
        if batch.is_capture:
            tables = self.tables.get_dummy_block_tables(rows)
            slots = self.tables.get_dummy_slot_mappings(self.tokens)
        else:
            self.wait_for_old_steps()
            tables, slots = self.tables_and_slots(batch)
        self.slots = attn_utils.build_slot_mappings_by_layer(slots, self.cache_config)
        self.seq_lens[:rows] = batch.kv_lens
        self.metadata = attn_utils.build_attn_metadata(
            self.attention_groups,
            num_reqs=rows,
            num_tokens=self.tokens,
            query_start_loc_gpu=batch.q_indptr,
            query_start_loc_cpu=offsets(row.q_len for row in batch.rows),
            max_query_len=batch.max_q_len,
            seq_lens=self.seq_lens,
            max_seq_len=batch.max_kv_len,
            block_tables=tables,
            slot_mappings=slots,
            kv_cache_config=self.cache_config,
            for_cudagraph_capture=batch.is_capture,
            causal=self.causal,
        )

    def wait_for_old_steps(self) -> None:
        if self.device.type == "cuda":
            # This event follows the last step's work.
            self.in_flight.append(torch.Event(self.device))
            self.in_flight[-1].record()
            if len(self.in_flight) == STEPS_IN_FLIGHT:
                self.in_flight.popleft().synchronize()

    def tables_and_slots(self, batch: Batch) -> tuple[tuple[Tensor, ...], Tensor]:
        req_indices = self.send_blocks(batch)
        computed = [0] * self.tables.max_num_reqs
        positions: list[int] = []
        for row, index in zip(batch.rows, req_indices, strict=True):
            if not row.is_padding:
                computed[index] = row.kv_len - row.q_len
            positions += range(row.kv_len - row.q_len, row.kv_len)
        # A padding row is no request's. It may read any row's blocks, and gets no slots.
        tables = self.tables.gather_block_tables(
            self.upload([max(0, index) for index in req_indices]),
            num_reqs_padded=len(req_indices),
            num_computed_tokens=self.upload(computed),
        )
        slots = self.tables.compute_slot_mappings(
            self.upload(req_indices),
            batch.q_indptr,
            self.upload(positions, torch.int64),
            self.tokens,
        )
        return tables, slots

    def send_blocks(self, batch: Batch) -> list[int]:
        """A request that stays keeps its row in vLLM's tables, and is sent only new blocks."""
        live = [row for row in batch.rows if not row.is_padding]
        staying = self.req_indices.keys() & {row.request for row in live}
        self.req_indices = {request: self.req_indices[request] for request in staying}
        free = (index for index in count() if index not in self.req_indices.values())
        for row in live:
            if row.request not in staying:
                self.req_indices[row.request] = next(free)
            index, blocks = self.req_indices[row.request], [row.pages[pool] for pool in self.pools]
            pairs = list(zip(self.sent.get(index, blocks), blocks, strict=True))
            grows = row.request in staying and all(now[: len(old)] == old for old, now in pairs)
            new = tuple(list(now[len(old) if grows else 0 :]) for old, now in pairs)
            self.tables.append_block_ids(index, new, overwrite=not grows)
            self.sent[index] = blocks
        self.tables.apply_staged_writes()
        return [self.req_indices.get(row.request, -1) for row in batch.rows]

    def upload(self, values: list[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_kv = k.flatten(1), v.flatten(1)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        refuse_other_conventions(layer, self.batch)
        k, v = self.new_kv if layer.shares_cache is None else (None, None)
        forward_pass = set_forward_context(
            self.metadata, self.config, self.tokens, slot_mapping=self.slots
        )
        with forward_pass, pretend_hopper():
            result: Tensor = self.modules[name_of(layer.id)](q.flatten(1), k, v)
        return result.view(out.shape)
