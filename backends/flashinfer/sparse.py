"""FlashInfer's `BlockSparseAttentionWrapper`, with blocks of one query and one key."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Unsupported
from pagefuzz.backends._common import host_ints, offsets
from pagefuzz.backends.flashinfer.lists import like
from pagefuzz.backends.flashinfer.paged import COMMON, FP8, OVERFLOWS, Paged, refusing, workspace
from pagefuzz.scenario import Row
from pagefuzz.scenario._geometry import cache_scales

MAX_DENSE_ENTRIES = 2**24


def visible(row: Row, causal: bool) -> Tensor:
    """All that each query sees, in the form of a selection."""
    keys = torch.arange(row.kv_len)
    later_queries = torch.arange(row.q_len).flip(0) * causal
    return keys.where(keys < row.kv_len - later_queries[:, None], -1)


class BlockSparse(Paged):
    """It knows no pages, so positions become slots first. A dense layer lists all that it sees."""

    supports = replace(
        COMMON,
        # It takes K and V as [slots, heads, dim], and has no buffers for a graph.
        layouts=["NHD"],
        storages=["separate"],
        graphs=False,
        window=False,
        sparse=True,
        non_causal=True,
        scratch_page=True,
        cache_dtypes=FP8,
        knobs={"fa2": (0, 1)},
        compiles_on=["dtype", "head_dim", "softcap", "fp8"],
    )

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        backend = "fa2" if self.model.knobs["fa2"] else "auto"
        return flashinfer.BlockSparseAttentionWrapper(workspace(self.model.device), backend)

    def plan_attention(self, batch: Batch) -> None:
        for layer in self.layers:
            indptr, slots = self.listed_slots(batch, layer)
            with refusing(RuntimeError, OVERFLOWS):
                self.wrapper(layer).plan(
                    indptr.to(self.model.device),
                    like(batch.page_tables[layer.pool], slots).to(self.model.device),
                    M=len(indptr) - 1,
                    N=self.views[layer.id].k.shape[:2].numel(),
                    R=1,
                    C=1,
                    num_qo_heads=layer.q_heads,
                    num_kv_heads=layer.kv_heads,
                    head_dim=layer.head_dim,
                    # Its scales are for FP8 queries only.
                    sm_scale=layer.scale * cache_scales(layer)[0],
                    logits_soft_cap=layer.softcap,
                    q_data_type=self.model.dtype,
                    kv_data_type=self.cache_dtype(layer),
                    o_data_type=self.model.dtype,
                )

    def listed_slots(self, batch: Batch, layer: Layer) -> tuple[Tensor, Tensor]:
        """The slots that each query sees, in CSR form."""
        if layer.topk:
            ends = list(accumulate(row.q_len for row in batch.rows))
            selections = batch.selected[layer.id].cpu().tensor_split(ends[:-1])
        elif sum(row.q_len * row.kv_len for row in batch.rows) <= MAX_DENSE_ENTRIES:
            selections = tuple(visible(row, layer.causal) for row in batch.rows)
        else:
            raise Unsupported("a dense layer's keys are too many to list for each query")
        size, counts, slots = self.model.pools[layer.pool].page_size, [], []
        for row, selection in zip(batch.rows, selections, strict=True):
            positions = selection[selection >= 0].int()
            counts += (selection >= 0).sum(1).tolist()
            slots += [host_ints(row.pages[layer.pool])[positions // size] * size + positions % size]
        return offsets(counts), torch.cat(slots)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (k_or_v.flatten(0, 1) for k_or_v in self.views[layer.id])
        result, lse_base_2 = self.wrapper(layer).run(q, k, v, out=out, return_lse=True)
        return result.mul_(cache_scales(layer)[1]), lse_base_2 * math.log(2)
