"""What `pagefuzz.testing` does with torch, which importing that module must not load."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._errors import UsageError
from pagefuzz._harness.caches import Caches
from pagefuzz._harness.staging import Stage
from pagefuzz._spelling import did_you_mean
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz._worker.specs import checked_spec
from pagefuzz.backends._function import (
    ARGUMENTS,
    CORE_ARGUMENTS,
    ORACLE_ARGUMENTS,
    STORAGE_ARGUMENTS,
    FunctionAdapter,
)
from pagefuzz.scenario import Layer, Scenario, Supports
from pagefuzz.scenario._edits import set_layers
from pagefuzz.scenario._geometry import cache_owner


@lru_cache(maxsize=64)
def host_of(backend: Any, device: str | None) -> Host:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or None, not {device!r}")
    if isinstance(backend, str):
        return Host(Target(checked_spec(backend), device))
    if not callable(backend):
        raise UsageError(f"a backend is a function, a class or a name, not {backend!r}")
    return Host(Target(getattr(backend, "__qualname__", repr(backend)), device), backend)


def arguments_of(
    scenario: Scenario, step: int, layer: Layer, device: str, also: Iterable[str]
) -> dict[str, Any]:
    for name in also:
        if name not in ARGUMENTS:
            raise ValueError(f"there is no argument {name!r}{did_you_mean(name, ARGUMENTS)}")
        if name in STORAGE_ARGUMENTS:
            raise ValueError(f"{name} is not given: the caches are whole, and in the model's dtype")
    # Neither a function nor the oracle rotates anything.
    scenario = set_layers(scenario, rotary=None)
    stage, owner = Stage(Inputs(scenario, torch.device(device))), cache_owner(layer)
    stretch, caches = stage.stretch(range(step + 1)), Caches(stage.inputs)
    caches.fill(stretch.decoys)
    cache = caches[owner]
    for staged in stretch.staged:
        cache.write(staged.loads[owner])
        cache.write(staged.appends[owner])
    staged.refresh()

    is_masked = bool(staged.batch.masks)
    in_use = [
        name
        for name, feature in ORACLE_ARGUMENTS.items()
        if (is_masked if feature.per_row else feature.is_on(layer))
    ]
    names, model = [*CORE_ARGUMENTS, *in_use, *also], stage.model(Supports())
    adapter = FunctionAdapter(lambda: None, names, model, {layer.id: cache.actual}, stage.limits())
    adapter.plan(staged.batch)
    tensors = staged.frame.layers[layer.id]
    return adapter.arguments(layer, tensors.q, tensors.out)
