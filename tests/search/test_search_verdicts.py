"""A search is clean only past its floor, and says what it did not test."""

import re

import pytest
from defective import CROWDED_ERROR, known, search

from pagefuzz._search import search as loop
from pagefuzz._search.coverage import CLASSES, undeclared
from pagefuzz._verdict import Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Supports

INSTANT = {"examples": None, "time": 1e-6}


def reasons(report):
    groups = (re.fullmatch(r"(.*) \((.*)\)", each) for each in report.not_tested().split("; "))
    return {what: group[2] for group in groups for what in group[1].split(", ")}


def test_a_search_by_time_goes_on_to_its_floor_and_no_further():
    report = search("if rows == 3: raise pagefuzz.Unsupported('odd')", **INSTANT, min_scenarios=12)
    assert report.refused
    assert (report.status, report.scenarios) == ("clean", 12)


def test_it_is_inconclusive_once_the_extra_time_is_spent():
    report = search(**INSTANT, min_scenarios=10**6, extra_time=2)
    assert report.status == "inconclusive"
    assert re.match("only .* of the 1,000,000 scenarios|nothing was checked", report.problem())


def test_with_a_time_and_examples_the_lower_of_floor_and_examples_is_enough():
    report = search(time=1e-6, examples=3)
    assert (report.status, report.scenarios) == ("clean", 3)


def test_a_finding_ends_the_extra_time():
    report = search(CROWDED_ERROR, **INSTANT, min_scenarios=10**6)
    assert (report.status, report.problem()) == ("findings", None)


def test_giving_up_short_of_the_examples_is_inconclusive(monkeypatch):
    monkeypatch.setattr(loop, "_GIVE_UP_AFTER_UNCHECKED", 10)
    tires = "if len(open('calls').readlines()) > 60: raise pagefuzz.Unsupported('tired')"
    report = search(tires, examples=500)
    assert (report.status, report.scenarios > 0) == ("inconclusive", True)
    assert "of the 500 scenarios" in report.problem()


def test_a_scenario_with_no_judged_call_is_not_a_checked_one(monkeypatch):
    collect = Worker.collect
    monkeypatch.setattr(loop, "_GIVE_UP_AFTER_UNCHECKED", 5)
    monkeypatch.setattr(Worker, "collect", lambda *given: collect(*given) and Verdict())
    report = search(examples=2)
    assert (report.status, report.scenarios, report.not_tested()) == ("inconclusive", 0, "anything")
    assert "with no call to judge" in report.problem()


def test_what_was_not_tested_has_its_reason_and_what_was_covered_is_not_named():
    ledger = [known("crowded", "rows > 2", checks=("hang",), never_run=True)]
    report = search(ledger=ledger, compiles_on=["dtype"], examples=20)
    why = reasons(report)
    assert why["sinks"] == why["graph replays"] == why["NaN in free pages"] == "not declared"
    assert why["float16"] == "another compile: --dtype"
    assert why["cache writes"] == "done by pagefuzz"
    assert why["steps that meet crowded"] == "known defects"
    assert "the LSE" not in why
    assert "windows" in report.covered
    assert why.keys() & CLASSES.keys() == CLASSES.keys() - report.covered.keys()


def test_what_is_declared_but_never_ran_was_not_tested():
    report = search("if window: raise pagefuzz.Unsupported('no windows')", examples=10)
    assert reasons(report)["windows"] == "in no checked scenario"


@pytest.mark.parametrize(
    ("masks", "missing"), [(["tree"], ["span masks", "custom masks"]), (["custom"], [])]
)
def test_an_undeclared_kind_of_a_feature_is_named(masks, missing):
    assert [each for each in undeclared(Supports(masks=masks)) if each not in CLASSES] == missing
