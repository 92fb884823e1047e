"""FlashInfer's `BatchAttention`: one persistent kernel for prefill and decode rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flashinfer
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends._common import GraphBuffers, attention_layers
from pagefuzz.backends.flashinfer.paged import (
    COMMON,
    FP8,
    cache_dtype,
    host_ints,
    in_memory_order,
    offsets,
    page_lists,
    refusing_overflows,
    scale_options,
)


def planned_shape(layer: Layer) -> tuple[object, ...]:
    """Layers that agree in this share a wrapper, since each allocates 384 MiB."""
    heads = layer.q_heads, layer.kv_heads, layer.head_dim
    return layer.pool, heads, layer.causal, layer.scale, layer.softcap, layer.cache_dtype


class BatchAttention:
    supports = replace(
        COMMON,
        window=False,
        non_causal=True,
        scratch_page=False,
        shared_cache=True,
        cache_dtypes=FP8,
        compiles_on=["dtype", "head_dim", "softcap", "fp8"],
        knobs={"outputs": (0, 1)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache = model, in_memory_order(model, cache)
        self.layers = {planned_shape(layer): layer for layer in attention_layers(model)}
        self.wrappers = {
            shape: flashinfer.BatchAttention(model.pools[layer.pool].layout, str(model.device))
            for shape, layer in self.layers.items()
        }
        self.buffers = GraphBuffers(model.device)

    def plan(self, batch: Batch) -> None:
        qo_indptr = offsets(row.q_len for row in batch.rows)
        kv_lens = host_ints(row.kv_len for row in batch.rows)
        tables = [self.table(batch, pool) for pool in range(len(self.model.pools))]
        for shape, layer in self.layers.items():
            with refusing_overflows():
                self.wrappers[shape].plan(
                    qo_indptr,
                    *tables[layer.pool],
                    kv_lens,
                    layer.q_heads,
                    layer.kv_heads,
                    layer.head_dim,
                    layer.value_dim,
                    self.model.pools[layer.pool].page_size,
                    causal=layer.causal,
                    sm_scale=layer.scale,
                    logits_soft_cap=layer.softcap,
                    q_data_type=self.model.dtype,
                    kv_data_type=cache_dtype(self.model, layer),
                )

    def table(self, batch: Batch, pool: int) -> tuple[Tensor, Tensor]:
        """The wrapper keeps the caller's page ids, so a graph's must stay at one address."""
        indptr, indices, _ = page_lists(batch, pool, self.model.pools[pool].page_size)
        static = self.buffers.upload(pool, batch.bucket, indices, batch.page_tables[pool].numel())
        return indptr, static[: len(indices)]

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
