"""Plays a scenario to an adapter as an engine would, and keeps what it left behind."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pagefuzz._harness import device as devices
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.empties import MarkedEmpties
from pagefuzz._harness.frames import Frame, LayerTensors
from pagefuzz._harness.overruns import GuardedAllocations, Overruns
from pagefuzz._harness.results import accept_result
from pagefuzz._harness.staging import Stage, Staged
from pagefuzz._verdict import Explain
from pagefuzz.backends._protocol import AdapterFactory, Batch, Limits, Model
from pagefuzz.scenario import Bucket, Supports
from pagefuzz.scenario._geometry import cache_owner

Lses = dict[int, Tensor]
# On a CPU most backends are plain PyTorch, which cannot overrun and which the watch would slow.
_WATCHED_DEVICES = ("cuda",)


@dataclass(frozen=True)
class Observed:
    frame: Frame
    lses: Lses
    wrong_caches: Tensor
    overruns: Overruns


class BackendRaised(Exception):
    """Its `__cause__` came from the backend's code, not from ours."""


class Driver:
    def __init__(
        self, stage: Stage, factory: AdapterFactory, supports: Supports, explain: Explain = False
    ) -> None:
        self.stage, self.factory, self.supports, self.explain = stage, factory, supports, explain
        self.scenario, self.device, self.layers = stage.scenario, stage.device, stage.inputs.layers
        pools, vectors = self.scenario.pools, stage.inputs.vectors
        self.caches = {
            layer.id: GuardedCache(vectors[layer.id], pools[layer.pool], self.device)
            for layer in self.layers
            if layer.shares_cache is None
        }
        self.observed: list[Observed] = []
        self.allocations = GuardedAllocations(self.device)
        self._held_until = 0.0
        # Where the backend is, for reporting an exception.
        self.step: int | None = None
        self.layer: int | None = None
        self.activity = "while starting"

    def run(self) -> None:
        with backend_code():
            cache = {layer.id: self.caches[cache_owner(layer)].actual for layer in self.layers}
            self.adapter = self.factory(self._model(), cache, self._limits())
        graphs = {bucket: self._capture(bucket) for bucket in self.stage.captures}
        for layer, guarded in self.caches.items():
            guarded.fill(self.stage.inputs.decoys.get(layer))

        self.activity = ""
        for step, staged in enumerate(self.stage.steps):
            self.step, bucket = step, staged.batch.bucket
            eager = partial(self._forward, staged.batch, staged.frame.layers)
            self._serve(staged, graphs[bucket] if bucket else eager)
            # Reading the flags waits for the device, which a host that runs ahead does not do.
            if not self.scenario.overlap and self.observed[-1].wrong_caches.any():
                break
        devices.synchronize(self.device)

    def _model(self) -> Model:
        knobs = self.supports.knobs.items()
        return Model(
            dtype=self.stage.inputs.dtype,
            device=self.device,
            layers=self.scenario.layers,
            pools=self.scenario.pools,
            knobs={name: self.scenario.knobs.get(name, values[0]) for name, values in knobs},
        )

    def _limits(self) -> Limits:
        return Limits(
            max_rows=self.stage.capacity.rows,
            max_tokens=self.stage.capacity.tokens,
            max_kv_len=self.stage.limit,
            buckets=tuple(self.stage.captures),
        )

    def _capture(self, bucket: Bucket) -> Callable[[], Lses]:
        self.step = [step.bucket for step in self.scenario.steps].index(bucket)
        self.activity = "while its graph was captured"
        staged = self.stage.captures[bucket]
        staged.refresh()
        with backend_code():
            self.adapter.plan(staged.batch)
            forward = partial(self._forward, staged.batch, staged.frame.layers)
            replay = devices.capture(self.device, forward)
        devices.synchronize(self.device)
        return replay

    def _serve(self, staged: Staged, forward: Callable[[], Lses]) -> None:
        adapter_writes = hasattr(self.adapter, "write")
        for layer, cache in self.caches.items():
            if len(staged.loads[layer].slots):
                cache.write(staged.loads[layer])
            (cache.expect if adapter_writes else cache.write)(staged.appends[layer])
        if self.scenario.overlap:
            self._held_until = devices.lag(self.device, self._held_until)
        staged.refresh()
        with backend_code():
            self.adapter.plan(staged.batch)
            lses = forward()
        if self.supports.scratch_page:
            for cache in self.caches.values():
                cache.forgive_scratch_page()
        wrong = torch.stack([cache.is_wrong() for cache in self.caches.values()])
        if staged.batch.bucket:  # The next replay fills the same tensors.
            lses = {layer: lse.clone() for layer, lse in lses.items()}
        self.observed.append(Observed(staged.frame.copy(), lses, wrong, self.allocations.take()))

    def _forward(self, batch: Batch, tensors: dict[int, LayerTensors]) -> Lses:
        lses = {}
        for layer in self.layers:
            self.layer = self.allocations.layer = layer.id
            q, k, v, out = tensors[layer.id]
            if hasattr(self.adapter, "write") and layer.shares_cache is None:
                self.adapter.write(layer, k, v)
            with nullcontext() if batch.bucket else self._watch():
                result = self.adapter.attend(layer, q, out)
            lse = accept_result(result, out)
            if lse is not None:
                lses[layer.id] = lse
        self.layer = None
        return lses

    def _watch(self) -> AbstractContextManager[object]:
        if self.device.type in _WATCHED_DEVICES:
            return self.allocations
        return MarkedEmpties() if self.explain else nullcontext()


@contextmanager
def backend_code() -> Iterator[None]:
    # In this mode `torch.empty` returns NaN, so the backend's own scratch starts dirty too.
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BackendRaised from error
    finally:
        torch.set_deterministic_debug_mode(previous)
