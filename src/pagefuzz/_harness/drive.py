"""Plays a scenario to an adapter as an engine would, and records what it left behind."""

import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from pagefuzz._harness import device as devices
from pagefuzz._harness.backend_code import BackendRaised, backend_code
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.empties import MarkedEmpties
from pagefuzz._harness.frames import LayerTensors
from pagefuzz._harness.overruns import GuardedAllocations
from pagefuzz._harness.recording import Observed, Recording, Results
from pagefuzz._harness.results import accept_result
from pagefuzz._harness.staging import Stage, Staged
from pagefuzz._logs import is_plumbing, portable
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz.backends._function import FunctionAdapter
from pagefuzz.backends._protocol import AdapterFactory, AdapterMistake, Batch, Unsupported
from pagefuzz.scenario import Bucket, Supports
from pagefuzz.scenario._geometry import cache_owner

# On a CPU most backends are plain PyTorch, which cannot overrun and which the watch would slow.
_WATCHED_DEVICES = ("cuda",)


class Driver:
    def __init__(
        self, stage: Stage, factory: AdapterFactory, supports: Supports, explain: bool = False
    ) -> None:
        self.stage, self.factory, self.supports, self.explain = stage, factory, supports, explain
        self.scenario, self.device, self.layers = stage.scenario, stage.device, stage.inputs.layers
        pools, vectors = self.scenario.pools, stage.inputs.vectors
        self.caches = {
            layer.id: GuardedCache(vectors[layer.id], pools[layer.pool], self.device)
            for layer in self.layers
            if layer.shares_cache is None
        }
        self.recording = Recording(stage, supports, self.caches)
        self.allocations = GuardedAllocations(self.device)
        self._tails = [stage.tails(step) for step in self.scenario.steps if supports.clears_tail]
        self._requests: tuple[int, ...] = ()
        self._held_until = 0.0
        # Where the backend is, for reporting an exception.
        self.step: int | None = None
        self.layer: int | None = None
        self.activity = "while starting"

    def record(self, on_backend: Callable[[bool], None]) -> Recording:
        """`on_backend` is told when the backend's code starts and stops running."""
        recording, started = self.recording, time.perf_counter()
        on_backend(True)
        try:
            self._run()
        except BackendRaised as raised:
            devices.forget_failed_launch(self.device)
            recording.ending = self._crash() or self._raised(raised.__cause__ or raised)
        except RuntimeError:
            # A kernel's fault surfaces in whichever call comes next, ours included.
            recording.ending = self._crash()
            if not recording.ending:
                raise
        finally:
            on_backend(False)
        recording.seconds = time.perf_counter() - started
        return recording

    def _run(self) -> None:
        self._start_adapter()
        graphs = {bucket: self._capture(bucket) for bucket in self.stage.captures}
        for layer, cache in self.caches.items():
            cache.fill(self.stage.inputs.decoys.get(layer))

        self.activity = ""
        for step, staged in enumerate(self.stage.steps):
            self.step, bucket = step, staged.batch.bucket
            eager = partial(self._forward, staged.batch, staged.frame.layers)
            self._serve(staged, graphs[bucket] if bucket else eager)
            # Reading the flags waits for the device, which a host that runs ahead does not do.
            if not self.scenario.overlap and self.recording.observed[step].wrong_caches.any():
                break
        devices.synchronize(self.device)

    def _start_adapter(self) -> None:
        model, limits = self.stage.model(self.supports), self.stage.limits()
        with backend_code():
            given = {layer: cache.storage for layer, cache in self.caches.items()}
            if allocate := getattr(self.factory, "allocate_caches", None):
                given = allocate(model)
                for layer, cache in self.caches.items():
                    if layer not in given:
                        raise AdapterMistake(f"allocate_caches gave no cache for layer {layer}")
                    cache.adopt(given[layer])
            by_layer = {layer.id: given[cache_owner(layer)] for layer in self.layers}
            self.adapter = adapter = self.factory(model, by_layer, limits)
        self.recording.must_fill_out = (
            isinstance(adapter, FunctionAdapter) and "out" in adapter.names
        )

    def _plan(self, batch: Batch) -> None:
        before = self._requests
        self._requests = now = tuple(row.request for row in batch.rows if row.request is not None)
        staying = {*before} & {*now}
        arrived, left = (tuple(r for r in each if r not in staying) for each in (now, before))
        self.adapter.plan(replace(batch, arrived=arrived, left=left))

    def _capture(self, bucket: Bucket) -> Callable[[], Results]:
        self.step = [step.bucket for step in self.scenario.steps].index(bucket)
        self.activity = "while its graph was captured"
        staged = self.stage.captures[bucket]
        staged.refresh()
        with backend_code():
            self._plan(staged.batch)
            forward = partial(self._forward, staged.batch, staged.frame.layers)
            replay = devices.capture(self.device, forward)
        devices.synchronize(self.device)
        return replay

    def _serve(self, staged: Staged, forward: Callable[[], Results]) -> None:
        adapter_writes, observed = hasattr(self.adapter, "write"), self.recording.observed
        for layer, cache in self.caches.items():
            if len(staged.loads[layer].slots):
                cache.write(staged.loads[layer])
            (cache.expect if adapter_writes else cache.write)(staged.appends[layer])
        if self.scenario.overlap:
            self._held_until = devices.lag(self.device, self._held_until)
        staged.refresh()
        with backend_code():
            self._plan(staged.batch)
            results = forward()
        self._restore_tails(len(observed))
        for cache in self.caches.values():
            cache.read_back()
            if self.supports.scratch_page:
                cache.forgive_scratch_page()
        wrong = torch.stack([cache.is_wrong() for cache in self.caches.values()])
        if staged.batch.bucket:  # The next replay fills the same tensors.
            results = results.copy()
        observed.append(Observed(staged.frame.copy(), *results, wrong, self.allocations.take()))

    def _restore_tails(self, step: int) -> None:
        for cache in self.caches.values() if self._tails else ():
            cache.restore(*self._tails[step][cache.layer.pool])

    def _forward(self, batch: Batch, tensors: dict[int, LayerTensors]) -> Results:
        results = Results({}, {})
        for layer in self.layers:
            self.layer = self.allocations.layer = layer.id
            q, k, v, out = tensors[layer.id]
            if hasattr(self.adapter, "write") and layer.shares_cache is None:
                self.adapter.write(layer, k, v)
            with nullcontext() if batch.bucket else self._watch():
                result = self.adapter.attend(layer, q, out)
            for by_layer, tensor in zip(results, accept_result(result, out), strict=True):
                if tensor is not None:
                    by_layer[layer.id] = tensor
        self.layer = None
        return results

    def _watch(self) -> AbstractContextManager[object]:
        if self.device.type in _WATCHED_DEVICES:
            return self.allocations
        return MarkedEmpties() if self.explain else nullcontext()

    def _crash(self) -> Verdict | None:
        if not (fault := devices.fault(self.device)):
            return None
        # A host that runs ahead is no longer at the step that faulted.
        step = None if self.scenario.overlap else self.step
        return Verdict(failures=(Failure(check="crash", message=fault, step=step),), poisoned=True)

    def _raised(self, error: BaseException) -> Verdict:
        capturing = self.device.type != "cpu" and "captured" in self.activity
        # Ending a broken capture raises too, and hides the error that broke it.
        while capturing and error.__context__ and "during capture" in str(error):
            error = error.__context__
        if isinstance(error, Unsupported):
            return Verdict(refusal=str(error) or "no reason given")
        message = first_line(error) + f" ({self.activity})" * bool(self.activity)
        origin, log, is_theirs = PROTOCOL, None, True
        if not isinstance(error, AdapterMistake):
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [frame for frame in frames if not is_plumbing(frame.filename)]
            name, shown, is_theirs = type(error).__name__, theirs or frames[-1:], bool(theirs)
            lines = traceback.format_list(shown) + traceback.format_exception_only(error)
            message, log = f"{name}: {message}", portable("".join(lines))
            origin = f"{name} in {Path(shown[-1].filename).name}:{shown[-1].name}"
        failure = Failure(
            check="error", message=message, step=self.step, layer=self.layer, origin=origin, log=log
        )
        if devices.is_out_of_memory(error):
            suspect = failure if is_theirs else None
            shortage = first_line(error)
            return Verdict(
                out_of_memory=True, shortage=shortage, suspect=suspect, poisoned=capturing
            )
        return Verdict(failures=(failure,), poisoned=capturing)


def first_line(error: BaseException) -> str:
    return portable(str(error).strip().partition("\n")[0])[:400]
