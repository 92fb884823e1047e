import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from defective import calls, search

from pagefuzz._worker import worker
from pagefuzz._worker.compiles import CompileWatch

# The kernel for windows is ready only once the other has run 25 times, however long that takes.
SLOW_TO_BUILD = """\
while window and open("calls").read().count(" 0\\n") < 25:
        __import__("time").sleep(0.02)
    window and print(os.getpid(), file=open("builders", "a"))"""


def test_the_search_goes_on_while_a_kernel_compiles_and_still_tries_that_kernel(monkeypatch):
    monkeypatch.setattr(worker, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(worker, "_COMPILE_SECONDS", 60)
    report = search(SLOW_TO_BUILD, examples=None, time=3, min_scenarios=1, compiles_on=["window"])
    assert not report.findings
    assert report.covered["windows"] > 0
    windows = [bool(window) for _, window in calls()]
    first = windows.index(True)
    assert not any(windows[first + 1 : first + 4])
    background, *later = Path("builders").read_text().split()
    assert later
    assert background not in later


def test_a_build_of_flashinfers_is_announced_even_if_it_fails(monkeypatch):
    events = []

    class JitSpec:
        def build_and_load(self):
            events.append("build")
            raise RuntimeError("ninja failed")

    for compiler in ("triton", "torch._dynamo"):
        monkeypatch.delitem(sys.modules, compiler, raising=False)
    monkeypatch.setitem(sys.modules, "flashinfer.jit.core", SimpleNamespace(JitSpec=JitSpec))
    watch = CompileWatch(events.append)
    with pytest.raises(RuntimeError, match="ninja failed"):
        JitSpec().build_and_load()
    assert events == [True, "build", False]
    assert watch.take_seconds() > 0
