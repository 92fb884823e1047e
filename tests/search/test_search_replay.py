"""What a replay means, given the ledger."""

from pathlib import Path

import pytest
from defective import CROWDED_CRASH, CROWDED_SCALE, SPEC, batch, calls, known, write_adapter
from msgspec.structs import replace

from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._verdict import Diagnosis, Failure, Verdict
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker


def entry(id, *when, **fields):
    return id, when, fields


def replayed(defects, own, name="crowded.json", case=(3,), others=(), failure=None, **adapter):
    """`case` has the rows of each scenario; all but the last are its history."""
    write_adapter(*defects, **adapter)
    *earlier, last = map(batch, case)
    fixture = Fixture(
        format=1, backend=SPEC, scenario=last, preceded_by=tuple(earlier), failure=failure
    )
    entries = [known(id, *when, **fields) for id, when, fields in (own, *others)]
    ledger = Ledger(defects=tuple(entries))
    with Worker(Target(SPEC, "cpu")) as worker:
        return replay(worker, fixture, Path(name), ledger)


@pytest.mark.parametrize(
    ("defects", "fields", "outcome"),
    [
        ([CROWDED_SCALE], {}, Outcome.KNOWN),
        ([], {}, Outcome.UNEXPECTEDLY_PASSED),
        ([], {"intermittent": True}, Outcome.UNEXPECTEDLY_PASSED),
        ([CROWDED_CRASH], {}, Outcome.FAILED),
        ([CROWDED_SCALE], {"checks": ("lse",)}, Outcome.FAILED),
        ([CROWDED_SCALE], {"architectures": ("sm90",)}, Outcome.FAILED),
        ([], {"architectures": ("sm90",)}, Outcome.PASSED),
    ],
)
def test_an_entrys_own_fixture_must_fail_as_the_entry_says(defects, fields, outcome):
    assert replayed(defects, entry("crowded", "rows > 2", **fields)).outcome is outcome


@pytest.mark.parametrize(
    ("defects", "when", "outcome"),
    [
        ([CROWDED_SCALE], "rows > 2", Outcome.KNOWN),
        ([], "rows > 2", Outcome.PASSED),
        ([CROWDED_SCALE], "rows > 3", Outcome.FAILED),
    ],
)
def test_another_fixture_may_fail_only_if_it_meets_the_condition(defects, when, outcome):
    assert replayed(defects, entry("crowded", when), "other.json").outcome is outcome


def test_another_defect_inside_the_condition_fails():
    other = "scale *= 1 + (rows == 3); kv_lens = kv_lens - int(rows == 4)"
    result = replayed([other], entry("crowded", "rows > 2"), "other.json", case=(4,))
    assert (result.outcome, result.failure.check) == (Outcome.FAILED, "output")
    assert replayed([other], entry("crowded", "rows > 2"), "other.json").outcome is Outcome.KNOWN


@pytest.mark.parametrize(
    ("kind", "outcome"), [("wrong_scale", Outcome.KNOWN), ("missed_keys", Outcome.FAILED)]
)
def test_an_entrys_own_fixture_must_fail_as_it_records(kind, outcome):
    record = Failure(check="output", message="", diagnosis=Diagnosis(kind=kind, text=""))
    own = entry("crowded", "rows > 2", failure=record)
    assert replayed([CROWDED_SCALE], own, failure=record).outcome is outcome


def test_an_entrys_fixture_may_fail_as_another_of_its_fixtures_records():
    record = Failure(check="output", message="", diagnosis=Diagnosis(kind="missed_keys", text=""))
    write_adapter(CROWDED_SCALE)
    first, second = known("crowded", "rows > 2", failure=record), known("other", case=batch(4))
    both = replace(first, fixtures=first.fixtures + second.fixtures)
    path = Path(first.fixtures[0])
    with Worker(Target(SPEC, "cpu")) as worker:
        result = replay(worker, load_fixture(path), path, Ledger(defects=(both,)))
    assert result.outcome is Outcome.KNOWN


def test_a_fixture_that_runs_out_of_memory_does_not_pass(monkeypatch):
    shortage = Verdict(out_of_memory=True, shortage="no room")
    monkeypatch.setattr(Worker, "run", lambda *arguments, **named: shortage)
    assert replayed([], entry("crowded", "rows > 2"), "other.json").outcome is Outcome.UNJUDGED


def test_another_known_failure_does_not_hide_that_the_fixtures_own_is_fixed():
    fixed, other = entry("crowded", "rows > 2", checks=("crash",)), entry("scale", "rows > 2")
    result = replayed([CROWDED_SCALE], fixed, others=[other])
    assert result.outcome is Outcome.UNEXPECTEDLY_PASSED
    assert "if crowded is fixed" in result.detail


@pytest.mark.parametrize("case", [(3,), (3, 1)])
def test_what_meets_a_never_run_entry_is_skipped_unrun(case):
    result = replayed([], entry("crowded", "rows > 2", never_run=True), case=case)
    assert result.outcome is Outcome.SKIPPED
    assert "never to run crowded" in result.detail
    assert not Path("calls").exists()


def test_a_never_run_entry_lets_the_rest_run_and_no_warm_up_meets_it():
    result = replayed([], entry("lonely", "rows = 1", never_run=True), compiles_on=["dtype"])
    assert result.outcome is Outcome.PASSED
    assert {rows for rows, _ in calls()} == {3}


@pytest.mark.parametrize(
    ("listing", "hint"),
    [
        (entry("crowded", "rows > 2", backends=("kernel:attention",)), "only for kernel:attention"),
        (entry("crowded", "rows > 3"), "it does not meet the `when` of crowded"),
    ],
)
def test_an_entry_that_misses_its_own_fixture_is_pointed_out(listing, hint):
    assert hint in replayed([CROWDED_SCALE], listing).detail


def test_a_sound_entry_gets_no_remark():
    sound = entry("crowded", "rows > 2", "knobs.splits = 0")
    assert replayed([CROWDED_SCALE], sound).detail == "crowded: a known defect"
