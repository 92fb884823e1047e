"""Every tensor of a scenario, made before the backend runs so that nothing syncs between steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagefuzz._data.queries import queries
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.vectors import Vectors
from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import cached_layers


@dataclass(frozen=True)
class CallInputs:
    """One layer in one step: the new tokens, and the context that is loaded first."""

    q: Tensor
    k: Tensor
    v: Tensor
    loaded_k: Tensor
    loaded_v: Tensor


class Inputs:
    def __init__(self, scenario: Scenario, device: torch.device) -> None:
        self.scenario, self.device = scenario, device
        self.dtype: torch.dtype = getattr(torch, scenario.dtype)
        self.layers = cached_layers(scenario)
        self.timelines = [Timeline(scenario, pool) for pool in range(len(scenario.pools))]
        self.vectors = {
            layer.id: Vectors(scenario.data, layer, self.dtype, device) for layer in self.layers
        }
        self.calls = [
            {layer.id: self._call(step, layer) for layer in self.layers}
            for step in range(len(scenario.steps))
        ]

    def _call(self, step: int, layer: Layer) -> CallInputs:
        vectors, timeline = self.vectors[layer.id], self.timelines[layer.pool]
        state = timeline.steps[step]
        return CallInputs(
            q=queries(vectors, self.scenario.steps[step], timeline.pool, state),
            k=vectors.keys(state.written_tokens),
            v=vectors.values(state.written_tokens),
            loaded_k=vectors.keys(state.loaded_tokens),
            loaded_v=vectors.values(state.loaded_tokens),
        )
