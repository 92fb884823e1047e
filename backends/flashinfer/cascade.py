"""FlashInfer's multi-level cascade, over the prefixes that adjacent rows share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends._common import attention_layers, window_left
from pagefuzz.backends.flashinfer.paged import (
    COMMON,
    Span,
    in_memory_order,
    refusing_overflows,
    row_spans,
    span_lists,
    workspace,
)


def split_off_prefixes(spans: Sequence[Span], page_size: int) -> tuple[list[Span], list[Span]]:
    """One span for each run of rows that start on the same page, and what is left of each row."""
    prefixes, rests = [], []
    for _, members in groupby(spans, lambda span: span.context_pages(page_size)[:1]):
        run = list(members)
        pages = tuple(common_start([span.context_pages(page_size) for span in run]))
        shared = len(pages) * page_size
        prefixes.append(Span(sum(span.q_len for span in run), shared, pages))
        rests += [Span(span.q_len, span.kv_len - shared, span.pages[len(pages) :]) for span in run]
    return prefixes, rests


def common_start(tables: Sequence[Sequence[int]]) -> Iterator[int]:
    for first, *others in zip(*tables, strict=False):
        if any(page != first for page in others):
            return
        yield first


class Cascade:
    supports = replace(
        COMMON, non_causal=True, scratch_page=False, shared_cache=True, knobs={"levels": (2, 3)}
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache = model, in_memory_order(model, cache)
        self.layers = attention_layers(model)
        self.levels = model.knobs["levels"]
        self.wrappers: dict[object, Any] = {}

    def plan(self, batch: Batch) -> None:
        self.bucket = batch.bucket
        tables = [self.level_lists(batch, pool) for pool in range(len(self.model.pools))]
        for layer in self.layers:
            if (layer.id, batch.bucket) not in self.wrappers:
                self.wrappers[layer.id, batch.bucket] = self.new_wrapper(batch, layer.pool)
            with refusing_overflows():
                self.wrappers[layer.id, batch.bucket].plan(
                    *tables[layer.pool],
                    layer.q_heads,
                    layer.kv_heads,
                    layer.head_dim,
                    self.model.pools[layer.pool].page_size,
                    causal=layer.causal,
                    sm_scale=layer.scale,
                    window_left=window_left(layer),
                    logits_soft_cap=layer.softcap,
                    q_data_type=self.model.dtype,
                )

    def level_lists(self, batch: Batch, pool: int) -> list[list[Tensor]]:
        """plan()'s first four arguments, each with one tensor a level."""
        page_size = self.model.pools[pool].page_size
        levels, rests = [], row_spans(batch, pool)
        for _ in range(self.levels - 1):
            prefixes, rests = split_off_prefixes(rests, page_size)
            if batch.bucket:  # A graph has a fixed number of spans at each level.
                prefixes += [Span(0, 0, ())] * (len(rests) - len(prefixes))
            levels.append(prefixes)
        lists = [span_lists(spans, page_size) for spans in [*levels, rests]]
        return [list(each) for each in zip(*lists, strict=True)]

    def new_wrapper(self, batch: Batch, pool: int) -> Any:
        rows = len(batch.rows)
        sizes = {
            "qo_indptr": rows + 1,
            "paged_kv_indptr": rows + 1,
            "paged_kv_indices": batch.page_tables[pool].numel(),
            "paged_kv_last_page_len": rows,
        }
        buffers = {
            f"{name}_buf_arr": [
                torch.zeros(size, dtype=torch.int32, device=self.model.device)
                for _ in range(self.levels)
            ]
            for name, size in sizes.items()
            if batch.bucket
        }
        return flashinfer.MultiLevelCascadeAttentionWrapper(
            self.levels,
            workspace(self.model.device),
            self.model.pools[pool].layout,
            use_cuda_graph=bool(buffers),
            **buffers,
        )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        result: Tensor = self.wrappers[layer.id, self.bucket].run(q, self.cache[layer.id])
        return result
