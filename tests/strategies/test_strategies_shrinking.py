"""What a failure in a user's `@given` test shrinks to."""

from itertools import pairwise
from random import Random

import pytest
import torch
from hypothesis import Phase, find, given, seed, settings
from input_classes import any_layer, any_step, live
from sampling import WITH_OPERANDS

from pagefuzz import Supports, supports
from pagefuzz.oracle import paged_attention
from pagefuzz.scenario import Bucket, Layer, Pool, Row, Scenario, Step
from pagefuzz.strategies import batch_mixes, graph_replays, layer_layouts, page_tables, scenarios
from pagefuzz.testing import check, supports_of

SHRINKING = settings(
    max_examples=500,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[Phase.generate, Phase.shrink],
)
ONE_HEAD = {"q_heads": 1, "kv_heads": 1, "head_dim": 1, "scale": 1.0}
PAGES_OF_16 = Supports(page_sizes=16)


def minimal(strategy, fails=lambda value: True, number=0):
    return find(strategy, fails, settings=SHRINKING, random=Random(number))


def lengths(rows):
    return [(row.q_len, row.kv_len) for row in rows]


def test_the_simplest_scenario_is_one_token():
    assert minimal(scenarios(WITH_OPERANDS)) == Scenario(
        dtype="float16",
        layers=(Layer(id=0, **ONE_HEAD),),
        pools=(Pool(page_size=1, pages=2),),
        steps=(Step(rows=(Row(request=0, q_len=1, kv_len=1, pages=((1,),)),)),),
        knobs={"splits": 1},
    )


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("declared", [None, WITH_OPERANDS], ids=["default", "every feature"])
def test_two_rows_and_a_full_second_page(declared, number):
    def fails(scenario):
        size = scenario.pools[0].page_size
        batches = [[row.kv_len for row in live(step)] for step in scenario.steps]
        return any(len(kv_lens) > 1 and 2 * size in kv_lens for kv_lens in batches)

    found = minimal(scenarios(declared), fails, number)
    assert found.layers == (Layer(id=0, **ONE_HEAD),)
    assert [sorted(lengths(step.rows)) for step in found.steps] == [[(1, 1), (1, 2)]]


def test_a_failure_in_a_later_layer_loses_the_earlier_ones():
    fails = any_layer(lambda layer: layer.softcap and layer.group > 2)
    found = minimal(scenarios(WITH_OPERANDS), fails)
    assert found.layers == (Layer(id=0, **ONE_HEAD | {"q_heads": 3}, softcap=1.0),)


def test_hundreds_of_rows_shrink_to_as_many_as_are_needed():
    found = minimal(scenarios(), any_step(lambda step: len(live(step)) > 100))
    assert [len(step.rows) for step in found.steps] == [101]


def test_layers_shrink_to_the_one_difference_that_is_needed():
    def fails(layers):
        return len({layer.window for layer in layers if layer.kv_heads}) > 1

    found = minimal(layer_layouts(WITH_OPERANDS), fails)
    windows = {layer.window for layer in found}
    assert windows == {None, 1}
    assert found == tuple(Layer(id=n, **ONE_HEAD, window=found[n].window) for n in range(2))


def test_heads_shrink_within_the_declaration():
    declared = Supports(head_dims=[64, 128], q_heads=[12, 24, 48], kv_heads=[4, 8])
    (layer,) = minimal(layer_layouts(declared))
    assert (layer.q_heads, layer.kv_heads, layer.head_dim) == (12, 4, 64)


def test_a_batch_shrinks_to_one_decode_and_one_prefill():
    found = minimal(batch_mixes(), lambda rows: len({row.q_len == 1 for row in rows}) == 2)
    assert sorted(found) == [(1, 1), (2, 2)]


def test_a_length_shrinks_to_within_a_page_of_its_threshold():
    ((q_len, kv_len),) = minimal(batch_mixes(), lambda rows: any(k > 100 for _, k in rows))
    assert q_len == 1
    assert kv_len in (101, 112)


def test_a_table_shrinks_to_two_pages_out_of_order():
    def fails(table):
        return any(list(row.pages[0]) != sorted(row.pages[0]) for row in table.rows)

    pool, (row,) = minimal(page_tables(), fails)
    assert (pool, row.pages) == (Pool(page_size=1, pages=3), ((2, 1),))


def test_a_table_shrinks_to_one_shared_page():
    def fails(table):
        return len({row.pages[0][0] for row in table.rows}) < len(table.rows)

    _, rows = minimal(page_tables(PAGES_OF_16), fails)
    assert [row.pages[0] for row in rows] == [(1, 2), (1, 3)]


def test_replays_shrink_to_a_batch_that_loses_a_row():
    def fails(replays):
        return any(
            a.bucket == b.bucket and len(live(a)) > len(live(b)) for a, b in pairwise(replays.steps)
        )

    _, steps = minimal(graph_replays(), fails)
    assert [lengths(step.rows) for step in steps] == [[(1, 1), (1, 1)], [(1, 1), (1, 0)]]
    assert {step.bucket for step in steps} == {Bucket(rows=2, tokens=2, max_q_len=1)}


@supports(head_dims=[16], page_sizes=[4, 16], max_kv_len=64, max_q_len=4, max_rows=4, padding=[])
def drops_a_full_last_page(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale):
    size = k_cache.shape[1]
    is_wrong = (kv_lens > size) & (kv_lens % size == 0) & (len(kv_lens) > 1)
    kv_lens = torch.where(is_wrong, kv_lens - size, kv_lens)
    out, _ = paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale)
    return out.to(q.dtype)


def test_a_faulty_adapter_is_shown_its_smallest_case():
    tried = []

    @seed(0)
    @SHRINKING
    @given(scenarios(supports_of(drops_a_full_last_page, device="cpu")))
    def agrees(scenario):
        tried.append(scenario)
        check(drops_a_full_last_page, scenario, device="cpu")

    with pytest.raises(AssertionError, match="check `output`"):
        agrees()
    shown = tried[-1]
    assert [layer.q_heads for layer in shown.layers] == [1]
    assert [sorted(lengths(step.rows)) for step in shown.steps] == [[(1, 1), (1, 8)]]
