"""Of the scenarios drawn, the unfamiliar ones run first."""

from itertools import product

from building import eager, layer, pool, row, scenario
from sampling import EVERYTHING, sample

from pagefuzz._search.novelty import Novelty
from pagefuzz._search.traits import hash_of, traits_by_call
from pagefuzz.strategies._costs import BUDGETS


def chosen_from(drawn):
    return [each for each, _ in Novelty(BUDGETS["cpu"]).chosen_from(drawn)]


def decode(kv_len, request=0, **fields):
    step = eager(row(request, 1, kv_len, range(1, 1 + -(-kv_len // 16))))
    return scenario(step, layers=[layer(**fields)], pools=[pool(16, 2 + kv_len // 16)])


def test_a_rare_scenario_runs_wherever_it_is_drawn_and_whatever_it_costs():
    usual = [decode(20, request) for request in range(30)]
    for rare in (decode(20, head_dim=72), decode(70_000)):
        for place in range(10, 20):
            assert rare in chosen_from([*usual[:place], rare, *usual[place:]])


def test_the_largest_so_far_does_not_wait_for_small_novelties():
    novel = [decode(20 + n, head_dim=8 * (n % 30 + 1), window=n + 1) for n in range(60)]
    largest = decode(70_000, head_dim=128)
    assert largest in chosen_from([*novel[:10], largest, *novel[10:]])[:6]


def test_familiar_scenarios_still_get_turns():
    drawn = [decode(20, n) if n % 2 == 0 else decode(n * 16 + 1, head_dim=n) for n in range(120)]
    assert sum(each.steps[0].rows[0].kv_len == 20 for each in chosen_from(drawn)) >= 10


def traits_of(scenarios):
    return {trait for each in scenarios for call in traits_by_call(each) for trait in call}


def test_the_chosen_cover_more_than_as_many_unchosen_and_none_runs_twice():
    drawn = sample(EVERYTHING, 120)
    chosen = chosen_from(drawn)
    assert len(traits_of(chosen)) > max(len(traits_of(drawn[start::2])) for start in range(2))
    assert len(set(map(id, chosen))) == len(chosen) == 60
    assert chosen == chosen_from(drawn)


def test_axes_of_equal_length_are_a_trait():
    axes = ["pages", "slots", "tokens", "heads", "channels"]
    possible = list(product(["NHD", "HND", "q"], axes, axes))

    def equal_axes(heads):
        case = scenario(
            eager(row(0, 1, 3, [1])),
            layers=[layer(q_heads=heads, kv_heads=heads)],
            pools=[pool(page_size=4, pages=9)],
        )
        traits = traits_of([case])
        return {value for value in possible if hash_of(("equal_axes", value)) in traits}

    assert (equal_axes(4), equal_axes(3)) == ({("NHD", "slots", "heads")}, set())


def test_a_wide_layer_does_not_wait_for_small_novelties():
    novel = [decode(20 + n, head_dim=8 * (n % 15 + 1), window=n + 1) for n in range(60)]
    wide = decode(20, q_heads=128, head_dim=512)
    assert wide in chosen_from([*novel[:10], wide, *novel[10:]])[:6]
