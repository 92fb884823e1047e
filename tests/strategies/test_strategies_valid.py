"""Whatever is drawn is valid, and within what the backend declares."""

import pytest
from sampling import EVERY_FEATURE, EVERYTHING, sample

from pagefuzz import Supports
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

NARROWINGS = {
    "nothing": {},
    "decode only": {"max_q_len": 1, "uniform_q_len": True, "padding_tokens": False},
    "uniform verify": {"max_q_len": 5, "uniform_q_len": True, "padding": ["dummy_page"]},
    "uniform, any length": {"uniform_q_len": True, "max_kv_len": 100},
    "no padding": {"padding": [], "padding_tokens": False},
    "padding tokens alone": {"padding": []},
    "rows with no context": {"padding": ["no_context"], "max_q_len": 3},
    "rows with no queries": {"padding": ["no_queries", "dummy_page"], "padding_tokens": False},
    "one row": {"max_rows": 1},
    "three rows": {"max_rows": 3, "max_q_len": 17},
    "one token": {"max_kv_len": 1},
    "less than a page": {"max_kv_len": 7, "page_sizes": [16]},
    "large pages": {"page_sizes": range(256, 4097, 256), "head_dims": range(8, 257, 8)},
    "token pages": {"page_sizes": [1], "groups": [7], "head_dims": [72]},
    "latent heads": {"head_dims": [576], "head_dim_pairs": [(576, 512)], "groups": [128]},
    "few query heads": {"q_heads": range(1, 7)},
    "odd head counts": {"q_heads": [18, 36, 200], "kv_heads": [9, 25]},
    "small logits": {"max_logit": 50},
    "a pool of three pages": {"max_pool_tokens": 48, "page_sizes": [16]},
    "small pool": {"max_pool_tokens": 256},
    "one layout": {
        "layouts": ["HND"],
        "storages": ["interleaved"],
        "dtypes": ["bfloat16"],
        "strided_q": False,
        "tolerates": ["nan_tails"],
    },
}


def assert_within(supports, scenario):
    """Said again without `refusal`, which could be wrong in the same way as the strategies."""
    rows = [row for step in scenario.steps for row in step.rows]
    layers = [layer for layer in scenario.layers if layer.kv_heads]
    largest = {
        "max_q_len": [row.q_len for row in rows]
        + [step.bucket.max_q_len for step in scenario.steps if step.bucket],
        "max_kv_len": [row.kv_len + scenario.spare_context for row in rows],
        "max_rows": [len(step.rows) for step in scenario.steps],
        "max_pool_tokens": [pool.pages * pool.page_size for pool in scenario.pools],
    }
    for name, sizes in largest.items():
        assert max(sizes) <= (getattr(supports, name) or max(sizes)), name
    used = {
        "dtypes": [scenario.dtype],
        "head_dims": [layer.head_dim for layer in layers if not layer.v_head_dim],
        "groups": [layer.q_heads // layer.kv_heads for layer in layers],
        "q_heads": [layer.q_heads for layer in layers],
        "kv_heads": [layer.kv_heads for layer in layers],
        "page_sizes": [scenario.pools[x.pool].page_size // (x.cp_size or 1) for x in layers],
        "layouts": [pool.layout for pool in scenario.pools],
        "storages": [pool.storage for pool in scenario.pools],
        "padding": ["no_context" for row in rows if not row.kv_len]
        + ["no_queries" for row in rows if not row.q_len]
        + ["dummy_page" for row in rows if row.request is None and row.kv_len],
    }
    for name, values in used.items():
        allowed = getattr(supports, name)
        assert allowed is None or all(value in allowed for value in values), name
    if supports.uniform_q_len:
        assert all(len({row.q_len for row in step.rows}) == 1 for step in scenario.steps)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("narrowing", NARROWINGS)
def test_scenarios_are_valid_and_within_the_declaration(narrowing, device):
    supports = Supports(**EVERY_FEATURE | NARROWINGS[narrowing])
    for scenario in sample(supports, 40 if device == "cpu" else 15, device, key=narrowing):
        validate(scenario)
        assert refusal(supports, scenario) is None
        assert_within(supports, scenario)


def test_with_no_declaration_nothing_optional_is_drawn():
    for scenario in sample(None, 100):
        validate(scenario)
        assert not any(step.bucket for step in scenario.steps)
        assert not any((scenario.nan_free_pages, scenario.nan_tails, scenario.knobs))
        assert scenario.filler != "negative"
        for layer in scenario.layers:
            options = (layer.window, layer.softcap, layer.sinks, layer.v_head_dim, layer.causal)
            assert options == (None, None, None, None, True)


def test_the_key_alone_decides_what_is_drawn():
    first = sample(EVERYTHING, 10, key="one")
    assert sample(EVERYTHING, 10, key="one") == first
    assert sample(EVERYTHING, 10, key="two") != first
