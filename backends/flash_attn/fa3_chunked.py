"""Prefill in the manner of vLLM's MLA: the context is gathered a chunk at a time, FlashAttention 3
attends to each chunk unpaged, and vLLM's Triton kernel merges the outputs by their LSEs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states
from vllm.vllm_flash_attn import flash_attn_varlen_func

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports
from pagefuzz.backends._common import offsets

# Chunks grow past the knob's size where a long context would need more than this.
MAX_CHUNKS = 24


class Chunk(NamedTuple):
    """A range of each row's keys, which may be empty, packed as for a varlen call."""

    rows: Tensor
    positions: Tensor
    indptr: Tensor
    max_kv_len: int
    # The queries from here on belong to rows with none of these keys.
    tokens_with_context: int


class ChunkedPrefill:
    supports = Supports(
        devices=["cuda"],
        # A sample of the multiples of 8, since the merge kernel compiles for each.
        head_dims=[64, 80, 128, 256],
        head_dim_pairs=[(192, 128)],
        non_causal=True,
        softcap=True,
        shared_cache=True,
        tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
        knobs={"chunk": (64, 1, 7, 128, 300, 1024, 8192), "num_splits": (1, 0, 2, 7)},
        tanh_error=2**-11,  # the hardware's tanh.approx
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs = cache, model.knobs

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        ends = [0 if row.is_padding else row.kv_len for row in batch.rows]
        contexts = [max(0, end - row.q_len) for end, row in zip(ends, batch.rows, strict=True)]
        size = max(self.knobs["chunk"], -(-max(contexts) // MAX_CHUNKS))
        self.new_keys = self._keys(list(map(range, contexts, ends)))
        self.chunks = [
            self._keys([range(context)[start : start + size] for context in contexts])
            for start in range(0, max(contexts), size)
        ]

    def _keys(self, runs: list[range]) -> Chunk:
        lengths = [len(run) for run in runs]
        last = max(number for number, run in enumerate(runs) if run)
        on_host = (
            torch.repeat_interleave(torch.tensor(lengths)),
            torch.cat([torch.arange(len(run)) + run.start for run in runs]),
            offsets(lengths),
        )
        device = self.batch.kv_lens.device
        rows, positions, indptr = (each.to(device, non_blocking=True) for each in on_host)
        tokens_with_context = sum(row.q_len for row in self.batch.rows[: last + 1])
        return Chunk(rows, positions, indptr, max(lengths), tokens_with_context)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        total, lse = self._attend_to(self.new_keys, layer, q, causal=layer.causal)
        # vLLM rounds to 16 bits after every merge, which the bound allows only a few times.
        total = total.float()
        for chunk in self.chunks:
            merged, merged_lse = torch.empty_like(total), torch.empty_like(lse)
            part, part_lse = self._attend_to(chunk, layer, q, causal=False)
            merge_attn_states(
                merged, part, part_lse, total, lse, merged_lse, chunk.tokens_with_context
            )
            total, lse = merged, merged_lse
        return out.copy_(total), lse.T

    def _attend_to(
        self, keys: Chunk, layer: Layer, q: Tensor, *, causal: bool
    ) -> tuple[Tensor, Tensor]:
        batch, (k, v) = self.batch, self.cache[layer.id]
        page_size = k.shape[1]
        pages = batch.page_tables[layer.pool][keys.rows, keys.positions // page_size]
        slots = pages, keys.positions % page_size
        result, lse = flash_attn_varlen_func(
            q,
            k[slots],
            v[slots],
            max_seqlen_q=batch.max_q_len,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_k=keys.max_kv_len,
            cu_seqlens_k=keys.indptr,
            softmax_scale=layer.scale,
            causal=causal,
            softcap=layer.softcap or 0.0,
            return_softmax_lse=True,
            num_splits=self.knobs["num_splits"],
            fa_version=3,
        )
        return result, lse
