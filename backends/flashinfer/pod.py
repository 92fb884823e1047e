"""FlashInfer's `BatchPODWithPagedKVCacheWrapper`: prefills and decodes in one kernel."""

import math
from dataclasses import replace
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz.backends._common import host_ints, window_left
from pagefuzz.backends.flashinfer.lists import Span, plan_lists, row_spans
from pagefuzz.backends.flashinfer.paged import COMMON, FP8, OVERFLOWS, Paged, refusing, workspace
from pagefuzz.scenario._geometry import cache_scales


class BatchPOD(Paged):
    supports = replace(
        COMMON,
        graphs=False,
        softcap=False,
        non_causal=True,
        alibi=True,
        scratch_page=True,
        cache_dtypes=FP8,
        compiles_on=["dtype", "head_dim", "window", "alibi", "fp8"],
    )

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        return flashinfer.BatchPODWithPagedKVCacheWrapper(workspace(self.model.device), layout)

    def plan_attention(self, batch: Batch) -> None:
        decodes = [row.q_len == 1 for row in batch.rows for _ in range(row.q_len)]
        sides = [[t for t, own in enumerate(decodes) if own == side] for side in (False, True)]
        # plan() divides by each side's rows, so an empty side gets a query of padding.
        sides_or_padding = [tokens or [0] for tokens in sides]
        places = {token: place for place, token in enumerate(sides[0])}
        places |= {token: place for place, token in enumerate(sides[1], len(sides_or_padding[0]))}
        # These copies wait for the last step, as plan() does when given lists on the device like
        # its example's. Otherwise it overwrites a pinned buffer that is still to be copied.
        *self.gathers, self.scatter = (
            host_ints(tokens).to(self.model.device)
            for tokens in (*sides_or_padding, (places[token] for token in range(len(decodes))))
        )
        for layer in self.layers:
            with refusing(RuntimeError, OVERFLOWS):
                self.wrapper(layer).plan(
                    *self.side_lists(batch, layer.pool, decodes=False),
                    *self.side_lists(batch, layer.pool, decodes=True),
                    *self.sizes(layer),
                    pos_encoding_mode="ALIBI" if layer.alibi else "NONE",
                    window_left=window_left(layer),
                    q_data_type=self.model.dtype,
                    kv_data_type=self.cache_dtype(layer),
                    # The scales that run() takes are for the decodes only.
                    sm_scale=layer.scale * cache_scales(layer)[0],
                )

    def side_lists(self, batch: Batch, index: int, decodes: bool) -> list[Tensor]:
        pool = self.model.pools[index]
        spans = [span for span in row_spans(batch, index) if (span.q_len == 1) == decodes]
        if not any(span.q_len for span in spans):
            spans.append(Span(1, 1, (pool.scratch_page,)))
        qo_indptr, *table = plan_lists(batch, index, spans, pool.page_size)
        # int64 offsets can read as a side with no queries. Unlike the other wrappers, it then still
        # merges splits, with loop counts from unwritten memory.
        return [qo_indptr.int(), *table]

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        cache = self.cache[layer.id]
        prefills, decodes = (q.index_select(0, tokens) for tokens in self.gathers)
        # Both outputs, then both LSEs, though its docs pair each output with its LSE.
        states = self.wrapper(layer).run(
            prefills, cache, decodes, cache, causal_p=layer.causal, return_lse=True
        )
        result, lse_base_2 = (torch.cat(sides).index_select(0, self.scatter) for sides in states)
        return result.mul_(cache_scales(layer)[1]), lse_base_2 * math.log(2)
