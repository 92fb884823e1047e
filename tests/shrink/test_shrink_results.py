"""Each planted culprit shrinks to exactly its smallest scenario, and `needs` says why."""

from itertools import pairwise

import pytest
from building import eager, layer, pool, replay, row, scenario
from culprits import anywhere, in_a_call, shrunk
from msgspec.structs import replace

from pagefuzz.scenario._geometry import live_rows

ONE_TOKEN = row(0, 1, 1, [1])


def plain(**fields):
    return layer(**{"q_heads": 1, "head_dim": 64} | fields)


def smallest(*rows, step=eager, layers=None, page_size=16, **fields):
    """One step, with plain layers and a pool that has no page to spare."""
    rows = rows or (ONE_TOKEN,)
    pages = 1 + max(page for each in rows for page in each.pages[0])
    fields = {"pools": [pool(page_size, pages)], "knobs": {"splits": 1}} | fields
    return scenario(step(*rows), layers=layers or [plain()], **fields)


# name: (condition on a call, the smallest scenario, what it needs)
CULPRITS = {
    "always": (lambda f: True, smallest(), []),
    "a length": (lambda f: f["max_kv_len"] > 100, smallest(row(0, 1, 101, range(1, 8))), []),
    "a remainder": (
        lambda f: f["max_kv_len"] > 64 and f["max_kv_len"] % 16 == 7,
        smallest(row(0, 1, 71, range(1, 6))),
        [],
    ),
    "a second page": (
        lambda f: f["max_kv_len"] > f["page_size"],
        smallest(row(0, 1, 2, [1, 2]), page_size=1),
        [],
    ),
    "a second query tile": (
        lambda f: f["max_q_len"] > 32,
        smallest(row(0, 33, 33, [1, 2, 3])),
        ["several queries in a row"],
    ),
    "a third row": (
        lambda f: f["live_rows"] > 2,
        smallest(ONE_TOKEN, row(1, 1, 1, [2]), row(2, 1, 1, [3])),
        [],
    ),
    "outgrowing the window": (
        lambda f: f["max_kv_len"] > f["window"] > 0,
        smallest(row(0, 1, 2, [1]), layers=[plain(window=1)]),
        ["a window"],
    ),
    "eviction": (
        lambda f: f["evicted_pages"],
        smallest(row(0, 1, 2, [-1, 1]), layers=[plain(window=1)], page_size=1),
        ["a window", "evicted pages"],
    ),
    "sharing": (
        lambda f: f["shared_pages"],
        smallest(row(0, 1, 2, [1, 2]), row(1, 1, 2, [1, 3]), page_size=1),
        ["shared pages"],
    ),
    "an empty row": (
        lambda f: f["rows_without_context"],
        smallest(ONE_TOKEN, row(None, 1, 0, [])),
        ["padding rows", "a row with no context"],
    ),
    "padding in a graph": (
        lambda f: f["graph"] and f["padding_rows"],
        smallest(ONE_TOKEN, row(None, 1, 1, [0]), step=replay),
        ["a graph replay", "padding rows"],
    ),
    "a group": (lambda f: f["group"] == 3, smallest(layers=[plain(q_heads=3)]), ["grouped heads"]),
    "a head size": (
        lambda f: f["head_dim"] == 80,
        smallest(layers=[plain(head_dim=80)]),
        ["a head size other than 64"],
    ),
    "a layout": (
        lambda f: f["layout"] == "HND" and f["kv_heads"] > 2,
        smallest(layers=[plain(q_heads=3, kv_heads=3)], pools=[pool(16, 2, layout="HND")]),
        ["the HND layout", "several KV heads"],
    ),
    "blocks": (
        lambda f: f["pages_per_block"] > 1 and f["max_kv_len"] > f["page_size"],
        smallest(row(0, 1, 2, [2, 3]), pools=[pool(1, 4, pages_per_block=2)]),
        ["blocks of several pages"],
    ),
    "two options": (
        lambda f: f["dtype"] == "bfloat16" and not f["causal"],
        smallest(layers=[plain(causal=False)], dtype="bfloat16"),
        ["bfloat16", "non-causal attention"],
    ),
    "junk": (lambda f: f["nan_tails"], smallest(nan_tails=True), ["NaN in page tails"]),
    "a knob": (
        lambda f: f["knobs.splits"] > 1,
        smallest(knobs={"splits": 8}),
        ["splits other than 1"],
    ),
    "a wide table": (
        lambda f: f["spare_context"] > 16,
        smallest(spare_context=17),
        ["spare columns in the page table"],
    ),
}


@pytest.mark.parametrize("name", CULPRITS)
def test_a_culprit_in_one_call(name):
    condition, expected, needs = CULPRITS[name]
    assert shrunk(in_a_call(condition)) == (expected, set(needs))


@pytest.mark.parametrize("name", ["a length", "sharing", "padding in a graph"])
def test_a_failure_with_no_place_shrinks_as_far(name):
    condition, expected, needs = CULPRITS[name]
    assert shrunk(anywhere(in_a_call(condition))) == (expected, set(needs))


def test_a_batch_that_shrinks_in_its_bucket():
    def batch_shrinks(candidate):
        return any(
            a.bucket and a.bucket == b.bucket and len(live_rows(a)) > len(live_rows(b))
            for a, b in pairwise(candidate.steps)
        )

    best, needs = shrunk(anywhere(batch_shrinks))
    lengths = [[(each.is_padding, each.q_len, each.kv_len) for each in s.rows] for s in best.steps]
    assert lengths == [[(False, 1, 1), (False, 1, 1)], [(False, 1, 1), (True, 1, 1)]]
    assert replace(best, steps=()) == replace(smallest(row(0, 1, 1, [2])), steps=())
    assert needs == {"a graph replay", "padding rows"}


def test_layers_with_unlike_kv_heads():
    best, needs = shrunk(anywhere(lambda s: len({each.kv_heads for each in s.layers} - {0}) > 1))
    assert best == smallest(layers=[plain(), plain(id=1, q_heads=2, kv_heads=2)])
    assert needs == {"several layers", "several KV heads"}


def test_a_first_layer_with_no_cache():
    best, needs = shrunk(anywhere(lambda s: not s.layers[0].kv_heads))
    assert [(each.id, each.kv_heads) for each in best.layers] == [(0, 0), (1, 1)]
    assert needs == {"a layer with no cache"}


def test_a_row_that_only_widens_the_table_gives_way_to_spare_columns():
    def has_unused_entries(candidate):
        lengths = {each.kv_len for step in candidate.steps for each in live_rows(step)}
        return len(lengths) > 1 or candidate.spare_context

    start = smallest(ONE_TOKEN, row(1, 1, 20, [2, 3]))
    assert shrunk(anywhere(has_unused_entries), start)[0] == smallest(spare_context=1)


def tables(candidate):
    return [table for step in candidate.steps for each in step.rows for table in each.pages]


def test_pages_out_of_order():
    culprit = anywhere(lambda s: any(a > b >= 0 for t in tables(s) for a, b in pairwise(t)))
    assert shrunk(culprit) == (smallest(row(0, 1, 2, [2, 1]), page_size=1), {"pages out of order"})


def test_a_large_page_id():
    best, _ = shrunk(anywhere(lambda s: any(page >= 70 for table in tables(s) for page in table)))
    assert best == smallest(row(0, 1, 1, [70]), page_size=best.pools[0].page_size)


def test_padding_tokens_do_not_count_as_several_queries():
    best, needs = shrunk(in_a_call(lambda f: f["padding_tokens"]))
    assert {each.q_len for each in best.steps[0].rows} == {1}
    assert {"a graph replay", "padding tokens"} <= needs
    assert "several queries in a row" not in needs
