"""One defect is one finding, and the search goes on to the next."""

from pathlib import Path

import pytest
from building import eager, row, scenario
from defective import (
    CROWDED_CRASH,
    CROWDED_ERROR,
    CROWDED_SCALE,
    LAST_KEY_LOST,
    SHORT_SIGHT,
    THIRD_PAGE,
    WIDE_WINDOW,
    WINDOW_ERROR,
    saved,
    search,
)

from pagefuzz import Supports
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import SHIPPED
from pagefuzz._triage.duplicates import condition_of
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._verdict import Failure


def failures(report):
    return [finding.fixture.failure for finding in report.findings]


def test_two_wrong_answers_are_two_findings_however_often_each_is_met():
    report = search(SHORT_SIGHT, CROWDED_SCALE, examples=26)
    conditions = {f.fixture.failure.diagnosis.kind: f.condition[0] for f in report.findings}
    assert conditions == {"missed_keys": "max_kv_len >= 41", "wrong_scale": "rows >= 3"}
    assert len(report.findings) == 2
    # So many that some were shrunk again, in case they were another defect.
    assert max(finding.duplicates for finding in report.findings) > 3
    assert saved() == sorted(finding.path for finding in report.findings)
    assert report.scenarios == 26


def test_three_faults_are_three_findings_though_one_condition_holds_another():
    report = search(WIDE_WINDOW, LAST_KEY_LOST, THIRD_PAGE, examples=60)
    assert sorted(f.fixture.needs for f in report.findings) == [(), (), ("a window",)]
    kinds = {f.condition[0]: f.fixture.failure.diagnosis.kind for f in report.findings}
    # That row has a third page too. Both faults at once give its pages the weights 1, 2, 0, 1...
    assert kinds.pop("max_kv_len >= 129") in ("missed_keys", "wrong_merge")
    assert kinds == {"window > 0": "saw_masked_keys", "max_kv_len >= 3": "read_foreign_slots"}


def test_a_fault_with_unlike_smallest_cases_is_one_finding():
    # Its threshold is a product, so more heads need fewer queries.
    report = search("scale *= 1 + (q_indptr.diff().max() * q.shape[1] > 6)", examples=40)
    assert [failure.diagnosis.kind for failure in failures(report)] == ["wrong_scale"]


def test_values_that_pass_through_a_narrower_dtype_are_found():
    (finding,) = search("v_cache = v_cache.bfloat16().to(q.dtype)", exitfirst=True).findings
    assert finding.fixture.scenario.dtype == "float16"
    assert "keys and values that use every bit of the dtype" in finding.fixture.needs


def test_two_errors_of_one_type_in_one_function_are_two_findings_and_no_limit():
    report = search(CROWDED_ERROR, WINDOW_ERROR)
    assert sorted(failure.message for failure in failures(report)) == [
        "AssertionError: no room for 3 rows",
        "AssertionError: no tile for the window",
    ]
    assert [finding.advice for finding in report.findings] == [None, None]
    assert not report.notes


def test_a_write_that_saturates_neither_keys_nor_values_is_one_finding():
    store, supports = FindingStore(Path(), []), Supports(cache_dtypes=["float8_e4m3fn"])
    for name in ("sglang-fa3-cache-f12a35c4.json", "sglang-fa3-cache-ffcbfe94.json"):
        fixture = load_fixture(SHIPPED / name)
        store.add(Finding(path=name, fixture=fixture, condition=condition_of(fixture, supports)))
    assert len(store.findings) == 1


@pytest.mark.parametrize("order", [[1, 2, 3], [3, 2, 1]])
def test_overruns_of_one_tensor_are_one_finding_whatever_each_needs(order):
    def overrun(q_len):
        origin = "its own 3-D float16 tensor" if q_len == 3 else "its own 2-D float32 tensor"
        failure = Failure(check="guards", message="", origin=origin)
        case = scenario(eager(row(0, q_len, q_len, [1])))
        fixture = Fixture(format=1, backend="x", failure=failure, shrunk=True, scenario=case)
        return Finding(path=f"{q_len}.json", fixture=fixture, condition=(f"tokens = {q_len}",))

    store = FindingStore(Path(), [])
    for q_len in order:
        store.add(overrun(q_len))
    assert {f.path: f.duplicates for f in store.findings} == {"1.json": 1, "3.json": 0}


def test_the_search_outlives_a_crash_and_finds_another_defect():
    report = search(CROWDED_CRASH, WINDOW_ERROR)
    assert sorted(failure.check for failure in failures(report)) == ["crash", "error"]
    assert report.scenarios == 40


def test_the_search_stops_at_the_most_findings_asked_for():
    report = search(CROWDED_ERROR, WINDOW_ERROR, exitfirst=True)
    assert len(report.findings) == len(saved()) == 1
    assert report.scenarios < 40


def test_a_second_run_reports_the_same_file_and_leaves_it_as_it_is():
    (first,) = search(CROWDED_CRASH, exitfirst=True).findings
    annotated = Path(first.path).read_text() + "\n"
    Path(first.path).write_text(annotated)
    (second,) = search(CROWDED_CRASH, exitfirst=True).findings
    assert saved() == [second.path] == [first.path]
    assert Path(first.path).read_text() == annotated
