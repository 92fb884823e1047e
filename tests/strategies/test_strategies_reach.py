"""Every class of input turns up in one seeded sample. Proportions are free to change."""

from dataclasses import replace
from itertools import islice

import pytest
from input_classes import CLASSES, any_call
from sampling import EVERY_FEATURE, EVERYTHING, sample

from pagefuzz import Supports
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios

SAMPLE_SIZE = 2000


def test_each_class_of_input_is_reached_and_none_always():
    # One test for all, since under xdist each worker would draw the sample again.
    drawn = sample(EVERYTHING, SAMPLE_SIZE)
    counts = {name: sum(bool(holds(each)) for each in drawn) for name, holds in CLASSES.items()}
    assert {name: count for name, count in counts.items() if not 3 <= count < SAMPLE_SIZE} == {}


@pytest.mark.parametrize(
    ("narrowing", "wanted"),
    [
        (
            {"max_q_len": 1, "uniform_q_len": True, "padding": ["dummy_page"]},
            ["a batch shrinks in its bucket", "shared pages", "eviction holes", "padding first"],
        ),
        (
            {"page_sizes": range(256, 2049, 256)},
            ["shared pages", "pages scattered", "one token in the last page", "eviction holes"],
        ),
    ],
    ids=["decode only", "large pages"],
)
def test_a_narrow_declaration_still_reaches_what_it_allows(narrowing, wanted):
    supports = Supports(**EVERY_FEATURE | narrowing)
    for name in wanted:
        assert reaches(supports, BUDGETS["cpu"], CLASSES[name]), name


def reaches(supports, budget, holds):
    return any(map(holds, islice(seeded_scenarios("tests", supports, budget), SAMPLE_SIZE)))


def test_on_a_gpu_live_pages_lie_past_2_to_the_31_elements():
    def is_far(row, layer, pool):
        return row.pages[layer.pool][-1] * pool.page_size * layer.kv_heads * layer.head_dim >= 2**31

    assert reaches(EVERYTHING, replace(BUDGETS["cuda"], huge_pools=True), any_call(is_far))


@pytest.mark.parametrize("cache_dtypes", [(), ["float8_e4m3fn"]])
def test_a_huge_pool_has_4_gib_in_the_wider_of_k_and_v(cache_dtypes):
    supports = Supports(head_dims=(), head_dim_pairs=[(64, 512)], cache_dtypes=cache_dtypes)

    def is_huge(scenario):
        (layer, *_), gib = cached_layers(scenario), 2**30
        pool, element = scenario.pools[layer.pool], 1 if layer.cache_dtype else 2
        values = pool.pages * pool.page_size * layer.kv_heads * layer.value_dim * element
        assert values < 5 * gib
        validate(scenario)
        return values > 4 * gib and bool(layer.cache_dtype) == bool(cache_dtypes)

    assert reaches(supports, replace(BUDGETS["cuda"], huge_pools=True), is_huge)
