"""The pictures of a finding show the right pages, slot and errors, and stay small."""

from building import eager, layer, pool, replay, row, scenario
from pages import body_of, having, report_of, text_of, texts

from pagefuzz._report.html import render
from pagefuzz._verdict import Diagnosis, Failure

CASE = scenario(
    eager(row(0, 6, 6, [3, 4])),
    replay(
        row(0, 1, 7, [3, 4]),
        row(1, 2, 6, [3, 5]),
        row(2, 1, 18, [-1, -1, 7, 8, 9]),
        row(None, 1, 1, [0]),
    ),
    layers=[layer(window=8)],
)


def wrong(errors=None, step=1, row=2, head=1, **place):
    diagnosis = Diagnosis(kind="missed_keys", text="lost a key", **place)
    where = {"step": step, "layer": 0, "row": row, "head": head}
    return Failure(check="output", message="off", diagnosis=diagnosis, errors=errors, **where)


def test_kinds_of_page_are_told_apart():
    body = body_of(report_of(CASE, wrong()))
    assert texts(body, "page", "shared") == ["3", "3"]
    assert texts(body, "page", "scratch") == ["0"]
    assert len(having(body, "page", "evicted")) == 2
    assert texts(body, "page", "own") == ["3", "4", "4", "5", "7", "8", "9"]
    assert not having(body, "marked")
    (failing,) = having(body, "step", "failing")
    assert "Step 1 replays the graph" in text_of(failing)
    assert ["wrong" in text_of(each) for each in having(failing, "row")] == [0, 0, 1, 0]


def test_a_position_is_marked_in_its_page_and_slot():
    body = body_of(report_of(CASE, wrong(position=17)))
    assert texts(body, "page", "marked") == ["9"]
    assert texts(body, "slot", "marked", "new") == ["1"]
    assert texts(body, "slot", "tail") == ["2", "3"]


def test_a_foreign_slot_is_marked_in_its_owners_row_and_only_in_the_failing_step():
    body = body_of(report_of(CASE, wrong(page=4, slot=3)))
    assert texts(body, "page", "marked") == ["4"]
    assert "Slot 3 of page 4, past the end of request 0." in text_of(body)


def test_a_slot_of_a_free_page_is_shown_too():
    body = body_of(report_of(CASE, wrong(page=11, slot=2)))
    assert not having(body, "page", "marked")
    assert texts(body, "slot", "marked") == ["2"]
    assert "which no row of this step owns" in text_of(body)


def test_errors_are_graded_and_padding_is_not():
    errors = ((0.5, 1.0), (1.01, 0.0), (250.0, 1e9), (0.0, 0.0))
    body = body_of(report_of(CASE, wrong(errors)))
    assert texts(body, "right") == ["0.50", "1.00", "0.00"]
    assert texts(body, "wrong") == ["1.01"]
    assert texts(body, "far") == ["250", "∞"]
    assert texts(body, "far", "marked") == ["∞"]
    assert texts(body, "unjudged") == ["padding"]
    assert "Wrong here: 3 of 6." in text_of(body)


def test_a_large_case_gives_a_small_page_that_still_shows_the_fault():
    rows = [row(r, 1, 4000, range(1 + 8 * r, 9 + 8 * r)) for r in range(300)]
    rows[170] = row(170, 1, 512 * 900, range(3000, 3900))
    large = scenario(*[eager(*rows)] * 20, layers=[layer(q_heads=128)], pools=[pool(512, 4000)])
    errors = tuple(tuple(50.0 * ((r + h) % 2) for h in range(128)) for r in range(300))
    report = report_of(large, wrong(errors, step=11, row=170, head=77, position=512 * 444 + 300))
    assert len(render([report], seed=1)) < 50_000
    body = body_of(report)
    assert texts(body, "page", "marked") == ["3444"]
    assert texts(body, "slot", "marked") == ["300"]
    assert texts(body, "wrong", "marked") == ["50"]
