"""Notices when a kernel is being built, which is neither search nor a hang."""

import sys
import time
from collections.abc import Callable
from functools import partial, wraps
from typing import Any


class CompileWatch:
    def __init__(self, on_change: Callable[[bool], None]) -> None:
        """Watches the compilers that are imported by now."""
        self._on_change = on_change
        self._busy: set[str] = set()
        self._started = self._seconds = 0.0
        if triton := sys.modules.get("triton"):
            hooks = triton.knobs.runtime
            hooks.jit_cache_hook = hooks.jit_cache_hook or partial(self._start, "triton")
            # Its launcher is built later than the kernel, just before both are loaded.
            hooks.kernel_load_end_hook.add(partial(self._end, "triton"))
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.on_compile_start(partial(self._start, "torch"))
            dynamo.on_compile_end(partial(self._end, "torch"))
        if jit := sys.modules.get("flashinfer.jit.core"):
            # It has no hook. This call also waits for any other process that builds the module.
            jit.JitSpec.build_and_load = self._watched("flashinfer", jit.JitSpec.build_and_load)
        if cute := sys.modules.get("cutlass.cute"):
            compiler = type(cute.compile)
            compiler.__call__ = self._watched("cute", compiler.__call__)
        if ninja := sys.modules.get("sglang.kernels.jit.utils.compile.ninja"):
            vars(ninja)["build"] = self._watched("sglang", ninja.build)

    def take_seconds(self) -> float:
        """Since the last call. A compile that raised never says that it ended."""
        self._busy.clear()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _watched(self, compiler: str, build: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(build)
        def watched(*arguments: Any, **named: Any) -> Any:
            self._start(compiler)
            try:
                return build(*arguments, **named)
            finally:
                self._end(compiler)

        return watched

    def _start(self, compiler: str, *details: object, **named: object) -> None:
        if not self._busy:
            self._started = time.monotonic()
            self._on_change(True)
        self._busy.add(compiler)

    def _end(self, compiler: str, *details: object) -> None:
        if self._busy == {compiler}:
            self._seconds += time.monotonic() - self._started
            self._on_change(False)
        self._busy.discard(compiler)
