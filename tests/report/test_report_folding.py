"""A finding that could not be shrunk is still short, and shows where it failed."""

import re

import pytest
from building import eager, layer, pool, row, scenario
from msgspec.structs import replace
from pages import body_of, report_of, text_of

from pagefuzz._report.folding import folded
from pagefuzz._report.html import render
from pagefuzz._report.text import finding_text
from pagefuzz._verdict import Failure


@pytest.fixture(scope="module")
def report():
    rows = [row(r, 1, 4000, range(1 + r, 75_001, 300)) for r in range(300)]
    layers = [layer(index) for index in range(128)]
    small = scenario(eager(row(0, 1, 1, [1])), pools=[pool(16, 75_001)])
    history = replace(small, steps=(eager(*rows),) * 3000, layers=tuple(layers))
    failure = Failure(check="output", message="off", step=1500, layer=77, row=170)
    return report_of(history, failure)


@pytest.mark.parametrize("count", [0, 1, 6, 7, 8, 1000])
@pytest.mark.parametrize("focus", [None, 0, 3, 999])
def test_each_index_is_shown_or_counted_once(count, focus):
    parts = list(folded(count, 6, focus))
    spanned = [part if isinstance(part, range) else [part] for part in parts]
    assert [index for span in spanned for index in span] == list(range(count))
    assert len(parts) == count if count <= 6 else len(parts) <= 7
    assert focus in parts or focus not in range(count)


def test_the_text_shows_the_failing_step_with_its_neighbours_and_counts_the_rest(report):
    text = finding_text(report.findings[0])
    assert len(text.splitlines()) < 90
    assert max(map(len, text.splitlines())) <= 100
    steps = re.findall(r"^  (\d+) +eager", text, re.MULTILINE)
    assert steps == ["0", "1", "1499", "1500", "1501", "2999"]
    assert "1,497 more steps (2 to 1498)" in text
    assert "layer 77:" in text
    assert re.findall(r"(\d+) +\d+ +1 +4000 .*<- wrong", text) == ["170"]


def test_the_page_does_too(report):
    assert len(render([report], seed=1)) < 60_000
    text = text_of(body_of(report))
    assert re.findall(r"Step (\d+)", text) == ["0", "1499", "1500", "1501", "2999"]
    assert "1,498 more steps (1 to 1498)" in text
    assert "layer 77:" in text
