"""FlashInfer's `BatchAttention`: one persistent kernel for prefill and decode rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flashinfer
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends.flashinfer.paged import (
    COMMON,
    FP8,
    OVERFLOWS,
    Wrappers,
    refusing,
    scale_options,
)


def planned_shape(layer: Layer) -> tuple[object, ...]:
    """Layers that agree in this share a wrapper, since each allocates 384 MiB."""
    heads = layer.q_heads, layer.kv_heads, layer.head_dim
    return layer.pool, heads, layer.causal, layer.scale, layer.softcap, layer.cache_dtype


class BatchAttention(Wrappers):
    supports = replace(
        COMMON,
        window=False,
        non_causal=True,
        cache_dtypes=FP8,
        compiles_on=["dtype", "head_dim", "softcap", "fp8"],
        knobs={"outputs": (0, 1)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        self.planned = {planned_shape(layer): layer for layer in self.layers}
        for shape, layer in self.planned.items():
            layout = model.pools[layer.pool].layout
            self.wrappers[shape] = flashinfer.BatchAttention(layout, str(model.device))

    def plan(self, batch: Batch) -> None:
        self.batch, tables = batch, []
        kv_lens = self.kv_lens()
        for pool, (qo_indptr, indptr, indices, _) in enumerate(self.page_lists()):
            # The wrapper keeps the caller's page ids, so a graph's must stay at one address.
            ids = self.buffers.upload(pool, batch.bucket, indices, batch.page_tables[pool].numel())
            tables.append((qo_indptr, indptr, ids[: len(indices)], kv_lens))
        for shape, layer in self.planned.items():
            *heads, page_size = self.sizes(layer)
            with refusing(RuntimeError, OVERFLOWS):
                self.wrappers[shape].plan(
                    *tables[layer.pool],
                    *heads,
                    layer.value_dim,
                    page_size,
                    causal=layer.causal,
                    kv_data_type=self.cache_dtype(layer),
                    **self.logit_options(layer),
                )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {} if self.model.knobs["outputs"] else {"out": out}
        result, lse_base_2 = self.wrappers[planned_shape(layer)].run(
            q,
            self.cache[layer.id],
            logits_soft_cap=layer.softcap or 0.0,
            **scale_options(layer),
            **options,
        )
        return result, lse_base_2 * math.log(2)
