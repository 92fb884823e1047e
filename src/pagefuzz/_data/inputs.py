"""Every tensor of a scenario, made before the backend runs so that nothing syncs between steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.masks import step_mask
from pagefuzz._data.queries import queries
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import cache_owner, cached_layers, is_masked, longest_context


@dataclass(frozen=True)
class CallInputs:
    """One layer in one step: the new tokens, and the context that is loaded first."""

    q: Tensor
    k: Tensor
    v: Tensor
    loaded_k: Tensor
    loaded_v: Tensor
    mask: Tensor | None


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
        self.calls = [
            {layer.id: self._call(step, layer) for layer in self.layers}
            for step in range(len(scenario.steps))
        ]

    def _call(self, step: int, layer: Layer) -> CallInputs:
        vectors, timeline = self.vectors[layer.id], self.timelines[layer.pool]
        state = timeline.steps[step]
        tokens = np.concatenate([state.written_tokens, state.loaded_tokens])
        counts = [len(state.written_tokens), len(state.loaded_tokens)]
        k, loaded_k = vectors.keys(tokens).split_with_sizes(counts)
        v, loaded_v = vectors.values(tokens).split_with_sizes(counts)
        batch, mask = self.scenario.steps[step], None
        q = queries(vectors, batch, timeline.pool, state)
        if is_masked(self.scenario, batch):
            mask = upload(step_mask(batch, layer, longest_context(self.scenario, batch)), q.device)
        return CallInputs(q=q, k=k, v=v, loaded_k=loaded_k, loaded_v=loaded_v, mask=mask)
