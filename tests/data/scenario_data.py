"""The tensors of a scenario, and the cache as a backend sees it."""

from types import SimpleNamespace

import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness.run import run_scenario
from pagefuzz.scenario import Supports
from pagefuzz.scenario._geometry import layer_by_id

CPU = torch.device("cpu")


def calls_of(scenario, layer_id=0):
    inputs, layer = Inputs(scenario, CPU), layer_by_id(scenario, layer_id)
    return [inputs.call(step, layer) for step in range(len(scenario.steps))]


def seen_by_a_backend(scenario):
    """A copy of each call's arguments, with the new tokens in the cache."""
    seen = []

    class Looking:
        def __init__(self, model, cache, limits):
            self.cache = cache

        def plan(self, batch):
            self.batch = batch

        def attend(self, layer, q, out):
            k, v = self.cache[layer.id]
            tensors = {"q": q, "k": k, "v": v, "table": self.batch.page_tables[layer.pool]}
            seen.append(SimpleNamespace(**{name: each.clone() for name, each in tensors.items()}))

    verdict = run_scenario(Looking, Supports(), scenario, CPU)
    assert verdict.calls == len(seen) > 0
    return seen


def context_of(call, row, length):
    """(k, v) of a row's first `length` positions, which may run past its context."""
    return tuple(cache[call.table[row]].flatten(0, 1)[:length] for cache in (call.k, call.v))
