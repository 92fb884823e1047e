"""What `pagefuzz selftest` prints, writes and exits with."""

import json
from dataclasses import replace

import pytest

from pagefuzz._cli import selftest
from pagefuzz._cli.arguments import build_parser
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._selftest.bench import Bench, Inventory
from pagefuzz._selftest.planted._catalog import Threshold, catalog
from pagefuzz._selftest.results import GridRun

# Fails the first padding token that it is given, and the cache check always explains it.
EASY = catalog()["planted/trtllm-16714-write"]


def run(*words):
    return selftest.run(build_parser().parse_args(["selftest", "--device", "cpu", *words]))


def cells(output, name):
    return next(line.split()[1:] for line in output.splitlines() if line.split()[:1] == [name])


@pytest.fixture
def only(monkeypatch):
    """Makes one entry the whole collection, and spares the test the grid."""

    def install(entry):
        monkeypatch.setattr(selftest, "inventory", lambda: Inventory([entry], has_gpu=False))
        monkeypatch.setattr(Bench, "baseline", lambda self, planted: GridRun(cases=1))

    return install


def test_a_found_fault_and_a_skip_are_shown_and_written(tmp_path, capsys):
    path = tmp_path / "new" / "results.json"
    assert run("--only", "trtllm-16714-window", "--time", "600", "--json", str(path)) == Exit.CLEAN
    output, results = capsys.readouterr().out, json.loads(path.read_text())
    seed, search, _, scenarios, *size, threshold, _, baseline = cells(output, "trtllm-16714-window")
    assert (seed, search, threshold, baseline) == ("1", "found", "at", "found")
    assert cells(output, "trtllm-16714-window-flashinfer")[0] == "skipped:"
    assert "found its fault in 1 of 1 search" in output

    (written,) = results["backends"][0]["searches"]
    assert written["scenarios"] == int(scenarios)
    assert list(written["catch"]["size"].values()) == list(map(int, size))
    assert (results["exit"], results["totals"]["found"], results["totals"]["skipped"]) == (0, 1, 1)


def test_a_correct_backend_runs_its_examples_for_each_seed(only, capsys):
    only(catalog()["planted/correct-base"])
    assert run("--examples", "3", "--seed", "4", "--seed", "5") == Exit.CLEAN
    assert "0 alarms in 6 scenarios" in capsys.readouterr().out


def test_a_missed_fault_fails_the_run(only, capsys):
    only(replace(catalog()["planted/correct-base"], family="masks"))
    assert run("--time", "0.1") == Exit.FINDING
    assert cells(capsys.readouterr().out, "correct-base")[1] == "MISSED"


def test_a_wrong_diagnosis_fails_the_run(only, capsys):
    only(replace(EASY, kinds=("wrong_scale",), threshold=Threshold(rows=0)))
    assert run("--time", "600") == Exit.FINDING
    output = capsys.readouterr().out
    assert cells(output, "trtllm-16714-write")[-3:-1] == ["above", "WRONG"]
    assert EASY.summary in output


def test_an_alarm_fails_the_run(only, capsys):
    only(replace(EASY, family=None))
    assert run("--examples", "1000") == Exit.FINDING
    assert cells(capsys.readouterr().out, "trtllm-16714-write")[1] == "ALARM"


def test_a_backend_that_cannot_load_is_an_error_and_no_miss(only, capsys):
    only(replace(EASY, name="planted/absent"))
    assert run() == Exit.ERROR
    assert "no such planted backend" in capsys.readouterr().out


@pytest.mark.parametrize(("cause", "status"), [(KeyboardInterrupt, 130), (ToolError, 2)])
def test_a_run_that_ends_early_still_writes_its_results(only, monkeypatch, tmp_path, cause, status):
    def interrupt(*arguments):
        raise cause

    only(EASY)
    monkeypatch.setattr(Bench, "search", interrupt)
    assert run("--json", str(tmp_path / "results.json")) == status
    assert json.loads((tmp_path / "results.json").read_text())["exit"] == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "grup-of-7"], r"did you mean group-of-7\?"),
        (["--only", "pinned"], "nothing was checked"),
        (["--json", "."], "it is a folder"),
    ],
)
def test_bad_usage_is_named(words, message):
    with pytest.raises(UsageError, match=message):
        run(*words)


def test_cuda_without_a_gpu_is_refused(only):
    only(EASY)
    with pytest.raises(UsageError, match="no CUDA GPU"):
        run("--device", "cuda")
