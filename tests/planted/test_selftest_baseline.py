"""The fixed grid is a fair opponent: it finds coarse faults, and passes a correct backend."""

import signal

import pytest

from pagefuzz._errors import ToolError
from pagefuzz._selftest.bench import run_baseline
from pagefuzz._selftest.grid import grid
from pagefuzz.scenario._validate import validate

ADAPTER = """
import os, time
from pagefuzz._selftest.planted import by_name

class Adapter(by_name("planted/correct-base")):
    def plan(self, batch):
        super().plan(batch)
        if batch.max_kv_len > 54:
            {mishap}
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return tmp_path_factory.mktemp("answers")


def baseline_of(mishap, tmp_path, answers, timeout=60):
    (tmp_path / "adapter.py").write_text(ADAPTER.format(mishap=mishap))
    return run_baseline(f"{tmp_path}/adapter.py:Adapter", "cpu", answers, timeout)


def test_the_grid_has_a_few_hundred_distinct_valid_cases():
    cases = grid()
    for scenario in cases:
        validate(scenario)
    assert len(set(map(repr, cases))) == len(cases) > 250


def test_it_finds_a_fault_that_moves_many_keys(answers):
    run = run_baseline("planted/table-of-4096-pages", "cpu", answers, 60)
    assert run.failure == "wrong output"
    assert grid()[run.cases - 1].steps[0].rows[0].kv_len > 4096


def test_it_runs_every_case_of_a_backend_that_rounds_differently(answers):
    run = run_baseline("planted/correct-late-scales", "cpu", answers, 60)
    # It takes neither chunks nor right edges.
    layers = [scenario.layers[0] for scenario in grid()]
    taken = [each for each in layers if not each.chunk and each.window_right is None]
    assert (run.cases, run.failure) == (len(taken), None)


@pytest.mark.parametrize(
    ("mishap", "failure"),
    [("raise ValueError('no')", "ValueError: no"), ("os.abort()", "a crash")],
)
def test_it_survives_a_backend_that_stops(tmp_path, monkeypatch, answers, mishap, failure):
    monkeypatch.chdir(tmp_path)
    run = baseline_of(mishap, tmp_path, answers)
    assert run.failure == failure
    assert grid()[run.cases - 1].steps[0].rows[0].kv_len > 54


def test_it_ends_a_hang(tmp_path, answers):
    assert baseline_of("time.sleep(600)", tmp_path, answers, timeout=0.5).failure == "a hang"


def test_a_child_that_is_killed_from_outside_is_no_finding(tmp_path, answers):
    with pytest.raises(ToolError, match="died of SIGKILL"):
        baseline_of(f"os.kill(os.getpid(), {signal.SIGKILL.value})", tmp_path, answers)
