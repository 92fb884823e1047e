"""The tensors of a scenario, for any of its steps. None is kept, so memory stays flat."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.fusing import can_fuse
from pagefuzz._data.masks import row_mask
from pagefuzz._data.queries import queries
from pagefuzz._data.rotary import cos_sin, table_key, turned_back
from pagefuzz._data.rows import Rows
from pagefuzz._data.selections import selected_by
from pagefuzz._data.timeline import Contexts, Timeline
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz.oracle._call import Call, Queries, by_head
from pagefuzz.oracle._quantization import quantized, to_be_rounded
from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import cache_owner, cached_layers


class CallInputs(NamedTuple):
    """What one layer is given in one step."""

    q: Tensor
    k: Tensor
    v: Tensor


class Inputs:
    def __init__(self, scenario: Scenario, device: torch.device, fp8_queries: bool = False) -> None:
        """`fp8_queries` is as in `Supports`."""
        self.scenario, self.device, self.fp8_queries = scenario, device, fp8_queries
        self.dtype: torch.dtype = getattr(torch, scenario.dtype)
        self.layers, self.rows = cached_layers(scenario), Rows(scenario)
        self.timelines = [Timeline(scenario, n, self.rows) for n in range(len(scenario.pools))]
        self.is_fused = can_fuse(device)
        self.vectors = self._vectors()

    def _vectors(self) -> dict[int, Vectors]:
        data, by_id = self.scenario.data, {layer.id: layer for layer in self.layers}
        kind = Vectors
        if self.is_fused:
            from pagefuzz._data.fused import FusedVectors

            kind = FusedVectors
        return {
            layer.id: kind(data, layer, self.dtype, self.device, by_id[cache_owner(layer)])
            for layer in self.layers
        }

    @cached_property
    def on_cpu(self) -> "Inputs":
        """The same values, where no wild write on the GPU can reach them."""
        twin = copy(self)
        twin.device, twin.is_fused = torch.device("cpu"), False
        twin.vectors = twin._vectors()
        return twin

    def queries(self, layer: Layer, tokens: slice) -> Tensor:
        vectors = self.vectors[layer.id]
        q = queries(vectors, self.timelines[layer.pool], tokens)
        # The backend then loses nothing, in the calls where it quantizes them and in the others.
        return quantized(q, vectors.cache_dtype, 1.0).to(q.dtype) if self.fp8_queries else q

    def call(self, step: int, layer: Layer) -> CallInputs:
        tokens = self.rows.tokens(range(step, step + 1))
        k, v = self.vectors[layer.id].pair(self.timelines[layer.pool].new_tokens[tokens])
        return CallInputs(self.queries(layer, tokens), *self.as_given(layer, k, v))

    def as_given(self, layer: Layer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """New tokens, as the backend gets them to write."""
        if not (self.scenario.off_grid and (layer.cache_dtype or layer.token_scales)):
            return k, v
        k_scale, v_scale = self.vectors[layer.id].scales
        return to_be_rounded(layer, k, k_scale), to_be_rounded(layer, v, v_scale)

    def unrotated(self, layer: Layer, vectors: Tensor, tokens: slice) -> Tensor:
        """These tokens' queries or keys, as the backend gets them to rotate."""
        if not layer.rotary:
            return vectors
        return turned_back(layer, vectors, upload(self.rows.positions[tokens], self.device))

    def cos_sin(self, length: int) -> dict[int, Tensor]:
        layers = [layer for layer in self.layers if layer.rotary]
        tables = {
            key: cos_sin(layer, torch.arange(length, device=self.device))
            for key, layer in {table_key(layer): layer for layer in layers}.items()
        }
        return {layer.id: tables[table_key(layer)] for layer in layers}

    def oracle_call(
        self, layer: Layer, tokens: slice, q: Tensor, contexts: Contexts | None = None
    ) -> Call:
        """These query tokens as one batch, on a cache that the backend never saw."""
        rows, vectors = self.rows, self.vectors[layer.id]
        live, q_indptr, table, held = contexts or self.timelines[layer.pool].contexts(tokens)
        stored = vectors.stored(*vectors.pair(held.ravel()))
        k_cache, v_cache = (half.unflatten(0, held.shape) for half in stored)
        of_queries, mask = rows.of_token[live], None
        if rows.mask_widths[of_queries].any():
            whole = np.zeros((len(q), rows.kv_lens[of_queries].max()), dtype=np.bool_)
            for row in np.unique(of_queries).tolist():
                lines = row_mask(rows.all[row], layer)
                whole[rows.starts[row] - tokens.start :][: len(lines), : lines.shape[1]] = lines
            mask = upload(whole, self.device)
        asked = Queries.of(
            *(layer, live - tokens.start, rows.positions[live], rows.kv_lens[of_queries]),
            row_start=None if mask is None else rows.context_lens[of_queries],
        )
        pages = upload(table, self.device)
        k_scale, v_scale = map(by_head, vectors.scales)
        call = Call(layer, q, k_cache, v_cache, pages, q_indptr, asked, mask, k_scale, v_scale)
        if layer.topk:
            return replace(call, selected=upload(selected_by(rows, layer, tokens), self.device))
        return call
