"""Combinations that a backend rules out are refused, and never drawn."""

from itertools import islice

import pytest
from building import eager, layer, row, scenario
from hypothesis import given
from msgspec.structs import replace
from sampling import sample, seeded

from pagefuzz import Supports
from pagefuzz.backends._runner import kernel_traits
from pagefuzz.scenario._supports import refusal
from pagefuzz.strategies import scenarios
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios

LIMITS = {"sinks": {"dtypes": ["bfloat16"], "q_heads": range(1, 9), "softcap": False}}
SUPPORTS = Supports(sinks=True, softcap=True, limits_with=LIMITS)


def test_the_feature_keeps_to_its_limits_and_other_layers_do_not():
    seen = {
        (bool(each.sinks), case.dtype == "float16" or each.q_heads > 8 or bool(each.softcap))
        for case in sample(SUPPORTS, 150)
        for each in case.layers
        if each.kv_heads
    }
    assert seen == {(True, False), (False, False), (False, True)}


@seeded(40)
@given(scenarios(SUPPORTS))
def test_hypothesis_keeps_to_them_too(case):
    assert refusal(SUPPORTS, case) is None


@pytest.mark.parametrize("compiles_on", [[], ["shapes"]])
def test_an_fp8_cache_keeps_to_the_limits_of_the_engines_flash_attention(compiles_on):
    traits = kernel_traits("flash_attn") | {"compiles_on": compiles_on}
    supports = Supports(cache_dtypes=["float8_e4m3fn"], head_dims=[24, 32], **traits)
    streams = (seeded_scenarios(str(key), supports, BUDGETS["cpu"]) for key in range(60))
    drawn = [case for stream in streams for case in islice(stream, 2)]
    in_fp8 = {(case.dtype, x.head_dim) for case in drawn for x in case.layers if x.cache_dtype}
    assert in_fp8 == {("bfloat16", 32)}


def test_a_refusal_names_the_combination():
    case = scenario(eager(row(0, 1, 2, [1])), layers=[layer(sinks=(1.0, 1.0))])
    assert refusal(SUPPORTS, replace(case, dtype="bfloat16")) is None
    assert refusal(SUPPORTS, replace(case, dtype="float16")) == "sinks with dtype float16"
    capped = replace(case, layers=(replace(case.layers[0], softcap=5.0),))
    assert refusal(SUPPORTS, capped) == "sinks with a soft cap"


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (["sinks"], "must be as in"),
        ({"sink": {}}, "the choices are"),
        ({"sinks": {"max_rows": 2}}, "cannot limit"),
        ({"sinks": {"q_heads": [0]}}, "positive integers"),
        ({"sinks": {"dtypes": ["float16"]}, "softcap": {"dtypes": ["bfloat16"]}}, "leave a dtype"),
    ],
)
def test_bad_limits_are_an_error(limits, message):
    with pytest.raises(ValueError, match=message):
        Supports(limits_with=limits)
