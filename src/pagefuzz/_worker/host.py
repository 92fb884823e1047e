"""A loaded backend in this process."""

import gc
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from packaging.version import Version

from pagefuzz._diagnosis.diagnose import diagnose
from pagefuzz._errors import UsageError
from pagefuzz._harness import device as devices
from pagefuzz._harness.run import run_scenario
from pagefuzz._verdict import Explain, Phase, Verdict
from pagefuzz._worker.memory import Memory, Repeats, host_memory, weighed
from pagefuzz._worker.messages import BackendInfo, Target, Unavailable
from pagefuzz.backends import _loading, _registry
from pagefuzz.backends._function import FunctionAdapter, unpassed_arguments
from pagefuzz.backends._protocol import AdapterMistake, DoesNotFit
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._simple import one_step


class Host:
    def __init__(self, target: Target, source: object = None) -> None:
        """`source` is the function or class itself, if it is already in this process."""
        self._repeats, self._digests = Repeats(), target.digests
        entry = _registry.entry_of(target.spec)
        has_gpu = target.device != "cpu" and devices.gpu_count() > 0
        if target.device == "cuda" and not has_gpu:
            raise UsageError("--device cuda: torch sees no CUDA GPU on this machine")
        self.device = devices.select("cuda" if has_gpu else "cpu", target.gpu)
        if reason := entry and _registry.why_unavailable(entry, devices.architecture(self.device)):
            raise Unavailable(reason)

        self.backend = _load(target, source)
        _require_working_interpreter()
        allowed = self.backend.supports.devices
        if self.device.type not in allowed:
            if target.device or "cpu" not in allowed:
                raise Unavailable(f"it runs only on {' or '.join(allowed)}")
            self.device = devices.select("cpu", 0)
        self.info = BackendInfo(
            name=target.spec,
            version=self.backend.version,
            supports=self.backend.supports,
            device=self.device.type,
            device_name=devices.name_of(self.device),
            architecture=devices.architecture(self.device),
            torch_version=str(torch.__version__),
            free_bytes=devices.free_bytes(self.device),
            unpassed=unpassed_arguments(self.backend.source),
            writes_cache=hasattr(self.backend.factory, "write"),
        )

    def warm_up(self) -> None:
        """Loads what a first scenario on a GPU would, without the backend, while a spare waits."""
        if self.device.type != "cpu":
            supports = Supports()
            idle = partial(FunctionAdapter, lambda q: q, ["q"])
            run_scenario(idle, supports, one_step(supports), self.device)

    def refresh(self) -> None:
        """Does nothing, since this process cannot be restarted."""

    def keep_warm_ups_off(self, is_off_limits: Callable[[Scenario], bool]) -> None:
        """Does nothing, since no warm-ups are run in this process."""

    def run(self, scenario: Scenario, explain: Explain = False) -> Verdict:
        once = partial(self.run_once, scenario, explain)
        return self._repeats.settled(once(), once)

    def run_once(
        self,
        scenario: Scenario,
        explain: Explain = False,
        on_phase: Callable[[Phase], None] = lambda phase: None,
    ) -> Verdict:
        with warnings.catch_warnings():
            # The mode that fills `torch.empty` with NaN also warns about every atomic add.
            warnings.filterwarnings("ignore", message=".*[Dd]eterministic")
            verdict = run_scenario(
                self.backend.factory,
                self.backend.supports,
                scenario,
                self.device,
                explain=bool(explain),
                diagnose=partial(diagnose, leads=set()) if explain is True else None,
                on_phase=on_phase,
                digests=self._digests,
            )
        if verdict.suspect:
            verdict = weighed(verdict, scenario, self._memory_that_ran_out(verdict.shortage or ""))
        if not verdict.poisoned:
            devices.release_memory(self.device)
        return verdict

    def _memory_that_ran_out(self, message: str) -> Memory:
        if self.device.type != "cpu" and re.search("CUDA|HIP|BLAS", message):
            return Memory("GPU", *devices.memory_left(self.device))
        # The exception's frames may still hold what the backend took.
        gc.collect()
        return host_memory()


def _require_working_interpreter() -> None:
    """Otherwise every loop in a Triton kernel would be a finding."""
    triton = sys.modules.get("triton")
    if not triton or os.environ.get("TRITON_INTERPRET") != "1":
        return
    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
        raise Unavailable(
            f"Triton {triton.__version__}'s interpreter does not work with NumPy {np.__version__} "
            "(pip install 'numpy<2.4')"
        )


def _load(target: Target, source: object) -> _loading.Loaded:
    spec = target.spec
    try:
        return _loading.load(spec, source, target.installed_first)
    except DoesNotFit as reason:
        raise Unavailable(str(reason)) from None
    except AdapterMistake as mistake:
        raise UsageError(f"{spec}: {mistake}") from None
    except (Exception, SystemExit) as error:
        if devices.is_out_of_memory(error):
            raise
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not _is_loader(frame.filename)
        ]
        details = "".join(traceback.format_list(frames) + traceback.format_exception_only(error))
        raise UsageError(f"{spec} could not be imported:\n{details.rstrip()}") from None


def _is_loader(filename: str) -> bool:
    return filename in (__file__, _loading.__file__) or "importlib" in Path(filename).as_posix()
