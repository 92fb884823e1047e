"""Each public strategy alone, in a `@given` test with Hypothesis's health checks on."""

from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from input_classes import CLASSES
from msgspec import structs
from sampling import WITH_OPERANDS
from test_strategies_valid import NARROWINGS, assert_within

from pagefuzz import Supports
from pagefuzz.scenario import Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._supports import layer_refusal, refusal
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies import batch_mixes, graph_replays, layer_layouts, page_tables, scenarios

PLAIN = Layer(id=0, q_heads=1, kv_heads=1, head_dim=64, scale=0.125)


def examples(strategy, count=100):
    drawn = []

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=[],
    )
    @given(strategy)
    def collect(value):
        drawn.append(value)

    collect()
    return drawn


def served(pool, steps, layer=PLAIN):
    scenario = Scenario(dtype="float16", layers=(layer,), pools=(pool,), steps=steps)
    validate(scenario)
    return scenario


@pytest.mark.parametrize("narrowing", NARROWINGS)
def test_scenarios_are_valid_and_within_the_declaration(narrowing):
    supports = replace(WITH_OPERANDS, **NARROWINGS[narrowing])
    for scenario in examples(scenarios(supports), 30):
        validate(scenario)
        assert refusal(supports, scenario) is None
        assert_within(supports, scenario)


def test_a_test_of_the_default_length_meets_most_classes_of_input():
    drawn = examples(scenarios(WITH_OPERANDS))
    assert sum(any(map(holds, drawn)) for holds in CLASSES.values()) > 0.7 * len(CLASSES)


def test_a_layout_is_a_valid_model():
    drawn = examples(layer_layouts(WITH_OPERANDS, max_layers=3))
    for layers in drawn:
        pools = (Pool(page_size=16, pages=2),) * (1 + max(layer.pool for layer in layers))
        step = Step(rows=(Row(request=0, q_len=1, kv_len=1, pages=((1,),) * len(pools)),))
        validate(Scenario(dtype="float16", layers=layers, pools=pools, steps=(step,)))
        assert layer_refusal(WITH_OPERANDS, layers) is None
    assert {len(layers) for layers in drawn} == {1, 2, 3}


def test_a_batch_keeps_within_the_limits():
    supports = Supports(max_rows=3, max_q_len=5, max_kv_len=40, max_pool_tokens=128)
    drawn = examples(batch_mixes(supports, page_size=16))
    assert {len(batch) for batch in drawn} == {1, 2, 3}
    assert {q_len for batch in drawn for q_len, _ in batch} == {1, 2, 3, 4, 5}
    assert all(q_len <= kv_len <= 40 for batch in drawn for q_len, kv_len in batch)
    assert max(sum(-(-kv_len // 16) for _, kv_len in batch) for batch in drawn) <= 7


@pytest.mark.parametrize("window", [None, 8])
def test_a_table_has_holes_only_behind_a_window(window):
    drawn = examples(page_tables(window=window))
    for pool, rows in drawn:
        served(pool, (Step(rows=rows),), structs.replace(PLAIN, window=window))
    assert any(-1 in row.pages[0] for _, rows in drawn for row in rows) == bool(window)


def test_a_table_for_given_lengths_fits_the_largest_pool():
    lengths = [(1, 33), (4, 16), (16, 16)]
    drawn = examples(page_tables(Supports(max_pool_tokens=96), lengths=lengths))
    for pool, rows in drawn:
        served(pool, (Step(rows=rows),))
        assert [(row.q_len, row.kv_len) for row in rows] == lengths
        assert pool.pages * pool.page_size <= 96
    assert any(rows[0].pages[0][0] == rows[1].pages[0][0] for _, rows in drawn)


def test_every_step_of_a_run_of_replays_has_a_bucket():
    supports = Supports(graphs=True, padding=["dummy_page"], max_q_len=4)
    drawn = examples(graph_replays(supports, max_steps=3))
    for pool, steps in drawn:
        assert refusal(supports, served(pool, steps)) is None
        assert all(step.bucket for step in steps)
    assert {len(steps) for _, steps in drawn} == {1, 2, 3}
