"""`pagefuzz repro` saves a script only once it has seen it fail in the same way."""

import msgspec
import pytest
from scripting import ADAPTERS, FUNCTION, ONE_CALL

from pagefuzz._cli import repro
from pagefuzz._cli.main import main
from pagefuzz._repro.order import Script
from pagefuzz._repro.proof import Ending, shown_by
from pagefuzz._store.fixture import Fixture
from pagefuzz._verdict import Failure

COMMAND = ["repro", "my case.json", "--backend", FUNCTION, "--device", "cpu"]


@pytest.fixture(autouse=True)
def fixture_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEFECT", "output")
    fixture = Fixture(format=1, backend=FUNCTION, scenario=ONE_CALL)
    (tmp_path / "my case.json").write_bytes(msgspec.json.encode(fixture))


def offer(monkeypatch, *texts):
    scripts = [Script(text=text, data="", copied_files=[], python_path=[]) for text in texts]
    monkeypatch.setattr(repro, "call", lambda *arguments: scripts)


def test_it_writes_a_proven_script(tmp_path, capsys):
    assert main(COMMAND) == 0
    printed = capsys.readouterr().out
    assert "FAILED output: row 1" in printed
    assert f"PYTHONPATH={ADAPTERS.parent} python repro_my_case.py" in printed
    assert "def attention(q, k_cache" in (tmp_path / "repro_my_case.py").read_text()


def test_it_takes_the_first_script_that_fails_in_the_same_way(tmp_path, monkeypatch):
    right = "raise SystemExit('FAILED output: x')"
    offer(monkeypatch, "pass", "raise SystemExit('FAILED cache: x')", right, right + " ")
    assert main([*COMMAND, "--output", "a/b.py"]) == 0
    assert (tmp_path / "a/b.py").read_text() == right


def test_a_script_that_needs_pagefuzz_proves_nothing(tmp_path, monkeypatch, capsys):
    offer(monkeypatch, "import pagefuzz; raise SystemExit('FAILED output: x')")
    assert main(COMMAND) == 2
    assert "no script was written" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.py"))


def test_a_different_file_is_not_overwritten(tmp_path, monkeypatch, capsys):
    offer(monkeypatch, "raise SystemExit('FAILED output: x')")
    (tmp_path / "repro_my_case.py").write_text("edited")
    assert main(COMMAND) == 2
    assert "exists and differs" in capsys.readouterr().err
    assert (tmp_path / "repro_my_case.py").read_text() == "edited"


def test_a_fixture_that_passes_gives_no_script(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("DEFECT")
    assert main(COMMAND) == 2
    assert "passed, so there is no failure to show" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.py"))


def test_code_that_only_the_fixture_names_is_not_run(capsys):
    assert main(["repro", "my case.json"]) == 2
    assert "If you trust that code, run: pagefuzz repro" in capsys.readouterr().err


ERROR = Failure(check="error", message="KeyError: bad size 3", origin="KeyError in a.py:launch")
CRASH = Failure(check="crash", message="the process died of SIGSEGV")
FAULT = Failure(check="crash", message="CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize(
    ("failure", "status", "output", "is_same"),
    [
        (ERROR, 1, 'File "a.py", line 1, in launch\nKeyError: bad size 4', True),
        (ERROR, 1, 'File "a.py", line 1, in prepare\nKeyError: bad size 3', False),
        (ERROR, 1, 'File "a.py", line 1, in launch\nKeyError: no table', False),
        (ERROR, 1, 'File "a.py", line 1, in launch\nNameError: bad size 3', False),
        (CRASH, -11, "", True),
        (CRASH, -9, "", False),
        (FAULT, 1, "RuntimeError: failed: an illegal memory access was encountered", True),
        (FAULT, 1, "RuntimeError: CUDA error: out of memory", False),
        (Failure(check="hang", message=""), None, "", False),
        (Failure(check="output", message=""), 0, "FAILED output: printed", False),
    ],
)
def test_what_counts_as_the_same_failure(failure, status, output, is_same):
    assert bool(shown_by(Ending(status, output), failure)) == is_same


def test_an_error_from_a_cpp_frame_is_recognised():
    function = "merge(ffi::View, ffi::View)::<lambda()>"
    failure = Failure(
        check="error",
        message="RuntimeError: launch failed",
        origin=f"RuntimeError in merge.cu:{function}",
    )
    output = '  File "csrc/merge.cu", line 95, in {}\nRuntimeError: launch failed\n'
    assert shown_by(Ending(1, output.format(function)), failure) == "RuntimeError: launch failed"
    assert not shown_by(Ending(1, output.format("split(ffi::View)::<lambda()>")), failure)
