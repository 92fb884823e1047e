"""A backend that survives its own crashes: a child that is replaced whenever it must be."""

import dataclasses
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import msgspec
from msgspec.structs import replace

from pagefuzz._settings import DEFAULT_TIMEOUT
from pagefuzz._verdict import FLAWS, STEPS_A_TIMEOUT, Explain, Failure, Verdict
from pagefuzz._worker.client import Child
from pagefuzz._worker.gpu_slots import gpus, take_slot
from pagefuzz._worker.memory import Repeats, host_memory, weighed
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.warm_ups import warm_ups
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._types import Flaw
from pagefuzz.strategies._costs import BUDGETS, estimated_seconds

_COMPILE_SECONDS = 1800.0
# On a CPU, steps that are estimated to take longer get more time in proportion, up to a limit.
_SECONDS_OF_WORK_A_TIMEOUT, _MOST_TIMEOUTS = 0.5, 10
# A warm-up that takes longer than starting another child is left to go on in the background.
_PATIENCE_SECONDS = 10.0
# Past the first of these, another needs an idle core. Each holds a context on the GPU.
_ALWAYS_IN_BACKGROUND, _MOST_IN_BACKGROUND = 2, 6
# A failure may need any earlier scenario of the same process, so all are kept. Past either of
# these, the process is replaced.
_MAX_HISTORY, _MAX_HISTORY_BYTES = 20_000, 2**27
MANY_SPARES = min(4, max(1, (os.cpu_count() or 1) // 4))


class Worker:
    def __init__(self, target: Target, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._slot = ExitStack()
        if target.device != "cpu" and gpus():
            target = dataclasses.replace(target, gpu=self._slot.enter_context(take_slot(gpus())))
        self.target, self.timeout = target, timeout
        self.on_compile: Callable[[str], None] = lambda what: None
        self.setup_seconds = 0.0
        self._history: list[bytes] = []
        self._history_bytes = 0
        self._repeats = Repeats()
        # The kernels whose warm-up has started, and the children that are still building one.
        self._warmed: set[str] = set()
        self._compiling: dict[str, Child] = {}
        self._is_off_limits: Callable[[Scenario], bool] = lambda scenario: False
        self._spares: list[Child] = []
        self._wanted_spares = 0
        self._child: Child | None = Child(target)
        try:
            self.info = self._child.info
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._discard()
        while self._spares:
            self._spares.pop().close()
        while self._compiling:
            self._compiling.popitem()[1].close()
        self._slot.close()

    def keep_spares(self, wanted: int) -> None:
        """A start on a GPU takes seconds, so children are started ahead while many are needed."""
        self._wanted_spares = 0 if self.info.device == "cpu" else wanted
        while len(self._spares) > max(self._wanted_spares, self._child is None):
            self._spares.pop().close()

    def refresh(self) -> None:
        """The next scenario runs in a process that has run no other."""
        if self._history:
            self._discard()

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None:
        """Where a warm-up must not run, the scenario itself is used to compile the kernel."""
        self._is_off_limits = is_off_limits

    def history(self) -> list[bytes]:
        """What this process ran, oldest first; decode with `decoded`."""
        return self._history

    def run(
        self, scenario: Scenario, explain: Explain = False, timeout: float | None = None
    ) -> Verdict:
        self.submit(scenario, explain)
        return self.collect(timeout)

    def submit(self, scenario: Scenario, explain: Explain = False) -> None:
        self._compile_for(scenario, in_background=False)
        self._send(scenario, explain)

    def is_ready_for(self, scenario: Scenario) -> bool:
        """Loads built kernels, and compiles the rest in the background. Call it between runs."""
        return self._compile_for(scenario, in_background=True)

    def collect(self, timeout: float | None = None) -> Verdict:
        def rerun() -> Verdict:
            self._discard()
            self._send(*self._sent)
            return self._collect_once(timeout)

        verdict = self._repeats.settled(self._collect_once(timeout), rerun)
        if verdict.out_of_memory:
            # Others may need what the process holds.
            self._discard()
        return verdict

    def _collect_once(self, timeout: float | None) -> Verdict:
        assert self._child is not None
        scenario = self._sent[0]
        verdict = self._child.collect(timeout or self._timeout_for(scenario))
        if scenario.flaw and self._child.was_lost_in_second_run:
            verdict = _after_flaw(verdict, scenario.flaw)
        if verdict.suspect and verdict.suspect.check == "crash":
            verdict = weighed(verdict, scenario, host_memory())
        if verdict.poisoned:
            self._child.close()
            self._child = None
        return verdict

    def _timeout_for(self, scenario: Scenario) -> float:
        """A correct kernel in plain PyTorch can take minutes over a serving-size step."""
        if self.info.device != "cpu":
            return self.timeout
        steps = scenario.steps
        starts = range(0, len(steps), STEPS_A_TIMEOUT)
        parts = (replace(scenario, steps=steps[at : at + STEPS_A_TIMEOUT]) for at in starts)
        seconds = max(estimated_seconds(part, BUDGETS["cpu"]) for part in parts)
        return self.timeout * min(max(1, seconds / _SECONDS_OF_WORK_A_TIMEOUT), _MOST_TIMEOUTS)

    def _send(self, scenario: Scenario, explain: Explain) -> None:
        is_full = len(self._history) >= _MAX_HISTORY or self._history_bytes > _MAX_HISTORY_BYTES
        if self._child is None or is_full:
            self._discard()
            while len(self._spares) <= self._wanted_spares:
                self._spares.append(Child(self.target))
            self._child, self._history_bytes = self._spares.pop(0), 0
        self._sent = scenario, explain
        self._history.append(msgspec.msgpack.encode(scenario))
        self._history_bytes += len(self._history[-1])
        self._child.submit(self._history[-1], explain)

    def _compile_for(self, scenario: Scenario, in_background: bool) -> bool:
        """A warm-up's failure is ignored: the real scenario will fail again, and count then."""
        started, is_ready = time.monotonic(), True
        for what in [what for what, child in self._compiling.items() if child.has_answered(0)]:
            self._compiling.pop(what).close()
        for what, make in warm_ups(self.info.supports, scenario):
            if what not in self._warmed and (not in_background or self._has_room_to_compile()):
                self._warmed.add(what)
                self.on_compile(what)
                self._send(scenario if self._is_off_limits(tiny := make()) else tiny, explain=False)
                assert self._child is not None
                if in_background and not self._child.has_answered(_PATIENCE_SECONDS):
                    self._compiling[what], self._child, self._history = self._child, None, []
                else:
                    self._collect_once(max(self.timeout, _COMPILE_SECONDS))
            if what in self._compiling and not in_background:
                self.on_compile(what)
                self._compiling[what].collect(max(self.timeout, _COMPILE_SECONDS))
                self._compiling.pop(what).close()
            is_ready &= what in self._warmed and what not in self._compiling
        self.setup_seconds += time.monotonic() - started
        return is_ready

    def _has_room_to_compile(self) -> bool:
        has_idle_core = os.getloadavg()[0] + 1 < (os.cpu_count() or 1)
        most = _MOST_IN_BACKGROUND if has_idle_core else _ALWAYS_IN_BACKGROUND
        return len(self._compiling) < most

    def _discard(self) -> None:
        child, self._child, self._history = self._child, None, []
        if child:
            child.close()


def _after_flaw(verdict: Verdict, flaw: Flaw) -> Verdict:
    """On invalid metadata a backend may crash, since its caller notices that, but not hang."""
    match verdict.failures:
        case (Failure(check="crash"),):
            return Verdict(opt_in=f"{FLAWS[flaw]}, crashed", poisoned=True)
        case (Failure(check="hang") as hang,):
            message = f"it took {FLAWS[flaw]}, and gave {hang.message}"
            silent = replace(hang, check="invalid", message=message, origin=flaw)
            return replace(verdict, failures=(silent,))
    return verdict


def why_absent(target: Target) -> str | None:
    try:
        Worker(target).close()
    except Unavailable as reason:
        return str(reason)
    return None


def decoded(entry: bytes) -> Scenario:
    return msgspec.msgpack.decode(entry, type=Scenario)
