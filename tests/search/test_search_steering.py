"""The search keeps off the ledger's defects, and says so."""

import pytest
from building import eager, row, scenario
from defective import (
    CROWDED_CRASH,
    CROWDED_ERROR,
    CROWDED_LSE,
    CROWDED_SCALE,
    OVERRUN,
    SHORT_SIGHT,
    calls,
    known,
    search,
)

from pagefuzz._report.text import summary_text
from pagefuzz._triage.known_defects import KnownDefects

CROWDED = known("crowded", "rows > 2", checks=("crash",))
ONE, TWO = eager(row(0, 1, 3, [1])), eager(row(1, 1, 2, [2]), row(2, 1, 2, [3]))


def test_only_the_steps_that_meet_a_defect_are_dropped_and_a_scenario_counts_once():
    tally = {}
    steering = KnownDefects([known("pairs", "rows = 2"), known("windows", "window > 0")], tally)
    assert steering.steer(scenario(ONE)) == scenario(ONE)
    assert not tally
    assert steering.steer(scenario(TWO, ONE, TWO)) == scenario(ONE)
    assert steering.steer(scenario(TWO)) is None
    assert tally == {"pairs": 2}


def test_a_step_that_meets_a_defect_only_once_another_is_dropped_goes_too():
    steering = KnownDefects([known("first", "step = 0", "rows = 2")], {})
    assert steering.steer(scenario(TWO, TWO, ONE)) == scenario(ONE)


def test_a_known_defect_is_never_met_and_does_not_hide_a_second():
    report = search(CROWDED_CRASH, SHORT_SIGHT, ledger=[CROWDED], examples=8)
    (finding,) = report.findings
    assert finding.fixture.failure.diagnosis.kind == "missed_keys"
    assert max(rows for rows, _ in calls()) == 2
    said = f"steered round known defects: crowded: {report.steered['crowded']}"
    assert said in summary_text([report])


def test_a_known_wrong_lse_is_let_pass_and_the_output_beside_it_is_still_judged():
    ledger = [known("crowded", "rows > 2", checks=("lse",))]
    report = search(CROWDED_LSE, ledger=ledger, examples=10)
    assert not report.findings
    assert report.steered["crowded (run, and let pass)"]
    assert 0 < report.lse_calls < report.calls
    (finding,) = search(CROWDED_LSE, CROWDED_SCALE, ledger=ledger, max_findings=1).findings
    assert (finding.fixture.failure.check, finding.fixture.shrunk) == ("output", True)


def overrun_of(elements):
    return [known("overrun", "rows > 0", checks=("guards",), max_overrun=elements)]


def test_a_known_overrun_is_let_pass_up_to_its_reach():
    report = search(OVERRUN, ledger=overrun_of(4), examples=10)
    assert not report.findings
    assert report.steered["overrun (run, and let pass)"] >= report.scenarios == 10
    (finding,) = search(OVERRUN, ledger=overrun_of(2), max_findings=1).findings
    assert finding.fixture.failure.overrun == 3


def test_the_output_beside_a_known_overrun_is_judged_and_shrunk():
    (finding,) = search(OVERRUN, SHORT_SIGHT, ledger=overrun_of(4), max_findings=1).findings
    (alone,) = search(SHORT_SIGHT, max_findings=1).findings
    assert finding.fixture == alone.fixture


@pytest.mark.parametrize(
    ("defect", "entry"),
    [
        (
            OVERRUN.replace("was_watched and", "was_watched and splits != 1 and"),
            {"checks": ("guards",), "max_overrun": 4},
        ),
        ("splits != 1 and os.abort()", {"checks": ("crash",)}),
    ],
    ids=["let pass", "dropped"],
)
def test_a_knob_that_plain_cases_leave_unset_counts_as_its_first_value(defect, entry):
    report = search(defect, ledger=[known("split", "knobs.splits != 1", **entry)], examples=5)
    assert (report.scenarios, report.findings) == (5, [])
    assert report.steered


def test_an_entry_for_another_backend_steers_nothing():
    report = search(ledger=[known("crowded", "rows > 2", backends=("tiled",))], examples=10)
    assert not report.steered
    assert max(rows for rows, _ in calls()) > 2


def test_plain_cases_warm_ups_shrinking_and_the_probe_keep_off_a_defect_too():
    ledger = [known("lonely", "rows = 1", never_run=True)]
    report = search(CROWDED_ERROR, ledger=ledger, compiles_on=["window"], max_findings=1)
    (finding,) = report.findings
    assert finding.fixture.shrunk
    assert min(rows for rows, _ in calls()) == 2


def test_a_ledger_that_covers_everything_is_no_clean_run(monkeypatch):
    monkeypatch.setattr("pagefuzz._search.campaign._GIVE_UP_AFTER_UNCHECKED", 20)
    report = search(ledger=[known("all", "rows > 0")])
    assert report.problem() == "nothing was checked (20 steered round known defects)"
