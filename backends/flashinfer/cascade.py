"""FlashInfer's multi-level cascade, over the prefixes that adjacent rows share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import flashinfer
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz.backends._common import window_left
from pagefuzz.backends.flashinfer.lists import Span, plan_lists, row_spans
from pagefuzz.backends.flashinfer.paged import (
    COMMON,
    OVERFLOWS,
    Wrappers,
    refusing,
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


class Cascade(Wrappers):
    supports = replace(COMMON, non_causal=True, knobs={"levels": (2, 3)})

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        tables = [self.level_lists(batch, pool) for pool in range(len(self.model.pools))]
        for layer in self.layers:
            wrapper = self.wrapper(layer)
            with refusing(RuntimeError, OVERFLOWS):
                wrapper.plan(
                    *tables[layer.pool],
                    *self.sizes(layer),
                    causal=layer.causal,
                    window_left=window_left(layer),
                    **self.logit_options(layer),
                )

    def level_lists(self, batch: Batch, pool: int) -> list[list[Tensor]]:
        """plan()'s first four arguments, each with one tensor a level."""
        page_size = self.model.pools[pool].page_size
        levels, rests = [], row_spans(batch, pool)
        for _ in range(self.model.knobs["levels"] - 1):
            prefixes, rests = split_off_prefixes(rests, page_size)
            if batch.bucket:  # A graph has a fixed number of spans at each level.
                prefixes += [Span(0, 0, ())] * (len(rests) - len(prefixes))
            levels.append(prefixes)
        lists = [plan_lists(batch, pool, spans, page_size) for spans in [*levels, rests]]
        return [list(each) for each in zip(*lists, strict=True)]

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        count, pages = self.model.knobs["levels"], self.batch.page_tables[layer.pool].numel()
        levels = [self.graph_buffers(pages) for _ in range(count)]
        buffers = {f"{name}_buf_arr": [level[name] for level in levels] for name in levels[0]}
        return flashinfer.MultiLevelCascadeAttentionWrapper(
            count, workspace(self.model.device), layout, use_cuda_graph=bool(buffers), **buffers
        )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        result: Tensor = self.wrapper(layer).run(q, self.cache[layer.id])
        return result
