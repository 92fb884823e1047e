"""Scripts judge an adapter by the harness's rules, and tell it what the harness tells it."""

import pytest
from building import eager, row
from msgspec.structs import replace
from scripting import (
    ADAPTERS,
    FUNCTION,
    GRAPHS,
    ONE_CALL,
    STEPS,
    assert_fails_until_fixed,
    writer_for,
)

from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._repro.proof import run_script, shown_by
from pagefuzz._verdict import Failure
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker


@pytest.mark.parametrize(
    ("name", "case"), [("two_outputs", ONE_CALL), ("SpareOut", ONE_CALL), ("SpareOut", GRAPHS)]
)
def test_out_is_judged_whatever_is_returned(name, case, monkeypatch):
    monkeypatch.setenv("DEFECT", "wrong out")
    writer = writer_for(f"{ADAPTERS}:{name}", case)
    assert writer.failure.origin == "out"
    assert_fails_until_fixed(writer, monkeypatch)


@pytest.mark.parametrize("case", [ONE_CALL, STEPS])
def test_an_adapter_may_clear_the_tail_and_no_more(case, monkeypatch):
    monkeypatch.setenv("DEFECT", "clears a token")
    writer = writer_for(f"{ADAPTERS}:ClearsTail", case)
    assert writer.failure.check == "cache"
    assert_fails_until_fixed(writer, monkeypatch)


def test_a_batch_says_which_requests_came_and_left(monkeypatch):
    monkeypatch.setenv("DEFECT", "never leave")
    case = replace(GRAPHS, steps=(*GRAPHS.steps, eager(row(8, 1, 1, [3], [2]))))
    assert_fails_until_fixed(writer_for(f"{ADAPTERS}:Follower", case), monkeypatch)


@pytest.mark.parametrize("case", [ONE_CALL, GRAPHS])
@pytest.mark.parametrize("check", ["output", "cache", "guards"])
def test_an_adapter_that_owns_its_caches(check, case, monkeypatch):
    monkeypatch.setenv("DEFECT", check)
    writer = writer_for(f"{ADAPTERS}:Owner", case)
    assert writer.failure.check == check
    assert_fails_until_fixed(writer, monkeypatch)


def failure_in_a_worker():
    with Worker(Target(FUNCTION, "cpu"), 600) as worker:
        (failure,) = worker.run(ONE_CALL).failures
    return failure


def test_running_out_of_memory(monkeypatch):
    monkeypatch.setenv("DEFECT", "memory")
    failure = failure_in_a_worker()
    assert "out of memory" in failure.message
    assert_fails_until_fixed(writer_for(FUNCTION, ONE_CALL, failure), monkeypatch)


def test_being_killed(monkeypatch):
    monkeypatch.setenv("DEFECT", "killed")
    message = "the process died of SIGKILL, with 5.0 of 8.0 GiB of host memory free"
    failure = Failure(check="crash", message=message)
    script = writer_for(FUNCTION, ONE_CALL, failure).script(ATTEMPTS[0])
    assert shown_by(run_script(script, 600), failure) == "the process died of SIGKILL"
