"""What the page says of a run, and that it holds nothing but text and style."""

import subprocess
import sys

import pytest
from building import eager, row, scenario
from msgspec.structs import replace
from pages import body_of, having, report_of, text_of

from pagefuzz._report.html import render
from pagefuzz._search.report import BackendReport
from pagefuzz._verdict import Diagnosis, Failure

CASE = scenario(eager(row(0, 1, 5, [1, 2])))
CRASH = Failure(check="crash", message="the process died of SIGSEGV", log="in launch")
CLEAN = BackendReport(backend="flex", scenarios=40, calls=90, covered={"windows": 10})
SKIPPED = BackendReport(backend="fa3", skipped="it needs a CUDA GPU")
REFUSING = BackendReport(backend="picky", refused={"too wide": 9})


def test_findings_come_first_with_what_they_need_and_their_commands():
    found = report_of(CASE, CRASH, "a b.py:attention", "my dir/x.json", needs=("a window",))
    text = text_of(body_of(CLEAN, found))
    expected = [
        "the process died of SIGSEGV",
        "It passes without a window.",
        "in launch",
        "pagefuzz replay 'my dir/x.json' --backend 'a b.py:attention'",
        "checked 40 scenarios",
    ]
    places = [text.index(each) for each in expected]
    assert places == sorted(places)


def test_each_backend_says_what_was_covered_and_what_was_not():
    busy = replace(CLEAN, refused={"too wide": 3}, avoided={"bug-7": 2}, notes=["no fp16"])
    broken = BackendReport(backend="mine", error="ImportError: no kernel")
    body = body_of(busy, SKIPPED, broken)
    tallies = [[text_of(cell) for cell in each.iter("td")] for each in having(body, "tally")]
    assert tallies == [["windows", "", "10"], ["too wide", "3"], ["bug-7", "2"]]
    assert having(body, "bar")[0][0].get("style") == "width:25.0%"
    assert "steps that meet bug-7 (known defects)" in text_of(body)
    for once in ("no fp16", "too wide", "windows", "needs a CUDA GPU", "no kernel"):
        assert text_of(body).count(once) == 1


@pytest.mark.parametrize(
    ("reports", "headline"),
    [
        ([CLEAN, SKIPPED], "clean"),
        ([SKIPPED], "nothing was checked"),
        ([], "nothing was checked"),
        ([CLEAN, REFUSING], "1 inconclusive"),
        ([CLEAN, replace(CLEAN, error="no")], "1 error"),
        ([CLEAN, report_of(CASE, CRASH)], "1 finding"),
    ],
)
def test_only_a_clean_run_is_called_clean(reports, headline):
    assert body_of(*reports).find("main/h1").text == f"pagefuzz: {headline}"


def test_text_from_adapters_and_fixtures_stays_text():
    text = "</pre><script>x</script><img src='x' \"y\"> &amp;"
    failure = Failure(
        check="error", message=text, log=text, diagnosis=Diagnosis(kind=text, text=text)
    )
    report = report_of(replace(CASE, knobs={text: 1}), failure, text, "\udcff\x1b", needs=(text,))
    tally = {text: 1}
    report = replace(report, version=text, device=text, error=text, notes=[text], scenarios=1)
    report = replace(report, calls=1, covered=tally, refused=tally, avoided=tally)
    report.findings[0].advice = text
    body = body_of(report, BackendReport(backend=text, skipped=text))
    assert not {"script", "img"} & {each.tag for each in body.iter()}
    assert text_of(body).count(text) == 20
    assert b"\\udcff\\x1b" in render([report], seed=1).encode()


def test_the_page_refers_to_nothing_outside_itself():
    page = render([CLEAN, report_of(CASE, CRASH)], seed=1)
    assert not [word for word in ("<script", "<link", "src=", "url(", "@import") if word in page]
    body = body_of(CLEAN, SKIPPED)
    targets = {f"#{each.get('id')}" for each in body.iter()}
    assert [link.get("href") in targets for link in body.iter("a")] == [True, True]


def test_rendering_and_the_repro_command_leave_torch_out_of_the_parent():
    modules = "sys, pagefuzz._report.html, pagefuzz._cli.repro"
    code = f"import {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
