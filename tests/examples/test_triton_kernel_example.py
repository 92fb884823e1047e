"""The example is run from a copy, under Triton's interpreter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from interpreting import needs_the_interpreter
from sampling import sample

from pagefuzz._cli.main import main
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton_kernel"

pytestmark = needs_the_interpreter


@pytest.fixture(autouse=True)
def copy_of_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "example"))
    monkeypatch.setenv("TRITON_INTERPRET", "1")


def apply_the_patch():
    hunk = Path("bug.patch").read_text().splitlines(keepends=True)[3:]
    fixed, buggy = ("".join(line[1:] for line in hunk if line[0] != other) for other in "+-")
    source = Path("kernel.py").read_text()
    assert fixed in source
    Path("kernel.py").write_text(source.replace(fixed, buggy))


def test_the_fixture_passes_on_the_fixed_kernel():
    assert main(["replay", "--backend", "adapter.py:attention", "--device", "cpu"]) == 0


def test_its_own_test_fails_once_the_bug_is_put_back():
    apply_the_patch()
    command = [sys.executable, "-m", "pytest", "-k", "replay", "--fuzz-device", "cpu"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == pytest.ExitCode.TESTS_FAILED
    assert "adapter.py:attention: wrong output" in finished.stdout


def is_quick(scenario):
    heads = sum(layer.q_heads for layer in scenario.layers)
    return 4 <= heads * sum(len(step.rows) for step in scenario.steps) <= 12 and heads <= 8


def test_the_fixed_kernel_is_right_on_drawn_scenarios():
    with Worker(Target("adapter.py:attention", "cpu")) as worker:
        for scenario in sample(worker.info.supports, 3, keep=is_quick):
            verdict = worker.run(scenario)
            assert verdict.calls
            assert not verdict.failures
