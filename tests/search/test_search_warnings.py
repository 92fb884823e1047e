"""A clean run says where it checked less than it seems to."""

import pytest
from building import eager, layer, row, scenario
from defective import known, search

from pagefuzz._report.text import status_of, summary_text

MOSTLY = "if kv_lens.max() > 8: "


@pytest.mark.parametrize(
    ("defect", "ledger", "cause"),
    [
        (MOSTLY + "raise pagefuzz.Unsupported('long')", [], "refused by the adapter"),
        ("pass", ["max_kv_len > 8"], "lost all steps to avoid known defects"),
    ],
)
def test_a_run_that_left_most_scenarios_unchecked(defect, ledger, cause):
    ledger = [known("long", when, checks=("hang",), never_run=True) for when in ledger]
    report = search(defect, ledger=ledger, examples=2)
    (warning,) = report.warnings()
    assert status_of(report) == "clean"
    assert warning.startswith("only 2 of ")
    assert warning.endswith(f"{cause})")
    assert f"warning: {warning}" in summary_text([report])


def test_a_few_unchecked_scenarios_are_only_counted():
    report = search("if rows == 3: raise pagefuzz.Unsupported('odd')", examples=20)
    assert report.refused
    assert not list(report.warnings())


# What repeats while memory is free would be a finding.
ONCE_OUT_OF_MEMORY = """if rows == 4 and not os.path.exists("short"):
        import torch
        os.mkdir("short")
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")"""


def test_the_first_shortage_of_memory_is_quoted():
    report = search(ONCE_OUT_OF_MEMORY, examples=10)
    (note,) = report.notes
    assert note.startswith("the first to run out of memory (rows: 4; context: ")
    assert "20.00 MiB" in note


def test_an_opt_in_check_that_was_never_made():
    refuses_lone_rows = "if rows == 1: raise pagefuzz.Unsupported('lonely')"
    report = search(refuses_lone_rows, examples=6, checks=["batch-invariance", "repeat"])
    assert [each for each in report.warnings() if "asked for" in each] == [
        "the check `batch-invariance` was asked for, but could not be made on any scenario"
    ]


def test_what_was_asked_for_and_is_not_taken():
    report = search(examples=1, head_dims=[32, 128], compile=["fp8"])
    assert report.notes == ["asked for, but not taken by the backend: head size 128, fp8"]


@pytest.mark.parametrize(
    ("head_dim", "dtypes", "cause"),
    [
        (64, [], "head size 64, which the backend does not take"),
        (32, ["bfloat16"], "dtype float16, which the backend takes but this search leaves out"),
    ],
)
def test_a_given_case_is_told_who_rules_it_out(head_dim, dtypes, cause):
    case = scenario(eager(row(0, 1, 3, [1])), layers=[layer(head_dim=head_dim)])
    assert cause in search(around=case, dtypes=dtypes).error


def test_a_scenario_is_counted_once_among_those_avoided():
    ledger = [known("long", "max_kv_len > 8", checks=("hang",), never_run=True)]
    report = search(ledger=ledger, examples=4, checks=["repeat"])
    assert 0 < report.dropped <= report.avoided["long"] <= report.dropped + report.scenarios
    assert f"({report.dropped} lost all steps to" in summary_text([report])
    assert "lost some or all steps to avoid known defects: long: " in summary_text([report])
