"""ALiBi, masks, and FP8, latent and shared caches: drawn when declared, and valid."""

import re
from dataclasses import replace

import pytest
from building import eager, layer, row, scenario
from input_classes import any_call, any_layer, any_row, any_step, layers_differ_in, live
from msgspec import structs
from sampling import EVERYTHING, WITH_OPERANDS, sample

from pagefuzz._errors import BadField
from pagefuzz.scenario._geometry import mask_kind
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate


def any_mask(holds):
    return any_row(lambda each: each.mask and holds(each.mask))


def any_reader(holds):
    return lambda s: any(holds(x, y) for x in s.layers for y in s.layers if x.shares_cache == y.id)


def branches(row):
    return row.mask and mask_kind(row) == "tree" and "0" in row.mask[-1]


CLASSES = {
    "ALiBi with grouped heads": any_layer(lambda x: x.alibi and x.group > 1),
    "ALiBi with a window": any_layer(lambda x: x.alibi and x.window),
    "ALiBi after a context": any_call(lambda r, x, _: x.alibi and 1 < r.q_len < r.kv_len),
    "queries that cross into the next chunk": any_call(
        lambda r, x, _: x.chunk and (r.kv_len - r.q_len) // x.chunk < (r.kv_len - 1) // x.chunk
    ),
    "a context that ends with its chunk": any_call(
        lambda r, x, _: x.chunk and x.chunk > 8 and not r.kv_len % x.chunk
    ),
    "chunks of whole pages": any_call(
        lambda r, x, p: (
            x.chunk and r.kv_len > x.chunk >= p.page_size > 1 and not x.chunk % p.page_size
        )
    ),
    "e4m3": any_layer(lambda x: x.cache_dtype == "float8_e4m3fn"),
    "e5m2": any_layer(lambda x: x.cache_dtype == "float8_e5m2"),
    "unlike K and V scales": any_layer(lambda x: x.cache_dtype and 1 != x.k_scale != x.v_scale),
    "scales on a 16-bit cache": any_layer(lambda x: not x.cache_dtype and x.k_scale != 1),
    "scales differ by layer": layers_differ_in("k_scale"),
    "a latent cache": any_layer(lambda x: x.latent),
    "a latent cache in FP8": any_layer(lambda x: x.latent and x.cache_dtype),
    "a shared cache": any_reader(lambda reader, owner: True),
    "a reader with its own window": any_reader(lambda reader, owner: reader.window != owner.window),
    "a tree that branches": any_row(branches),
    "a mask over the context": any_mask(lambda mask: "0" in mask[0][: -len(mask)]),
    "a mask that looks ahead": any_mask(lambda mask: len(mask) > 1 and mask[0][-1] == "1"),
    "a mask with a window": any_call(lambda r, x, _: r.mask and x.window),
    "a mask in a graph": any_step(lambda step: step.bucket and any(r.mask for r in step.rows)),
    "rows with and without masks": any_step(lambda x: len({not r.mask for r in live(x)}) == 2),
}


def test_each_class_is_reached_and_every_draw_is_valid():
    drawn = sample(WITH_OPERANDS, 700)
    for each in drawn:
        validate(each)
        assert refusal(WITH_OPERANDS, each) is None
    counts = {name: sum(bool(holds(each)) for each in drawn) for name, holds in CLASSES.items()}
    assert {name: count for name, count in counts.items() if not 2 <= count < 350} == {}


def test_none_is_drawn_unless_it_is_declared():
    drawn = sample(EVERYTHING, 100)
    assert [name for name, holds in CLASSES.items() if any(map(holds, drawn))] == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "narrowing",
    [
        {"head_dims": (), "head_dim_pairs": (), "latent_dims": [(576, 512)], "groups": [16, 128]},
        {"masks": ["tree"], "max_q_len": 5, "uniform_q_len": True, "padding": ["dummy_page"]},
        {"cache_dtypes": ["float8_e5m2"], "max_q_len": 1},
    ],
    ids=["latent only", "trees only", "one FP8 format"],
)
def test_draws_keep_within_a_narrow_declaration(narrowing, device):
    supports = replace(WITH_OPERANDS, **narrowing)
    for each in sample(supports, 40, device):
        validate(each)
        assert refusal(supports, each) is None


def masked(*mask, request=0):
    return structs.replace(row(request, 2, 3, [0 if request is None else 1]), mask=mask)


ROW, SLOPES = row(0, 2, 3, [1]), (0.5, 0.25)
READER = layer(id=1, shares_cache=0)
BAD_LAYERS = {
    "layers[0].alibi: expected 2 numbers": [layer(alibi=(0.5,))],
    "layers[0].alibi: expected 2 numbers from 0": [layer(alibi=(0.5, -1.0))],
    "layers[0].alibi: ALiBi with sinks": [layer(alibi=SLOPES, sinks=(0.0, 0.0))],
    "layers[0].k_scale: 0.0 is outside": [layer(k_scale=0.0)],
    "layers[0].v_scale: nan is outside": [layer(v_scale=float("nan"))],
    "layers[0].latent: a latent cache has one KV": [layer(latent=True, v_head_dim=8, kv_heads=2)],
    "layers[0].latent: a latent cache has one KV head, and a v_head_dim": [layer(latent=True)],
    "layers[0].v_scale: a latent cache has one": [layer(latent=True, v_head_dim=8, v_scale=2.0)],
    "layers[0].shares_cache: no earlier layer 1": [layer(shares_cache=1), layer(id=1)],
    "layers[1].shares_cache: no earlier layer 0": [layer(kv_heads=0), READER],
    "layers[2].shares_cache: no earlier layer 1": [layer(), READER, layer(id=2, shares_cache=1)],
    "layers[1].k_scale: it must be 2.0, as in layer 0": [layer(k_scale=2.0), READER],
    "layers[1].kv_heads: it must be 2, as in layer 0": [layer(kv_heads=2), READER],
}
BAD_ROWS = {
    "rows[0].mask: expected 2 lines": [masked("11")],
    "rows[0].mask: expected 2 lines, one a query": [masked()],
    "rows[0].mask[0]: a line covers the row's last keys, so it has 2": [masked("1", "1")],
    "rows[0].mask[0]: a line covers the row's last keys": [masked("1111", "1111")],
    "rows[0].mask[1]: expected 2 of 0 and 1": [masked("10", "111")],
    "rows[0].mask[1]: expected 3 of 0 and 1": [masked("110", "1x1")],
    "rows[0].mask[0]: a query must see its own key": [masked("101", "111")],
    "rows[1].mask: a padding row has no mask": [ROW, masked("10", "11", request=None)],
}


@pytest.mark.parametrize("message", BAD_LAYERS | BAD_ROWS)
def test_the_validator_names_the_field_and_the_cause(message):
    with pytest.raises(BadField, match=re.escape(message)):
        scenario(eager(*BAD_ROWS.get(message, [ROW])), layers=BAD_LAYERS.get(message))


def test_a_mask_and_alibi_do_not_go_together():
    with pytest.raises(BadField, match=r"rows\[0].mask: ALiBi with a mask"):
        scenario(eager(masked("10", "11")), layers=[layer(alibi=SLOPES)])
