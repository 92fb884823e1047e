"""Bidirectional spans inside a causal prompt, from the strategy to the repro script."""

import sys

import pytest
from building import layer, row
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write
from msgspec.structs import replace
from sampling import sample

from pagefuzz import Supports
from pagefuzz._data.masks import row_mask
from pagefuzz._store.fixture import load_fixture
from pagefuzz.scenario._geometry import mask_kind, mask_kinds, span_mask

INCIDENT = "q_heads = 8\nhead_dim = 16\npage_size = 4\nkv_lens = [20, 7]\nq_lens = [12, 1]\n"


def with_spans(q_len, kv_len, *spans):
    plain = row(0, q_len, kv_len, [1])
    return replace(plain, mask=span_mask(plain, spans))


@pytest.mark.parametrize(
    ("window", "seen"),
    [
        (None, ["111100", "111100", "111111", "111111"]),
        (2, ["011100", "001100", "000111", "000011"]),
    ],
)
def test_a_query_sees_its_whole_span_within_the_window(window, seen):
    mask = row_mask(with_spans(4, 6, range(2, 4), range(4, 6)), layer(window=window))
    assert ["".join(map(str, line)) for line in mask.astype(int)] == seen


def test_a_row_gives_back_the_spans_among_its_new_tokens():
    spans = range(2), range(3, 7), range(7, 9), range(9, 10), range(12, 40)
    assert with_spans(10, 15, *spans).spans == (range(5, 7), range(7, 9), range(12, 15))
    assert with_spans(3, 9, range(7), range(8, 30)).mask is None


@pytest.mark.parametrize("mask", ["10 11", "10 01", "11 01", "110 111 111", "111 111"])
def test_other_masks_have_no_spans(mask):
    lines = tuple(mask.split())
    assert mask_kind(replace(row(0, len(lines), 9, [1]), mask=lines)) != "span"


def test_drawn_spans_touch_each_other_and_both_ends_and_pass_a_tile():
    drawn = sample(Supports(masks=["span"], non_causal=True), 1000)
    assert {kind for each in drawn for kind in mask_kinds(each.steps)} == {"span"}
    rows = [row for each in drawn for step in each.steps for row in step.rows if row.spans]
    assert any({each.start for each in r.spans} & {each.stop for each in r.spans} for r in rows)
    assert {r.spans[0].start == r.kv_len - r.q_len for r in rows} == {True, False}
    assert {r.spans[-1].stop == r.kv_len for r in rows} == {True, False}
    assert any(len(span) > 64 for r in rows for span in r.spans)


def test_spans_that_merge_are_found_shrunk_and_scripted(pagefuzz, tmp_path):  # noqa: F811
    backend = "--backend=planted/touching-spans-merge"
    status, output = pagefuzz("fuzz", backend, "--seed=1", "--examples=200", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    ((only,),) = [step.rows for step in load_fixture(path).scenario.steps]
    assert (only.q_len, [len(span) for span in only.spans]) == (4, [2, 2])
    assert pagefuzz("repro", str(path), backend, "--output=script.py")[0] == 0
    assert run([sys.executable, "script.py"], tmp_path)[0] != 0


def test_an_incident_takes_vllms_ranges(pagefuzz, tmp_path):  # noqa: F811
    ranges = "mm_prefix_range = [[[1, 3], [9, 12], [13, 16]], [[2, 4], [0, 0], [0, 0]]]\n"
    write(tmp_path, {"outage.toml": INCIDENT + ranges})
    assert pagefuzz("replay", "outage.toml", "--backend=tiled")[0] == 0
    status, output = pagefuzz("replay", "outage.toml", "--backend=planted/touching-spans-merge")
    assert status == 1
    assert "which its span mask hides" in output


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ("[[[9, 12], [12, 14]], []]", "spans[0]: two spans hold position 12"),
        ("[[[12, 9]], []]", "spans[0]: a span is [first position, last position]"),
        ("[[[9, 12]]]", "spans: it has 1 rows, but kv_lens has 2"),
    ],
)
def test_spans_that_make_no_sense_are_an_error(pagefuzz, tmp_path, spans, cause):  # noqa: F811
    write(tmp_path, {"outage.toml": f"{INCIDENT}spans = {spans}\n"})
    status, output = pagefuzz("replay", "outage.toml", "--backend=tiled")
    assert (status, cause in output) == (2, True), output
