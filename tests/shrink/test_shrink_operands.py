"""ALiBi, masks and special caches go unless the failure needs them."""

import pytest
from building import eager, layer, row, scenario
from culprits import anywhere, in_a_call, shrunk
from msgspec.structs import replace
from sampling import WITH_OPERANDS

CACHE = {"head_dim": 72, "v_head_dim": 64, "latent": True, "cache_dtype": "float8_e5m2"}
CACHE |= {"k_scale": 0.75, "v_scale": 0.75}
ROWS = row(0, 4, 11, [5, 2, 7]), row(1, 3, 6, [9, 1])
TREE, CUSTOM = ("1000", "1100", "1010", "0001"), ("01100", "10010", "00111")
MASKED = scenario(
    eager(replace(ROWS[0], mask=TREE), replace(ROWS[1], mask=CUSTOM)),
    layers=[layer(id=2, **CACHE), layer(id=5, shares_cache=2, **CACHE)],
)
SLOPED = scenario(eager(*ROWS), layers=[replace(each, alibi=(0.5, 0.25)) for each in MASKED.layers])
NAMES = {
    "masked": "a mask",
    "alibi": "ALiBi",
    "fp8": "an FP8 cache",
    "cache_scales": "cache scales",
    "latent": "a latent cache",
    "shared_cache": "a shared cache",
}


def facts_held(case):
    return {fact for fact in NAMES if in_a_call(lambda facts, fact=fact: facts[fact])(case)}


@pytest.mark.parametrize("start", [MASKED, SLOPED])
def test_all_go_when_none_is_needed(start):
    assert len(facts_held(start)) == 5
    best, needs = shrunk(in_a_call(lambda facts: True), start, WITH_OPERANDS)
    assert (facts_held(best), needs) == (set(), set())


@pytest.mark.parametrize("fact", NAMES)
def test_only_the_one_that_is_needed_stays_and_is_named(fact):
    start = SLOPED if fact == "alibi" else MASKED
    best, needs = shrunk(in_a_call(lambda facts: facts[fact]), start, WITH_OPERANDS)
    assert facts_held(best) == {fact}
    assert needs & set(NAMES.values()) == {NAMES[fact]}
    assert [(each.q_len, each.kv_len) for each in best.steps[0].rows] == [(1, 1)]


@pytest.mark.parametrize(
    ("holds", "smallest"),
    [
        (lambda mask: len(mask) > 1 and mask[-1][-2] == "0", ("10", "01")),
        (lambda mask: "0" in mask[0][: -len(mask)], ("01",)),
    ],
    ids=["siblings", "a hidden key of the context"],
)
def test_a_mask_shrinks_to_the_bit_that_matters(holds, smallest):
    def culprit(case):
        return any(each.mask and holds(each.mask) for step in case.steps for each in step.rows)

    best, _ = shrunk(anywhere(culprit), MASKED, WITH_OPERANDS)
    assert [each.mask for each in best.steps[0].rows] == [smallest]
