"""Stored fixtures mean these tensors. If a checksum changes, the change needs a new recipe."""

from hashlib import sha256

import pytest
from building import eager, layer, pool, row, scenario
from scenario_data import seen_by_a_backend

from pagefuzz.scenario import Data


def history(dtype="float16", **fields):
    """A long row, a shared prefix, a rejected draft, a hole, padding and two pools."""
    return scenario(
        eager(
            row(3, 4, 9100, range(10, 200), [*[-1] * 2200, *range(100, 175)]),
            row(None, 1, 0, [], []),
            row(0, 9, 9, [5], [6, 7, 2]),
        ),
        eager(row(0, 2, 10, [5], [6, 7, 2]), row(7, 3, 52, [10, 1], range(20, 33))),
        layers=[
            layer(q_heads=32, kv_heads=2, head_dim=8),
            layer(id=5, q_heads=16, head_dim=24, v_head_dim=5, pool=1, window=200, causal=False),
        ],
        pools=[pool(page_size=48, pages=201), pool(pages=2400, pages_per_block=2)],
        dtype=dtype,
        **fields,
    )


def checksum(calls):
    digest = sha256()
    for call in calls:
        for tensor in (call.q, call.k, call.v, call.table):
            # Adding zero and naming NaN leave one bit pattern for each value.
            digest.update((tensor.float().nan_to_num(1e9) + 0.0).numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:16]


RECIPES = {
    "aimed": ({"data": Data(seed=1)}, "48c00ab06ec590f0"),
    "bfloat16": ({"data": Data(seed=2**32 - 1, gain=4.0), "dtype": "bfloat16"}, "51ae018e25cf7903"),
    "flat": ({"data": Data(queries="flat", values="spiky", value_scale=2**-8)}, "7ba995eeb749c9b1"),
    "comb": ({"data": Data(seed=3, queries="comb", values="spiky")}, "c2b7689c445ac990"),
    "shifted": ({"data": Data(queries="plain", logit_shift=-70_000.0)}, "05b06838a3e85f68"),
    "junk": ({"nan_free_pages": True, "nan_tails": True, "filler": "negative"}, "c65ab1d04f275f4f"),
    "every bit": ({"data": Data(recipe=2, seed=1)}, "b8d28b767d23d5fe"),
    "float32": ({"data": Data(recipe=2, values="spiky"), "dtype": "float32"}, "47cdf0027374d075"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_not_changed(name):
    fields, expected = RECIPES[name]
    assert checksum(seen_by_a_backend(history(**fields))) == expected
