"""Every tensor of a scenario, made before the backend runs so that nothing syncs between steps.

Most calls are so small that starting an operator costs more than running it, so the tensors of
many steps are made together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.masks import step_mask
from pagefuzz._data.queries import queries
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.tokens import DECOY_PERIOD, decoy_ids
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import (
    buffer_tokens,
    cache_owner,
    cached_layers,
    is_masked,
    longest_context,
)

# A stretch is consecutive steps that are made together. This limits its tensors' elements.
_STRETCH_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class CallInputs:
    """One layer in one step."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None


class Stored(NamedTuple):
    """Keys and values as a cache holds them."""

    k: Tensor
    v: Tensor


class Inputs:
    def __init__(self, scenario: Scenario, device: torch.device) -> None:
        self.scenario, self.device = scenario, device
        self.dtype: torch.dtype = getattr(torch, scenario.dtype)
        self.layers = cached_layers(scenario)
        self.timelines = [Timeline(scenario, pool) for pool in range(len(scenario.pools))]
        by_id = {layer.id: layer for layer in self.layers}
        self.vectors = {
            layer.id: Vectors(scenario.data, layer, self.dtype, device, by_id[cache_owner(layer)])
            for layer in self.layers
        }
        self._is_masked = [is_masked(scenario, step) for step in scenario.steps]
        self.stretches = list(self._stretches())
        # By layer: an entry for each of its timeline's `tokens`, and each stretch's queries.
        self.stored: dict[int, Stored] = {}
        self.queries: dict[int, list[Tensor]] = {}
        # By layer with a cache of its own: what its first slots hold, unless that is NaN.
        self.decoys: dict[int, Stored] = {}
        self.calls: list[dict[int, CallInputs]] = [{} for _ in scenario.steps]
        self._given: dict[int, tuple[Tensor, Tensor]] = {}
        for layer in self.layers:
            self._add_tokens(layer)
            self._add_calls(layer)

    def _stretches(self) -> Iterator[range]:
        """A masked step stands alone, since each mask has its own width."""
        steps, start, size, widest = self.scenario.steps, 0, 0, 0
        heads = max(each.q_heads * each.head_dim for each in self.layers)
        cells = max(
            len(self.timelines[e.pool].slots) * e.kv_heads * e.head_dim for e in self.layers
        )
        rows = 0
        for index, step in enumerate(steps):
            own = 4 * buffer_tokens(step) * heads + cells
            width = max(timeline.steps[index].table.shape[1] for timeline in self.timelines)
            size, rows, widest = size + own, rows + len(step.rows) + 1, max(widest, width)
            is_full = size + 64 * rows * widest > _STRETCH_ELEMENTS[self.device.type]
            if index and (is_full or self._is_masked[index] or self._is_masked[index - 1]):
                yield range(start, index)
                start, size, rows, widest = index, own, len(step.rows) + 1, width
        yield range(start, len(steps))

    def _add_tokens(self, layer: Layer) -> None:
        if layer.shares_cache is not None:
            self._given[layer.id] = self._given[layer.shares_cache]
            self.stored[layer.id] = self.stored[layer.shares_cache]
            return
        vectors, timeline = self.vectors[layer.id], self.timelines[layer.pool]
        slots = 0 if self.scenario.nan_free_pages else timeline.pool.pages * timeline.pool.page_size
        tokens = np.concatenate([timeline.tokens, decoy_ids(np.arange(min(DECOY_PERIOD, slots)))])
        self._given[layer.id] = halves = vectors.keys(tokens), vectors.values(tokens)
        for half in halves:
            half[0] = torch.nan
        self.stored[layer.id] = stored = Stored(*vectors.stored(*halves))
        if slots:
            self.decoys[layer.id] = Stored(*(half[len(timeline.tokens) :] for half in stored))

    def _add_calls(self, layer: Layer) -> None:
        timeline, steps = self.timelines[layer.pool], self.scenario.steps
        self.queries[layer.id] = [
            queries(self.vectors[layer.id], timeline, stretch) for stretch in self.stretches
        ]
        k, v = self._given[layer.id]
        for stretch, together in zip(self.stretches, self.queries[layer.id], strict=True):
            by_step = together.split_with_sizes([buffer_tokens(steps[i]) for i in stretch])
            for index, q in zip(stretch, by_step, strict=True):
                new, mask = timeline.steps[index].written, None
                if self._is_masked[index]:
                    width = longest_context(self.scenario, steps[index])
                    mask = upload(step_mask(steps[index], layer, width), self.device)
                self.calls[index][layer.id] = CallInputs(q, k[new], v[new], mask)
