"""Plays a scenario to an adapter as an engine would, and records what it left behind."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pagefuzz._harness import device as devices
from pagefuzz._harness.backend_code import BackendRaised, backend_code
from pagefuzz._harness.buffers import differs, first_change
from pagefuzz._harness.caches import Caches
from pagefuzz._harness.empties import MarkedEmpties
from pagefuzz._harness.frames import LayerTensors
from pagefuzz._harness.overruns import GuardedAllocations
from pagefuzz._harness.recording import Damage, Observed, Recording, Results
from pagefuzz._harness.results import accept_result, accept_stages
from pagefuzz._harness.staging import Stage, Staged, Stretch
from pagefuzz._logs import is_plumbing, portable
from pagefuzz._verdict import PROTOCOL, STEPS_A_TIMEOUT, Failure, Phase, Verdict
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
        self.caches, self.allocations = Caches(stage.inputs), GuardedAllocations(self.device)
        self.seconds = 0.0
        self._is_damaged = self._is_capturing = False
        self._requests: tuple[int, ...] = ()
        self._held_until, self._refused = 0.0, devices.refused_allocations()
        # Where the backend is, for reporting an exception.
        self.step: int | None = None
        self.layer: int | None = None
        self.activity = "while starting"

    def record(self, on_phase: Callable[[Phase], None]) -> Iterator[Recording]:
        """A stretch at a time, until the backend fails or changes memory that it must not."""
        for steps in self.stage.stretches():
            yield self._record(self._stretch(steps), on_phase)
            if self.recording.ending or self._is_damaged:
                return
            del self.recording

    def _stretch(self, steps: range) -> Stretch:
        return self.stage.stretch(steps)

    def _record(self, stretch: Stretch, on_phase: Callable[[Phase], None]) -> Recording:
        outs = {
            layer.id: (q := stretch.queries[layer.id]).new_empty(*q.shape[:2], layer.value_dim)
            for layer in self.layers
        }
        self.recording = recording = Recording(
            self.stage, stretch, self.supports, self.caches, outs
        )
        started = time.perf_counter()
        on_phase(Phase.BACKEND)
        try:
            self._run(stretch, on_phase)
        except BackendRaised as raised:
            devices.forget_failed_launch(self.device)
            recording.ending = self._crash() or self._raised(raised.__cause__ or raised)
        except RuntimeError:
            # A kernel's fault surfaces in whichever call comes next, ours included.
            recording.ending = self._crash()
            if not recording.ending:
                raise
        finally:
            on_phase(Phase.ORACLE)
        self.seconds += time.perf_counter() - started
        return recording

    def _run(self, stretch: Stretch, on_phase: Callable[[Phase], None]) -> None:
        steps = self.scenario.steps
        self._tails = {
            n: self.stage.tails(steps[n]) for n in stretch.steps if self.supports.clears_tail
        }
        if not stretch.steps.start:
            self._start_adapter()
            self._graphs = {bucket: self._capture(bucket) for bucket in self.stage.captures}
            self.caches.fill(stretch.decoys)
        self.recording.must_fill_out = (
            isinstance(self.adapter, FunctionAdapter) and "out" in self.adapter.names
        )
        self.activity, counts = "", [staged.frame.shape.tokens for staged in stretch.staged]
        outs = zip(
            *(out.split_with_sizes(counts) for out in self.recording.outs.values()), strict=True
        )
        for step, staged, own in zip(stretch.steps, stretch.staged, outs, strict=True):
            if step and not step % STEPS_A_TIMEOUT:
                on_phase(Phase.BACKEND)
            self.step, bucket = step, staged.batch.bucket
            eager = partial(self._forward, staged.batch, staged.frame.layers)
            self._serve(step, staged, self._graphs[bucket] if bucket else eager, list(own))
            if self._is_damaged:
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
            self.adapter = self.factory(model, by_layer, limits)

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

        def forward() -> Results:
            self._is_capturing = devices.is_capturing(self.device)
            return self._forward(staged.batch, staged.frame.layers)

        with backend_code():
            self._plan(staged.batch)
            replay = devices.capture(self.device, forward)
        self._is_capturing = False
        devices.synchronize(self.device)
        return replay

    def _serve(
        self, step: int, staged: Staged, forward: Callable[[], Results], outs: list[Tensor]
    ) -> None:
        adapter_writes, frame = hasattr(self.adapter, "write"), staged.frame
        for layer, cache in self.caches.items():
            if staged.loads[layer].slots.numel():
                cache.write(staged.loads[layer])
            if adapter_writes:
                cache.expected.load(*staged.appends[layer])
            else:
                cache.write(staged.appends[layer])
        if self.scenario.overlap:
            self._held_until = devices.lag(self.device, self._held_until)
        staged.refresh()
        given = frame.memory.clone()
        with backend_code():
            self._plan(staged.batch)
            results = forward()
        if staged.batch.bucket:  # The next replay fills the same tensors.
            results = results.copy()
        frame.take_outs(outs)
        self._restore_tails(step)
        for cache in self.caches.values():
            cache.read_back()
        if self.supports.scratch_page:
            self.caches.forgive_scratch_pages()
        by_layer = dict(zip(frame.layers, outs, strict=True))
        self.recording.observed[step] = Observed(
            by_layer, *results, self._damage(frame.memory, given)
        )

    def _damage(self, frame: Tensor, given: Tensor) -> Damage | None:
        overruns = self.allocations.take()
        # Reading the flags waits for the device, which a host that runs ahead does not do.
        if not self.scenario.overlap:
            flags = [differs(frame, given), self.caches.is_wrong()]
            found = torch.stack([*flags, overruns.found()] if overruns.owners else flags).tolist()
            if not any(found):
                return None
            self._is_damaged = any(found[:2])
        wrong_caches = torch.stack([cache.is_wrong() for cache in self.caches.values()])
        return Damage(first_change(frame, given), wrong_caches, overruns)

    def _restore_tails(self, step: int) -> None:
        for cache in self.caches.values() if self._tails else ():
            cache.restore(*self._tails[step][cache.layer.pool])

    def _forward(self, batch: Batch, tensors: dict[int, LayerTensors]) -> Results:
        results = Results({}, {}, {})
        for layer in self.layers:
            self.layer = self.allocations.layer = layer.id
            q, k, v, out = tensors[layer.id]
            if hasattr(self.adapter, "write") and layer.shares_cache is None:
                self.adapter.write(layer, k, v)
            with nullcontext() if batch.bucket else self._watch():
                result = self.adapter.attend(layer, q, out)
            if layer.indexer:
                results.indexed.update(accept_stages(result, layer, q, batch.max_kv_len))
                continue
            for by_layer, tensor in zip(results[:2], accept_result(result, out), strict=True):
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
        # Only a broken capture costs the process. An error in its warm-up leaves the GPU usable.
        capturing = self._is_capturing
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
        if devices.is_out_of_memory(error) or devices.refused_allocations() > self._refused:
            suspect = failure if is_theirs else None
            shortage = first_line(error)
            return Verdict(
                out_of_memory=True, shortage=shortage, suspect=suspect, poisoned=capturing
            )
        return Verdict(failures=(failure,), poisoned=capturing)


def first_line(error: BaseException) -> str:
    return portable(str(error).strip().partition("\n")[0])[:400]
