"""FlashInfer's XQA kernels, through `xqa_batch_decode_with_kv_cache`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends.flashinfer.paged import BEFORE_0_7, Paged, page_lists, window_left, workspace

APPEND_HEAD_DIMS = (64, 128, 256, 512)
# XQA compiles for each longest draft, so every batch names the same one.
LONGEST_DRAFT = 64


class Decode(Paged):
    # No FP8 cache: with one, Hopper's kernel also rounds queries and weights to FP8.
    supports = Supports(
        devices=["cuda"],
        head_dims=range(16, 257 if BEFORE_0_7 else 513, 16),
        groups=range(1, 33),
        page_sizes=(16, 32, 64, 128),
        max_q_len=1,
        padding=["no_context", "dummy_page"],
        padding_tokens=False,
        scratch_page=True,
        graphs=True,
        window=True,
        sinks=True,
        shared_cache=True,
        knobs={"enable_pdl": (0, 1)},
        compiles_on=["dtype", "head_dim", "page_size", "group", "window"],
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        if any(layer.head_dim > 256 and layer.group > 16 for layer in self.layers):
            raise Unsupported("a head size over 256 needs a group of at most 16")
        # XQA keeps semaphores there, and FlashInfer's other kernels would leave them dirty.
        self.workspace = workspace(model.device).zero_()

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        self.appends = [
            self.plan_append(index, *page_lists(batch, index, pool.page_size))
            for index, pool in enumerate(self.model.pools)
        ]

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        if layer.head_dim in APPEND_HEAD_DIMS:
            super().write(layer, k, v)
            return
        # XQA takes more head sizes than the library's append does.
        pool, slots = self.model.pools[layer.pool], self.batch.slots[layer.pool]
        slots = slots.where(slots >= 0, pool.scratch_page * pool.page_size)
        scales = layer.k_scale, layer.v_scale
        for half, new, scale in zip(self.views[layer.id], (k, v), scales, strict=True):
            stored = (new.float() / scale).to(half.dtype) if layer.cache_dtype else new
            half[slots // pool.page_size, slots % pool.page_size] = stored

    def drafts(self, layer: Layer) -> dict[str, Any]:
        return {}

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Any:
        k_scale, v_scale = (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1.0, 1.0)
        return flashinfer.decode.xqa_batch_decode_with_kv_cache(
            q,
            self.cache[layer.id],
            self.workspace,
            self.batch.page_tables[layer.pool],
            self.batch.kv_lens.view(torch.uint32),
            self.batch.max_kv_len,
            bmm1_scale=float(layer.scale * k_scale),
            bmm2_scale=float(v_scale),
            window_left=window_left(layer),
            out=out,
            sinks=self.sinks.get(layer.id),
            kv_layout=self.model.pools[layer.pool].layout,
            enable_pdl=bool(self.model.knobs["enable_pdl"]),
            **self.drafts(layer),
        )


class Speculative(Decode):
    """Ragged drafts under a bit-packed mask. This kernel computes in 16 bits on any cache."""

    supports = replace(
        Decode.supports,
        head_dims=range(16, 257, 16),
        cache_dtypes=["float8_e4m3fn"],
        max_q_len=LONGEST_DRAFT,
        padding=["no_context", "no_queries", "dummy_page"],
        non_causal=True,
        masks=["tree"],
        compiles_on=[*Decode.supports.compiles_on, "fp8"],
    )

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        if any(row.mask for row in batch.rows) and any(layer.window for layer in self.layers):
            raise Unsupported("a tree of drafts with a window")
        self.masks = {causal: self.plan_mask(causal) for causal in {x.causal for x in self.layers}}

    def plan_mask(self, causal: bool) -> Tensor:
        """Bit `j` of a query's 64 says whether it sees draft `j` of its row."""
        lines = [
            row.mask[query] if row.mask else "1" * (query + 1 if causal else row.q_len)
            for row in self.batch.rows
            for query in range(row.q_len)
        ]
        bits = torch.tensor([int(line[::-1], 2) for line in lines], dtype=torch.uint64)
        words = bits[:, None].view(torch.int16)
        key = (self.batch.bucket, "mask", causal)
        if key not in self.buffers or not self.batch.bucket:
            self.buffers[key] = torch.empty_like(words, device=self.model.device)
        return self.buffers[key].copy_(words, non_blocking=True).view(torch.uint16)

    def drafts(self, layer: Layer) -> dict[str, Any]:
        return {
            "q_len_per_req": LONGEST_DRAFT,
            "q_cu_seq_lens": self.batch.q_indptr,
            "mask": self.masks[layer.causal],
        }
