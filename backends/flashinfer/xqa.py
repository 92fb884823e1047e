"""FlashInfer's XQA kernels, through `xqa_batch_decode_with_kv_cache`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import window_left
from pagefuzz.backends.flashinfer.paged import BEFORE_0_7, Paged, workspace
from pagefuzz.scenario._geometry import cache_scales

# XQA compiles for each q_len_per_req, so every batch passes the same one.
MAX_DRAFT_LEN = 64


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
        # mha.cu rounds a weight, its tile's scale and their product, and sums its warps' and then
        # its blocks' outputs in 16 bits, in two roundings each. The weights' sum is the eighth.
        roundings=8,
        knobs={"enable_pdl": (0, 1)},
        compiles_on=["dtype", "head_dim", "page_size", "group", "window"],
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        if any(layer.head_dim > 256 and layer.group > 16 for layer in self.layers):
            raise Unsupported("a head size over 256 needs a group of at most 16")
        # XQA keeps semaphores there, and FlashInfer's other kernels would leave them dirty.
        self.workspace = workspace(model.device).zero_()

    def plan_attention(self, batch: Batch) -> None:
        """XQA has no plan."""

    def drafts(self, layer: Layer) -> dict[str, Any]:
        return {}

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Any:
        k_scale, v_scale = cache_scales(layer)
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
        max_q_len=MAX_DRAFT_LEN,
        padding=["no_context", "no_queries", "dummy_page"],
        non_causal=True,
        masks=["tree"],
        compiles_on=[*Decode.supports.compiles_on, "fp8"],
    )

    def plan_attention(self, batch: Batch) -> None:
        if any(row.mask for row in batch.rows) and any(layer.window for layer in self.layers):
            raise Unsupported("a tree of drafts with a window")
        self.masks = {causal: self.plan_mask(causal) for causal in {x.causal for x in self.layers}}

    def plan_mask(self, causal: bool) -> Tensor:
        """Bit `j` of a query's 64 says whether it sees draft `j` of its row."""
        mask_rows = [
            row.mask[query] if row.mask else "1" * (query + 1 if causal else row.q_len)
            for row in self.batch.rows
            for query in range(row.q_len)
        ]
        bits = torch.tensor([int(mask_row[::-1], 2) for mask_row in mask_rows], dtype=torch.uint64)
        words = bits[:, None].view(torch.int16)
        return self.buffers.upload(("mask", causal), self.batch.bucket, words).view(torch.uint16)

    def drafts(self, layer: Layer) -> dict[str, Any]:
        return {
            "q_len_per_req": MAX_DRAFT_LEN,
            "q_cu_seq_lens": self.batch.q_indptr,
            "mask": self.masks[layer.causal],
        }
