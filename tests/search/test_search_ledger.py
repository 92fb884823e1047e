"""The ledger excuses its own defects and nothing else, and only while they are there."""

from pathlib import Path

import pytest
from building import eager, layer, pool, row, scenario
from defective import (
    CROWDED_CRASH,
    CROWDED_ERROR,
    CROWDED_LSE,
    CROWDED_SCALE,
    OVERRUN,
    PACKED_PAGES,
    SHORT_SIGHT,
    SPEC,
    WIDE_WINDOW,
    WINDOW_ERROR,
    batch,
    calls,
    known,
    search,
    write_adapter,
)

from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.signature import UNDIAGNOSED
from pagefuzz._verdict import Failure
from pagefuzz._worker.messages import Target
from pagefuzz._worker.worker import Worker

ONE, TWO = eager(row(0, 1, 3, [1])), eager(row(1, 1, 2, [2]), row(2, 1, 2, [3]))


def windows():
    return [known("windows", "window > 0", case=batch(1, kv_len=20, window=5))]


def kind(finding):
    diagnosis = finding.fixture.failure.diagnosis
    return diagnosis and diagnosis.kind


@pytest.fixture
def worker():
    write_adapter()
    with Worker(Target(SPEC, "cpu")) as worker:
        yield worker


def test_only_the_steps_that_meet_a_hang_are_dropped_and_a_scenario_counts_once(worker):
    entries = known("pairs", "rows = 2", checks=("hang",)), known("wrong", "rows > 0")
    defects = KnownDefects(worker, Ledger(defects=entries))
    assert defects.without_unsafe_steps(scenario(ONE)) == scenario(ONE)
    assert not defects.avoided
    assert defects.without_unsafe_steps(scenario(TWO, ONE, TWO)) == scenario(ONE)
    assert defects.without_unsafe_steps(scenario(TWO)) is None
    assert defects.avoided == {"pairs": 2}


def test_a_step_that_meets_a_hang_only_once_another_is_dropped_goes_too(worker):
    entry = known("first", "step = 0", "rows = 2", checks=("hang",))
    defects = KnownDefects(worker, Ledger(defects=(entry,)))
    assert defects.without_unsafe_steps(scenario(TWO, TWO, ONE)) == scenario(ONE)


def test_a_crash_is_avoided_only_where_a_restart_is_slow():
    entry = known("crowded", "rows > 2", checks=("crash",))
    assert [entry.is_unsafe_on(device) for device in ("cpu", "cuda")] == [False, True]


def test_a_known_crash_is_confirmed_in_a_fresh_process():
    write_adapter("rows > 2 and not hasattr(os, 'has_run') and os.abort()", "os.has_run = True")
    crash = Failure(check="crash", message="the process died of SIGABRT")
    entry = known("crowded", "rows > 2", checks=("crash",), failure=crash)
    with Worker(Target(SPEC, "cpu")) as worker:
        assert not worker.run(batch(1)).failures
        assert KnownDefects(worker, Ledger(defects=(entry,))).signature(entry).symptoms


def test_the_steps_of_a_known_wrong_answer_run_and_it_is_excused():
    report = search(WIDE_WINDOW, ledger=windows(), examples=30)
    assert not report.findings
    assert not report.avoided
    assert report.excused["windows"] > 3
    assert not list(Path().glob("regressions/*"))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("scale *= 1 + bool(window and rows > 1)", "wrong_scale"),
        ("v_cache = v_cache + 0.5 * bool(window and kv_lens.max() > 30)", None),
    ],
    ids=["diagnosed", "undiagnosed"],
)
def test_another_wrong_answer_inside_the_condition_is_a_finding(other, expected):
    (finding,) = search(WIDE_WINDOW, other, ledger=windows(), exitfirst=True).findings
    assert "a window" in finding.fixture.needs
    assert kind(finding) == expected
    assert f"(saw_masked_keys), but shows as {expected or UNDIAGNOSED}" in finding.advice


def test_a_plain_case_inside_the_condition_gets_its_convention_and_the_entry_as_advice():
    defect = "scale, window = (scale, 2) if rows > 2 else (1.0, window)"
    (finding,) = search(defect, ledger=[known("wide", "rows > 0")], exitfirst=True).findings
    convention, entry = finding.advice.splitlines()
    assert "It fails the plainest case" in convention
    assert "the ledger's wide" in entry


def test_a_defect_that_follows_a_known_one_in_its_scenario_is_a_finding():
    # It needs an earlier call with a window, which the ledger excuses.
    after = (
        "scale *= 1 + (not window and getattr(attention, 'last', 0)); attention.last = bool(window)"
    )
    (finding,) = search(WIDE_WINDOW, after, ledger=windows(), exitfirst=True).findings
    assert kind(finding) != "saw_masked_keys"


def test_another_error_inside_the_condition_is_a_finding():
    ledger = [known("any", "rows > 0", checks=("error",), case=batch(3, kv_len=30))]
    report = search(CROWDED_ERROR, WINDOW_ERROR, ledger=ledger)
    (finding,) = report.findings
    assert finding.fixture.failure.message == "AssertionError: no tile for the window"
    assert report.excused["any"]


def test_a_known_crash_does_not_hide_a_second_defect():
    ledger = [known("crowded", "rows > 2", checks=("crash",))]
    report = search(CROWDED_CRASH, SHORT_SIGHT, ledger=ledger, examples=12)
    assert list(map(kind, report.findings)) == ["missed_keys"]
    assert report.excused["crowded"]


def test_an_entry_whose_fixture_passes_excuses_nothing():
    late = "window = window and window + int(kv_lens.max() > 30)"
    report = search(late, ledger=windows(), exitfirst=True)
    assert list(map(kind, report.findings)) == ["saw_masked_keys"]
    assert any("windows excuses nothing" in note for note in report.notes)


@pytest.mark.parametrize(("defects", "is_avoided"), [([CROWDED_SCALE], True), ([], False)])
def test_a_never_run_entry_expires_with_its_canary(defects, is_avoided):
    canary = known("canary").fixtures[0]
    entry = known("crowded", "rows > 2", never_run=True, canary=canary, fixtures=())
    assert not search(*defects, ledger=[entry], examples=30).findings
    assert (max(rows for rows, _ in calls()) == 3) == is_avoided


def padded(pages=3, heads=1, keys=3):
    layers = [layer(q_heads=max(2, heads), kv_heads=heads, head_dim=32)]
    pools = [pool(page_size=256, pages=pages, storage="padded")]
    return scenario(eager(row(0, 1, keys, [1])), layers=layers, pools=pools)


@pytest.mark.parametrize(
    "large", [padded(pages=2**10), padded(pages=2, heads=256, keys=200)], ids=["pool", "heads"]
)
def test_a_known_defect_is_recognised_in_a_case_too_large_to_diagnose(large):
    write_adapter(PACKED_PAGES)
    adapter = Path(SPEC.partition(":")[0])
    adapter.write_text(adapter.read_text().replace("    max_pool_tokens=2048,\n", ""))
    entry = known("packed", "storage = padded", case=padded())
    with Worker(Target(SPEC, "cpu")) as worker:
        wrong = worker.run(large, True).failures[0]
        assert (wrong.check, wrong.diagnosis) == ("output", None)
        defects = KnownDefects(worker, Ledger(defects=(entry,)))
        assert defects.excuses(large, [wrong], worker.info.supports)[wrong].name == "packed"


def test_a_never_run_entry_holds_on_a_backend_that_does_not_take_its_canary():
    canary = known("canary", case=batch(5)).fixtures[0]
    entry = known("crowded", "rows > 2", never_run=True, canary=canary, fixtures=())
    assert not search(ledger=[entry], examples=30).findings
    assert max(rows for rows, _ in calls()) == 2


def test_a_known_wrong_lse_is_excused_and_the_output_beside_it_is_still_judged():
    ledger = [known("crowded", "rows > 2", checks=("lse",))]
    report = search(CROWDED_LSE, ledger=ledger, examples=10)
    assert not report.findings
    assert 0 < report.lse_calls < report.calls
    (finding,) = search(CROWDED_LSE, CROWDED_SCALE, ledger=ledger, exitfirst=True).findings
    assert (finding.fixture.failure.check, finding.fixture.shrunk) == ("output", True)


def overrun_of(elements, *when):
    return [known("overrun", *when, checks=("guards",), max_overrun=elements, case=batch(1))]


def test_a_known_overrun_is_excused_up_to_its_reach():
    report = search(OVERRUN, ledger=overrun_of(4), examples=10)
    assert not report.findings
    assert report.excused["overrun"] >= report.scenarios == 10
    (finding,) = search(OVERRUN, ledger=overrun_of(2), exitfirst=True).findings
    assert finding.fixture.failure.overrun == 3


def test_the_output_beside_a_known_overrun_is_judged_and_shrunk():
    (finding,) = search(OVERRUN, SHORT_SIGHT, ledger=overrun_of(4), exitfirst=True).findings
    (alone,) = search(SHORT_SIGHT, exitfirst=True).findings
    assert finding.fixture == alone.fixture


def test_a_knob_that_plain_cases_leave_unset_counts_as_its_first_value():
    entry = known("split", "knobs.splits != 1", checks=("crash",))
    report = search("splits != 1 and os.abort()", ledger=[entry], examples=5)
    assert (report.scenarios, report.findings) == (5, [])


def test_an_entry_for_another_backend_excuses_nothing():
    ledger = [known("crowded", "rows > 2", backends=("tiled",))]
    assert search(CROWDED_SCALE, ledger=ledger, exitfirst=True).findings


def test_plain_cases_warm_ups_shrinking_and_the_probe_keep_off_a_never_run_entry():
    ledger = [known("lonely", "rows = 1", never_run=True)]
    report = search(CROWDED_ERROR, ledger=ledger, compiles_on=["window"], exitfirst=True)
    (finding,) = report.findings
    assert finding.fixture.shrunk
    assert min(rows for rows, _ in calls()) == 2


@pytest.mark.parametrize("fields", [{"never_run": True}, {}], ids=["avoided", "excused"])
def test_a_ledger_that_covers_everything_is_no_clean_run(fields, monkeypatch):
    monkeypatch.setattr("pagefuzz._search.search._GIVE_UP_AFTER_UNCHECKED", 5)
    entry = known("all", "rows > 0", checks=("error",), **fields)
    assert search("assert False, 'no'", ledger=[entry]).problem()
