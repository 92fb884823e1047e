"""Context in chunks, as in chunked prefill, put together by FlashInfer's merge operators."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz.backends.flashinfer.lists import Span, plan_lists, row_spans
from pagefuzz.backends.flashinfer.paged import (
    COMMON,
    Wrappers,
    workspace,
)

MERGE_STATES, MERGE_STATE, MERGE_STATE_IN_PLACE = range(3)
# Each chunk has its own copy of the queries and of the output.
MAX_REPEATED_TOKENS = 2**13


def split_off_chunks(
    rows: Sequence[Span], page_size: int, chunk_tokens: int, max_chunks: int
) -> tuple[list[Span], list[Span]]:
    """Every row's first chunk, every row's second and so on; and the rows' last pages.

    All rows have as many chunks as the longest, so those of a short row are empty.
    """
    contexts = [row.context_pages(page_size) for row in rows]
    longest = max(1, *map(len, contexts))
    size = max(math.ceil(chunk_tokens / page_size), math.ceil(longest / max_chunks))
    chunks = [
        Span(row.q_len, len(pages := context[start : start + size]) * page_size, pages)
        for start in range(0, longest, size)
        for row, context in zip(rows, contexts, strict=True)
    ]
    tails = [
        Span(row.q_len, row.kv_len - len(context) * page_size, row.pages[len(context) :])
        for row, context in zip(rows, contexts, strict=True)
    ]
    return chunks, tails


class Chunked(Wrappers):
    supports = replace(
        COMMON,
        graphs=False,
        window=False,
        non_causal=True,
        compiles_on=["dtype", "head_dim", "softcap"],
        knobs={
            "chunk_tokens": (256, 16, 100, 2048),
            "merge": (MERGE_STATES, MERGE_STATE, MERGE_STATE_IN_PLACE),
        },
    )

    def new_wrapper(self, layer: Layer, layout: str) -> list[Any]:
        arguments = workspace(self.model.device), layout
        return [
            flashinfer.BatchPrefillWithPagedKVCacheWrapper(*arguments, backend="fa2")
            for _ in ("chunks", "tails")
        ]

    def plan(self, batch: Batch) -> None:
        self.batch, self.chunk_counts, knobs = batch, {}, self.model.knobs
        # Every merge rounds to 16 bits, and the bound allows four roundings. So the kernels do
        # not split as well, and merging in pairs gets two chunks, which grow to fit.
        max_chunks = 2
        if knobs["merge"] == MERGE_STATES:
            max_chunks = max(2, MAX_REPEATED_TOKENS // sum(row.q_len for row in batch.rows))
        for layer in self.layers:
            rows, page_size = row_spans(batch, layer.pool), self.model.pools[layer.pool].page_size
            parts = split_off_chunks(rows, page_size, knobs["chunk_tokens"], max_chunks)
            self.chunk_counts[layer.id] = len(parts[0]) // len(batch.rows)
            calls = zip(self.wrapper(layer), parts, (False, layer.causal), strict=True)
            for wrapper, spans, causal in calls:
                wrapper.plan(
                    *plan_lists(batch, layer.pool, spans, page_size),
                    *self.sizes(layer),
                    causal=causal,
                    disable_split_kv=True,
                    **self.logit_options(layer),
                )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        (chunks, tails), cache = self.wrapper(layer), self.cache[layer.id]
        outs, lses = chunks.run(q.repeat(self.chunk_counts[layer.id], 1, 1), cache, return_lse=True)
        states = [
            *zip(outs.split(len(q)), lses.split(len(q)), strict=True),
            tails.run(q, cache, return_lse=True),
        ]
        result, lse_base_2 = self.merged(states)
        return result, lse_base_2 * math.log(2)

    def merged(self, states: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        total, *others = states
        if self.model.knobs["merge"] == MERGE_STATES:
            stacks = (torch.stack(each, 1) for each in zip(*states, strict=True))
            total = flashinfer.merge_states(*stacks)
        elif self.model.knobs["merge"] == MERGE_STATE:
            for state in others:
                total = flashinfer.merge_state(*total, *state)
        else:
            for state in others:
                flashinfer.merge_state_in_place(*total, *state)
        return total
