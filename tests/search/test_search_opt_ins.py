from defective import batch, known, search
from msgspec.structs import replace

from pagefuzz._report.text import status_of, summary_text

WRONG_ON_INT64 = "lse_error = 0.7 * (page_table.element_size() == 8)"
ABORTS_ON_INT64 = "kv_lens.element_size() == 8 and os.abort()"


def test_a_flaw_that_is_taken_in_silence_is_one_shrunk_finding_and_a_crash_is_none():
    report = search(WRONG_ON_INT64, ABORTS_ON_INT64, examples=17, checks=["invalid"])
    (finding,) = report.findings
    assert finding.condition == ("flaw = int64_table",)
    assert [len(step.rows) for step in finding.fixture.scenario.steps] == [1]
    assert finding.fixture.failure.check == "invalid"
    assert status_of(report) == "1 opt-in finding"
    # The flaws take turns, and a scenario that is not judged uses one up.
    assert report.opt_in["int64 lengths, crashed"] in (2, 3)
    assert sum(each.startswith("int64 lengths") for each in report.opt_in) == 1
    # The oracle, which this adapter calls, checks that.
    assert "a length past the page table, refused" in summary_text([report])


def test_a_known_flaw_is_excused_and_its_scenario_is_still_judged():
    case = replace(batch(3), opt_in="invalid", flaw="int64_table")
    ledger = [known("takes-int64", "flaw = int64_table", checks=("invalid",), case=case)]
    report = search(WRONG_ON_INT64, ledger=ledger, examples=9, checks=["invalid"])
    assert (report.findings, report.excused, report.scenarios) == ([], {"takes-int64": 2}, 9)


def test_bits_that_depend_on_the_batch_are_one_finding():
    by_batch = "lse_error = 1e-5 * (rows > 2 or (rows > 1 and window is not None))"
    (finding,) = search(by_batch, examples=20, checks=["batch-invariance"]).findings
    assert finding.condition == ("opt_in = batch-invariance",)
    assert finding.duplicates > 3
