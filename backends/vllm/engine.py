"""vLLM's attention layer on any of its backends, called as its model runner calls it.

vLLM orders the rows, keeps the block tables, maps tokens to slots, groups the layers, builds their
metadata, lays out the cache and writes it. pagefuzz stands in for the scheduler and the checkpoint.
"""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Unsupported
from pagefuzz.backends._blocks import EngineCache, empty_caches
from pagefuzz.backends._common import attention_layers
from pagefuzz.backends._interpreter import INTERPRETED
from pagefuzz.backends._runner import MAX_DRAFT_ROW, Runner
from pagefuzz.backends.vllm import private
from pagefuzz.backends.vllm.caches import LatentCache, allocate, cache_groups
from pagefuzz.backends.vllm.model import COPIES, HEAD_DIM, attention_module, engine_config, name_of
from pagefuzz.backends.vllm.recurrent import Cache, Turnover
from pagefuzz.backends.vllm.triton_kernels import (
    UnifiedAttention,
    mm_prefix_ranges,
    pretend_hopper,
    refuse_other_conventions,
)
from pagefuzz.scenario import Bucket, Row

KNOBS = {
    # With drafts, rows of several queries take the decode paths too.
    "draft_tokens": (0, 3, 7),
    # cudagraph_mode is FULL, or the default FULL_AND_PIECEWISE.
    "mixed_graphs": (1, 0),
    "blocks_outermost": (0, 1),
    "recurrent_state": (0, 1),
}


def check_kv_sharing(layers: list[Layer]) -> None:
    """A layer that reads another's cache gets that layer's block table and causal flag."""
    rules = {layer.id: (layer.window, layer.causal) for layer in layers}
    for layer in layers:
        if layer.shares_cache is not None:
            window, causal = rules[layer.shares_cache]
            if causal != layer.causal or (window and (layer.window or window + 1) > window):
                raise Unsupported("a layer sees further than the one whose cache it reads")


def fits_drafts(bucket: Bucket) -> bool:
    """A bucket with too few tokens to fill all its rows is one for mixed batches."""
    return 1 < bucket.max_q_len <= MAX_DRAFT_ROW and bucket.tokens >= bucket.rows * bucket.max_q_len


class VllmRunner(Runner):
    """A subclass has the name of its backend in vLLM's registry."""

    STEPS_IN_FLIGHT = 2

    @staticmethod
    def allocate_caches(model: Model) -> dict[int, EngineCache]:
        return empty_caches(model, LatentCache if attention_layers(model)[0].latent else Cache)

    def __init__(self, model: Model, cache: Mapping[int, Cache], limits: Limits) -> None:
        super().__init__(model, limits)
        check_kv_sharing(self.layers)
        drafts = model.knobs["draft_tokens"]
        lengths = (each.max_q_len for each in limits.buckets if fits_drafts(each))
        self.decode_len = min(lengths, default=1 + drafts) if drafts else 1
        self.config = engine_config(model, limits, self.decode_len - 1)
        # MLA's layers and the config hold each other, and so the caches, until a full collection.
        weakref.finalize(self, self.config.compilation_config.static_forward_context.clear)
        self.size_graphs()
        private.load_general_plugins()
        # A workspace never shrinks, and one model's can take most of the GPU.
        private.reset_workspace_manager()
        private.init_workspace_manager(self.device)
        with private.set_current_vllm_config(self.config):
            try:
                self.start(private.AttentionBackendEnum[self.backend_name()].get_class(), cache)
            except NotImplementedError as refusal:
                raise Unsupported(f"vLLM says: {refusal}") from refusal
        self.start_tables()

    def backend_name(self) -> str:
        return type(self).__name__.upper()

    def size_graphs(self) -> None:
        graphs, modes = self.config.compilation_config, private.CUDAGraphMode
        sizes = {each.tokens for each in self.limits.buckets}
        sizes |= {
            each.rows * each.max_q_len for each in self.limits.buckets if self.is_decode(each)
        }
        graphs.cudagraph_capture_sizes = sorted(sizes)
        graphs.max_cudagraph_capture_size = max(sizes, default=0)
        mode = modes.FULL if self.model.knobs["mixed_graphs"] else modes.FULL_AND_PIECEWISE
        graphs.cudagraph_mode = mode if sizes else modes.NONE

    def is_decode(self, bucket: Bucket) -> bool:
        verifies_drafts = bucket.max_q_len == self.decode_len and fits_drafts(bucket)
        return bucket.max_q_len == 1 or verifies_drafts

    def start(self, backend: Any, cache: Mapping[int, Cache]) -> None:
        model, config = self.model, self.config
        with private.set_default_torch_dtype(model.dtype), self.device, pretend_hopper():
            self.modules = {
                name_of(each.id): attention_module(backend, each, model, config)
                for each in self.layers
            }
        owners = [layer for layer in self.layers if layer.shares_cache is None]
        self.groups = cache_groups(backend, model, owners, config)
        self.kv_cache_config = private.KVCacheConfig(
            config.cache_config.num_gpu_blocks, [], [group.vllm for group in self.groups]
        )
        with self.context_chunks():
            self.attn_groups, graphs, kernel_blocks = private.init_attn_backend(
                self.kv_cache_config, config, self.device
            )
        self.graph_support = graphs.min_cg_support.value
        every_group = [group for groups in self.attn_groups for group in groups]
        for group in every_group:
            options = getattr(group.get_metadata_builder(), "global_hyperparameters", None)
            if options and not options.has_same_all_params:
                raise Unsupported("it plans alike for a layer and the one whose cache it reads")
        for group, attending in zip(self.groups, self.attn_groups, strict=True):
            # FlexAttention sizes its mask by this, and here each group has blocks of its own.
            for builder in (each.get_metadata_builder() for each in attending):
                builder.cache_config = copy(config.cache_config)
                builder.cache_config.num_gpu_blocks = group.block_count()
        views: dict[str, Tensor] = {}
        for group, kernel_block in zip(self.groups, kernel_blocks, strict=True):
            views |= allocate(group, kernel_block, config, cache)
        private.bind_kv_caches(views, self.modules, self.kv_cache_config, config, every_group)
        self.turnovers: dict[int, Turnover] = {}
        for index, group in enumerate(self.groups if model.knobs["recurrent_state"] else ()):
            # One for each group, since here each has block ids of its own.
            blocks = group.block_count()
            zeroer = private.KVBlockZeroer(
                self.device, self.attn_groups[index], kernel_blocks, self.modules, blocks
            )
            caches = [cache[layer.id] for layer in group.layers]
            self.turnovers[index] = Turnover(caches, group.vllm.block_size, zeroer)

    def context_chunks(self) -> Any:
        """MLA reads a prefill's context in chunks of up to 64k tokens, which few scenarios fill."""
        if not self.model.knobs.get("short_chunks"):
            return nullcontext()
        block = max(group.ids.size for group in self.groups)
        size = (self.limits.max_kv_len // 2 // block + 1) * block
        method = "determine_chunked_prefill_workspace_size"
        return mock.patch.object(private.MLACommonMetadataBuilder, method, return_value=size)

    def start_tables(self) -> None:
        rows, groups = self.limits.max_rows, self.kv_cache_config.kv_cache_groups
        tokens = self.config.scheduler_config.max_num_batched_tokens
        longest = self.config.model_config.max_model_len
        self.tables = private.BlockTables(
            block_sizes=[group.block_size for group in groups],
            max_num_reqs=rows,
            max_num_batched_tokens=tokens,
            max_num_blocks_per_group=[
                each.block_table_width(self.config, longest) for each in groups
            ],
            device=self.device,
            sliding_window_reach=[group.sliding_window_reach for group in groups],
        )
        self.buffers = private.InputBuffers(rows, tokens, self.device)
        ranges = dict[int | None, Any]() if self.limits.mask_kinds else None
        self.state = state = SimpleNamespace(max_model_len=longest, mm_prefix_ranges=ranges)
        state.prepare_attn = partial(private.default_state.DefaultModelState.prepare_attn, state)
        # The blocks that each row of the tables was sent, and where each row of drafts ended.
        self.sent: dict[int, list[list[int]]] = {}
        self.draft_ends: dict[int | None, int] = {}

    def graph_shape(self, bucket: Bucket | None) -> tuple[int, int, int | None] | None:
        """The rows and tokens of the bucket's graph, and each row's queries if they are fixed."""
        if not bucket:
            return None
        support, levels = self.graph_support, private.AttentionCGSupport
        if self.model.knobs["mixed_graphs"] and support == levels.ALWAYS.value:
            return min(bucket.tokens, self.limits.max_rows), bucket.tokens, None
        is_plain = self.decode_len == 1 and not self.config.attention_config.use_non_causal
        needed = levels.UNIFORM_SINGLE_TOKEN_DECODE if is_plain else levels.UNIFORM_BATCH
        if self.is_decode(bucket) and support >= needed.value:
            return bucket.rows, bucket.rows * bucket.max_q_len, bucket.max_q_len
        return None

    def capture(self, batch: Batch) -> int | None:
        if not (shape := self.graph_shape(batch.bucket)):
            return None
        rows, self.tokens, q_len = shape
        with private.set_current_vllm_config(self.config), self.causal_groups():
            self.metadata, self.slots = private.prepare_inputs_to_capture(
                rows,
                self.tokens,
                self.state,
                self.buffers,
                self.tables,
                self.attn_groups,
                self.kv_cache_config,
                full_cudagraph=True,
                max_query_len=q_len,
            )
        return self.tokens

    def plan(self, batch: Batch) -> None:
        self.is_warming_up = batch.is_capture
        super().plan(batch)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        result = super().attend(layer, q, out)
        if self.is_warming_up and layer.id == self.layers[-1].id:
            # vLLM captures with new metadata. FlashMLA's keeps the schedule of its first call, so
            # a graph that reused it would not make one for each replay.
            self.is_warming_up = False
            self.capture(self.batch)
        return result

    def causal_groups(self) -> Any:
        """A draft model's runner says which groups are causal. The target's has no such flag."""
        causal = {index: group.layers[0].causal for index, group in enumerate(self.groups)}
        build = partial(private.default_state.build_attn_metadata, causal=causal)
        return mock.patch.object(private.default_state, "build_attn_metadata", build)

    def has_drafts(self, row: Row) -> bool:
        return 1 < row.q_len <= self.decode_len and row.kv_len > row.q_len

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        by_request = {row.request: row for row in rows}
        order = private.sort_batch_req_ids(
            {row.request: row.q_len for row in rows},
            {row.request: self.has_drafts(row) for row in rows},
            self.decode_len,
        )
        return [by_request[request] for request in order]

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        for layer in self.layers:
            refuse_other_conventions(layer, batch)
        shape, tokens = self.graph_shape(batch.bucket), sum(row.q_len for row in rows)
        padded = batch.bucket.tokens if batch.bucket else tokens
        padded_rows, self.tokens, q_len = shape or (len(rows), padded, None)
        if q_len and any(row.q_len != q_len for row in rows):
            raise Unsupported("a graph that verifies drafts has rows of unlike lengths")
        self.reads_new_tokens = self.layers[0].latent and any(row.q_len > 1 for row in rows)

        if self.limits.mask_kinds:
            self.state.mm_prefix_ranges = {row.request: mm_prefix_ranges(row) for row in rows}
        self.send_blocks(rows)
        inputs, buffers = self.input_batch(rows, padded_rows), self.buffers
        computed = np.zeros(self.limits.max_rows, dtype=np.int32)
        computed[inputs.idx_mapping_np] = [row.kv_len - row.q_len for row in rows]
        indices, on_device = self.upload(inputs.idx_mapping_np), self.upload(computed, torch.int32)
        starts = inputs.query_start_loc
        private.prepare_pos_seq_lens(
            indices, starts, on_device, buffers.positions, buffers.seq_lens
        )
        tables = self.tables.gather_block_tables(
            indices, padded_rows, num_computed_tokens=on_device
        )
        slots = self.tables.compute_slot_mappings(indices, starts, inputs.positions, self.tokens)
        self.slots = private.build_slot_mappings_by_layer(slots, self.kv_cache_config)
        mode = private.CUDAGraphMode.FULL if shape else private.CUDAGraphMode.NONE
        with private.set_current_vllm_config(self.config), self.causal_groups():
            self.metadata = self.state.prepare_attn(
                inputs, mode, tables, slots, self.attn_groups, self.kv_cache_config
            )
        return self.tokens

    def input_batch(self, rows: Sequence[Row], padded_rows: int) -> Any:
        """What attention reads of vLLM's `InputBatch`."""
        q_lens = np.array([row.q_len for row in rows], dtype=np.int32)
        starts = np.pad(q_lens, (1, self.limits.max_rows - len(rows))).cumsum(dtype=np.int32)
        self.buffers.query_start_loc.copy_(torch.from_numpy(starts), non_blocking=True)
        prefills = [row.q_len == row.kv_len or row.q_len > self.decode_len for row in rows]
        # The host does not know yet how many of the last step's drafts were rejected.
        hoped = [
            max(row.kv_len, row.q_len + self.draft_ends.get(row.request, 0) * (not is_prefill))
            for row, is_prefill in zip(rows, prefills, strict=True)
        ]
        self.draft_ends = {row.request: row.kv_len for row in rows if self.has_drafts(row)}
        upper_bounds = torch.tensor(hoped + [0] * (padded_rows - len(rows)), dtype=torch.int32)
        return SimpleNamespace(
            req_ids=[row.request for row in rows],
            num_reqs=len(rows),
            num_reqs_after_padding=padded_rows,
            num_tokens=int(starts[-1]),
            num_tokens_after_padding=self.tokens,
            num_scheduled_tokens=q_lens,
            idx_mapping_np=np.array([self.request_rows[row.request] for row in rows]),
            query_start_loc=self.buffers.query_start_loc[: padded_rows + 1],
            query_start_loc_np=starts[: padded_rows + 1],
            seq_lens=self.buffers.seq_lens[:padded_rows],
            seq_lens_cpu_upper_bound=upper_bounds.clamp(max=self.state.max_model_len),
            positions=self.buffers.positions[: self.tokens],
            is_prefilling_np=np.array(prefills),
            **dict.fromkeys(("max_query_len", "pcp", "dcp_local_seq_lens"), None),
            **dict.fromkeys(("prompt_lens", "fast_prefill"), None),
        )

    def send_blocks(self, rows: Sequence[Row]) -> None:
        """A request that stays is sent only its new blocks."""
        for row in rows:
            index = self.request_rows[row.request]
            blocks = [group.blocks(row.pages, row.kv_len) for group in self.groups]
            pairs = list(zip(self.sent.get(index, blocks), blocks, strict=True))
            grows = row.request in self.staying and all(
                now[: len(old)] == old for old, now in pairs
            )
            new = tuple(now[len(old) if grows else 0 :] for old, now in pairs)
            self.tables.append_block_ids(index, new, overwrite=not grows)
            self.sent[index] = blocks
        self.tables.apply_staged_writes()
        for group, turnover in self.turnovers.items():
            tables = [self.sent[self.request_rows[row.request]][group] for row in rows]
            turnover.step(tables, [row.kv_len - row.q_len for row in rows])

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        module, (k, v) = self.modules[name_of(layer.id)], new_kv or (None, None)
        forward_pass = private.set_forward_context(
            self.metadata, self.config, self.tokens, slot_mapping=self.slots
        )
        with private.set_current_vllm_config(self.config), forward_pass, pretend_hopper():
            if not layer.latent:
                return module(q, k, v)  # type: ignore[no-any-return]
            latent, rope = new_kv[0].split(HEAD_DIM, 1)
            shape = (len(q), layer.q_heads * HEAD_DIM)
            q = q.unflatten(1, (layer.q_heads, -1))
            return module(q, latent.repeat(1, COPIES), rope[:, None], shape)  # type: ignore[no-any-return]


class Engine(VllmRunner):
    """`vllm-engine`: TRITON_ATTN, declared without asking vLLM, and with any padding and junk."""

    supports = replace(
        UnifiedAttention.supports,
        # It refuses both kinds of FP8 on a GPU that lacks e4m3.
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"]
        * bool(UnifiedAttention.supports.cache_dtypes),
        storages=["fused"],
        masks=["span"],
        # vLLM compiles its kernel anew for each number of spans.
        compiles_on=[] if INTERPRETED else ["dtype", "shapes", "masks"],
        token_scales=[],
        fp8_queries=not INTERPRETED,
        knobs=KNOBS,
    )

    def backend_name(self) -> str:
        return "TRITON_ATTN"
