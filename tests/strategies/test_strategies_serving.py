"""A search reaches what a server meets, and most of it early. Proportions are free to change."""

from itertools import islice

import pytest
from building import eager, layer, pool, replay, row, scenario
from sampling import EVERYTHING, sample
from serving_classes import COINCIDENCES, OF_AN_8B_MODEL, ON_ANY_DEVICE

from pagefuzz import Supports
from pagefuzz._search.coverage import largest_sizes
from pagefuzz._search.sources import Tiers
from pagefuzz.scenario._geometry import context_limit
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._costs import BUDGETS, estimated_seconds
from pagefuzz.strategies._scenarios import seeded_scenarios
from pagefuzz.strategies._sizes import SMALL


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_class_is_reached_within_minutes_of_search(device):
    wanted = ON_ANY_DEVICE | (OF_AN_8B_MODEL if device == "cuda" else {})
    budget, seconds, reached = BUDGETS[device], 0, {}
    for drawn in Tiers(EVERYTHING, budget).scenarios("tests"):
        seconds += estimated_seconds(drawn, budget)
        if new := [name for name in wanted.keys() - reached.keys() if wanted[name](drawn)]:
            validate(drawn)
            reached |= dict.fromkeys(new, seconds)
        if len(reached) == len(wanted) or seconds > 600:
            break
    assert wanted.keys() - reached.keys() == set()
    assert sum(each <= 120 for each in reached.values()) >= 0.8 * len(wanted)


def test_each_coincidence_turns_up_among_quick_scenarios():
    drawn = sample(EVERYTHING, 600)
    assert [name for name, holds in COINCIDENCES.items() if not any(map(holds, drawn))] == []


def test_small_scenarios_come_first():
    budget = BUDGETS["cpu"]
    first = islice(Tiers(EVERYTHING, budget).scenarios("tests"), 100)
    assert sum(estimated_seconds(each, budget) for each in first) < 10


def test_serving_sizes_can_be_asked_for_at_once():
    least = {"rows": 33, "context": 4100, "tokens": 2049, "steps": 130, "layers": 65}
    first = islice(Tiers(EVERYTHING, BUDGETS["cuda"], sizes="serving").scenarios("tests"), 9)
    for sizes in map(largest_sizes, first):
        assert any(sizes[axis] >= size for axis, size in least.items()), sizes


def test_small_sizes_alone_start_as_a_default_search_does_and_stay_small():
    budget = BUDGETS["cpu"]
    small, both = (Tiers(Supports(), budget, sizes=x).scenarios("tests") for x in ("small", None))
    assert list(islice(small, 50)) == list(islice(both, 50))
    assert sum(estimated_seconds(each, budget) for each in islice(small, 550)) < 50


@pytest.mark.parametrize("key", range(12))
def test_a_backend_that_compiles_each_shape_gets_real_batches_whatever_pages_it_takes(key):
    supports = Supports(page_sizes=[2**power for power in range(21)], compiles_on=["shapes"])
    first = islice(seeded_scenarios(str(key), supports, BUDGETS["cuda"], tier=SMALL), 20)
    assert max(map(context_limit, first)) > 16


def test_a_graph_of_one_long_row_among_many_costs_a_cpu_its_padding():
    rows = [
        row(n, 1, 1 if n else 12_000, range(1, 751) if not n else [751 + n]) for n in range(256)
    ]
    model = {"layers": [layer(q_heads=48)], "pools": [pool(page_size=16, pages=1024)]}
    step, replayed = eager(*rows), replay(*rows, tokens=512, max_q_len=8)
    for device, is_dearer in (("cpu", True), ("cuda", False)):
        costs = [estimated_seconds(scenario(x, **model), BUDGETS[device]) for x in (step, replayed)]
        assert (costs[1] > 10 * costs[0]) == is_dearer
