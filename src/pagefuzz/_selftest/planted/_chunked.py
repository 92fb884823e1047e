"""Prefill that attends to its context in chunks and merges them by LSE, on any adapter."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import msgspec
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz._selftest.planted._base import State, merged, normalized
from pagefuzz._selftest.planted._glue import Glue
from pagefuzz.scenario import Row

# Fields of `Supports`.
CHUNKED: dict[str, Any] = {"knobs": {"chunk": (16, 64, 256, 1024)}}
CHUNKED_MLA = CHUNKED | {"head_dim_pairs": [(192, 128)]}
# The last of them takes whatever context is left.
_CONTEXT_CHUNKS = 3


class ChunkedContext(Glue):
    """Attends to context in chunks, rounds each output to the cache's type, and merges by LSE."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        layers = tuple(layer for layer in model.layers if layer.kv_heads and self.is_chunked(layer))
        self.chunked = {layer.id for layer in layers}
        self.unit = math.lcm(*(pool.page_size for pool in model.pools))
        self.chunk = -(-model.knobs["chunk"] // self.unit) * self.unit
        bases = type(self).__mro__
        plain = bases[bases.index(Glue) + 1]
        models = [replace(model, layers=tuple(map(_unmasked, layers)))] * _CONTEXT_CHUNKS
        self.adapters = [
            plain(each, cache, limits) for each in (*models, replace(model, layers=layers))
        ]

    def is_chunked(self, layer: Layer) -> bool:
        return layer.causal and not layer.window and not layer.sinks

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        if batch.max_q_len == 1 or not self.chunked:
            return
        self.empty = []
        for number, rows in enumerate(zip(*map(self._pieces, batch.rows), strict=True)):
            given = rows if number == _CONTEXT_CHUNKS else list(map(self._never_empty, rows))
            self.adapters[number].plan(self.with_rows(number, batch, given))
            # For each token: NaN where the chunk has keys, and otherwise the LSE to give it.
            empty_lses = [math.nan if row.kv_len else self.lse_of_empty(rows) for row in rows]
            by_token = [
                lse for lse, row in zip(empty_lses, rows, strict=True) for _ in range(row.q_len)
            ]
            by_token += [math.nan] * (len(batch.slots[0]) - len(by_token))
            self.empty.append(self.upload(("empty", number), batch.bucket, torch.tensor(by_token)))

    def _pieces(self, row: Row) -> list[Row]:
        """Whole pages of context need no mask. The rest goes with the new tokens, under a mask."""
        context = 0 if row.is_padding else (row.kv_len - row.q_len) // self.unit * self.unit
        edges = [min(context, number * self.chunk) for number in range(_CONTEXT_CHUNKS)]
        pieces = []
        for start, end in pairwise([*edges, context, row.kv_len]):
            held = zip(row.pages, self.model.pools, strict=True)
            pages = tuple(
                p[start // pool.page_size : -(-end // pool.page_size)] for p, pool in held
            )
            # As padding, so that an adapter plans no append for it.
            pieces.append(Row(request=None, q_len=row.q_len, kv_len=end - start, pages=pages))
        return pieces

    def _never_empty(self, row: Row) -> Row:
        """Libraries differ on a call with no keys at all, and its answer is discarded anyway."""
        dummy = tuple((pool.scratch_page,) for pool in self.model.pools)
        return row if row.kv_len else msgspec.structs.replace(row, kv_len=1, pages=dummy)

    def lse_of_empty(self, rows: tuple[Row, ...]) -> float:
        return -math.inf

    def lse_to_merge(self, lse: Tensor) -> Tensor:
        return lse

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        if self.batch.max_q_len == 1 or layer.id not in self.chunked:
            return super().attend(layer, q, out)
        states, lses = [], []
        for adapter, empty_lse in zip(self.adapters, self.empty, strict=True):
            seen_as = layer if adapter is self.adapters[-1] else _unmasked(layer)
            result, lse = adapter.attend(seen_as, q, torch.zeros_like(out))
            has_keys, empty_lse = empty_lse.isnan()[:, None], empty_lse[:, None]
            lses.append(lse.where(has_keys, empty_lse))
            to_merge = self.lse_to_merge(lse).where(has_keys, empty_lse)
            states.append(State(result.float().where(has_keys[..., None], 0), to_merge))
        return out.copy_(merged(states).out), normalized(torch.stack(lses), 0)[1]


def _unmasked(layer: Layer) -> Layer:
    return msgspec.structs.replace(layer, causal=False)
