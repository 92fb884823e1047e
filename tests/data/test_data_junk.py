"""What lies in memory that a row does not own, at each level."""

import numpy as np
import pytest
import torch
from building import eager, layer, pool, row, scenario
from scenario_data import CPU, calls_of, seen_by_a_backend

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.tokens import DECOY_PERIOD, decoy_ids

# Request 1 finishes and leaves page 5; request 0 outgrows its window and leaves page 2.
STEPS = (
    eager(row(0, 1, 6, [2, 3]), row(1, 2, 3, [5])),
    eager(row(0, 3, 9, [-1, 3, 6]), row(2, 1, 1, [1]), row(None, 1, 0, [])),
)


def calls(**fields):
    history = scenario(*STEPS, layers=[layer(window=3)], pools=[pool(pages=8)], **fields)
    return seen_by_a_backend(history)


def nan_map(cache):
    """One word a page, with x for a slot of NaN."""
    assert torch.equal(cache.isnan().flatten(2).any(2), ~cache.isfinite().flatten(2).any(2))
    slots = (~cache.isfinite()).flatten(2).any(2).tolist()
    return " ".join("".join("x" if nan else "." for nan in page) for page in slots)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({}, [".... .... .... .... .... .... .... ...."] * 2),
        (
            {"nan_tails": True},
            [".... .... .... ..xx .... ...x .... ....", ".... .xxx .... .... .... .... .xxx ...."],
        ),
        (
            {"nan_free_pages": True},
            ["xxxx xxxx .... .... xxxx .... xxxx xxxx", "xxxx .... xxxx .... xxxx xxxx .... xxxx"],
        ),
        (
            {"nan_free_pages": True, "nan_tails": True},
            ["xxxx xxxx .... ..xx xxxx ...x xxxx xxxx", "xxxx .xxx xxxx .... xxxx xxxx .xxx xxxx"],
        ),
    ],
    ids=["decoys", "tails", "free pages", "both"],
)
def test_nan_lies_exactly_where_the_level_says(levels, expected):
    seen = calls(**levels)
    assert [nan_map(call.k) for call in seen] == expected
    assert [nan_map(call.v) for call in seen] == expected


@pytest.mark.parametrize(
    ("filler", "allowed"), [("free", {4, 7}), ("scratch", {0}), ("negative", {-1})]
)
def test_entries_past_the_length_and_evicted_ones(filler, allowed):
    table = calls(filler=filler)[1].table
    owned = torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0]], dtype=torch.bool)
    assert table[owned].tolist() == [3, 6, 1]
    assert set(table[~owned].tolist()) <= allowed


def test_in_a_full_pool_unused_entries_name_the_scratch_page():
    history = scenario(eager(row(0, 1, 5, [2, 1]), row(1, 1, 1, [3])), pools=[pool(pages=4)])
    assert seen_by_a_backend(history)[0].table.tolist() == [[2, 1], [3, 0]]


def test_decoys_are_distinct_and_louder_than_tokens():
    values = calls()[0].v.flatten(0, 2)
    assert len(values.unique(dim=0)) == len(values)
    is_token = torch.zeros(32, dtype=torch.bool)
    is_token[8:14] = is_token[20:23] = True
    sizes = values.abs().mean(-1)
    assert sizes[~is_token].min() > 2 * sizes[is_token].max()


def test_a_freed_page_keeps_its_old_tokens():
    before, after = calls()
    assert torch.equal(before.v[[2, 5]], after.v[[2, 5]])


@pytest.mark.parametrize("nan_free_pages", [False, True])
def test_padding_tokens_carry_nan_only_at_the_level_that_allows_it(nan_free_pages):
    history = scenario(*STEPS, layers=[layer(window=3)], nan_free_pages=nan_free_pages)
    call = calls_of(history)[1]
    assert call.q.isfinite().all()
    for half in (call.k, call.v):
        assert half.isnan().flatten(1).any(1).tolist() == [False] * 4 + [nan_free_pages]


@pytest.mark.parametrize("pages", [12, 3000, DECOY_PERIOD, DECOY_PERIOD + 5, 3 * DECOY_PERIOD + 5])
@pytest.mark.parametrize(("storage", "layout"), [("separate", "NHD"), ("interleaved", "HND")])
def test_every_free_slot_holds_its_own_decoy_in_a_pool_of_any_size(pages, storage, layout):
    pools = [pool(3, pages, storage=storage, layout=layout)]
    history = scenario(eager(row(0, 1, 1, [1])), layers=[layer(kv_heads=2)], pools=pools)
    (call,), vectors = seen_by_a_backend(history), Inputs(history, CPU).vectors[0]
    decoys = decoy_ids(np.arange(6, 3 * pages))
    assert torch.equal(call.k[2:].flatten(0, 1), vectors.pair(decoys)[0])
    assert torch.equal(call.v[2:].flatten(0, 1), vectors.pair(decoys)[1])
