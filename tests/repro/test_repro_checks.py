"""A script fails while the library has the defect, and the same text passes once it has not."""

import pytest
from building import eager, layer, pool, row, scenario
from fake_library import kernels
from msgspec.structs import replace
from scripting import (
    CLASS,
    FUNCTION,
    GRAPHS,
    LONG,
    ONE_CALL,
    STEPS,
    assert_fails_until_fixed,
    execute,
    failure_of,
    writer_for,
)

from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._repro.proof import run_script, shown_by
from pagefuzz._store.fixture import Recurrence
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.scenario import Data

SHORTEST, EXACT = ATTEMPTS[0], ATTEMPTS[-1]
KINDS = {
    "function, one call": (FUNCTION, ONE_CALL),
    "function, steps": (FUNCTION, STEPS),
    "class, one call": (CLASS, ONE_CALL),
    "class, graphs": (CLASS, GRAPHS),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check", ["output", "lse", "cache", "inputs", "guards"])
def test_each_check(check, kind, monkeypatch):
    monkeypatch.setenv("DEFECT", check)
    writer = writer_for(*KINDS[kind])
    assert writer.failure.check == check
    assert_fails_until_fixed(writer, monkeypatch)


def test_a_write_past_a_tensor_of_its_own(monkeypatch):
    monkeypatch.setattr("pagefuzz._harness.drive._WATCHED_DEVICES", ("cpu",))
    monkeypatch.setenv("DEFECT", "overrun")
    assert_fails_until_fixed(writer_for(FUNCTION, STEPS), monkeypatch)


@pytest.mark.parametrize("case", [ONE_CALL, STEPS])
def test_an_exception(case, monkeypatch):
    monkeypatch.setenv("DEFECT", "error")
    script = assert_fails_until_fixed(writer_for(FUNCTION, case), monkeypatch)
    assert "reference" not in script.text


@pytest.mark.parametrize(
    ("failure", "case"),
    [
        (Failure(check="crash", message="the process died of SIGABRT"), ONE_CALL),
        (Failure(check="hang", message="no answer within 0.5 s"), STEPS),
    ],
)
def test_a_fatal_failure(failure, case, monkeypatch):
    monkeypatch.setenv("DEFECT", failure.check)
    script = writer_for(FUNCTION, case, failure, timeout=0.5).script(SHORTEST)
    assert shown_by(run_script(script, 600), failure)
    monkeypatch.delenv("DEFECT")
    assert execute(writer_for(FUNCTION, case, failure, timeout=600).script(SHORTEST)).status == 0


def test_one_key_in_thousands_needs_only_a_short_script(monkeypatch):
    monkeypatch.setenv("DEFECT", "key 4096")
    writer = writer_for(FUNCTION, LONG)
    script = assert_fails_until_fixed(writer, monkeypatch)
    assert script.text.count("\n") < 100
    assert "kv_lens=[4097], page_tables=[[[*range(1, 258)]]]" in script.text


def test_the_diagnosed_key_is_aimed_at_even_if_the_fixture_barely_weighs_it(monkeypatch):
    monkeypatch.setenv("DEFECT", "key 4096")
    lost = Diagnosis(kind="missed_keys", text="lost", page=257, slot=0)
    failure = Failure(check="output", message="", step=0, layer=0, row=0, head=1, diagnosis=lost)
    case = replace(LONG, layers=(layer(head_dim=8),), data=Data(queries="plain"))
    undiagnosed = writer_for(FUNCTION, case, replace(failure, diagnosis=None))
    assert execute(undiagnosed.script(SHORTEST)).status == 0
    assert_fails_until_fixed(writer_for(FUNCTION, case, failure), monkeypatch)


def test_a_strided_cache_keeps_its_strides(monkeypatch):
    monkeypatch.setenv("DEFECT", "strides")
    case = replace(ONE_CALL, layers=(layer(kv_heads=2),), pools=(pool(layout="HND"),))
    assert_fails_until_fixed(writer_for(FUNCTION, case), monkeypatch)


def test_a_defect_that_only_a_graph_shows(monkeypatch):
    monkeypatch.setenv("DEFECT", "stale lengths")
    assert_fails_until_fixed(writer_for(CLASS, GRAPHS), monkeypatch)


def test_exact_tensors_show_what_generated_ones_miss(monkeypatch):
    monkeypatch.setenv("DEFECT", "exact")
    writer = writer_for(FUNCTION, replace(STEPS, data=Data(queries="plain")))
    assert execute(writer.script(SHORTEST)).status == 0
    assert_fails_until_fixed(writer, monkeypatch, EXACT)


def test_earlier_scenarios_run_first(monkeypatch):
    monkeypatch.setenv("DEFECT", "history")
    earlier = scenario(eager(row(0, 1, 2, [1])), layers=[layer(q_heads=3)])
    monkeypatch.setattr(kernels, "head_counts", {3})
    failure = failure_of(FUNCTION, ONE_CALL)
    kernels.head_counts.clear()
    assert execute(writer_for(FUNCTION, ONE_CALL, failure).script(SHORTEST)).status == 0
    assert_fails_until_fixed(
        writer_for(FUNCTION, ONE_CALL, failure, preceded_by=(earlier,)), monkeypatch
    )


def test_an_intermittent_case_is_repeated(monkeypatch):
    monkeypatch.setenv("DEFECT", "intermittent")
    failure, rate = Failure(check="output", message="wrong"), Recurrence(failed=1, runs=9)
    writer = writer_for(FUNCTION, ONE_CALL, failure, intermittent=rate, runs=9)
    assert_fails_until_fixed(writer, monkeypatch)


@pytest.mark.parametrize("check", ["output", "cache", "guards"])
def test_a_host_that_runs_ahead_is_checked_at_the_end(check, monkeypatch):
    """The script is for a GPU, and is run on the CPU with its waits counted."""
    events = []
    monkeypatch.setattr("torch.cuda._sleep", lambda cycles: events.append("delay"))
    monkeypatch.setattr("torch.cuda.synchronize", lambda: events.append("wait"))
    monkeypatch.setenv("DEFECT", check)
    case = replace(STEPS, overlap=True, shared_buffers=True)
    writer = writer_for(CLASS, case, device="cuda")
    script = writer.script(SHORTEST)
    script.text = script.text.replace("torch.device('cuda')", "torch.device('cpu')")
    assert shown_by(execute(script), writer.failure)
    assert events == ["delay", "delay", "wait"]
    monkeypatch.delenv("DEFECT")
    assert execute(script).output == ""
