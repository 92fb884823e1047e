"""A backend is tested on whole forms of a model, and the verdict can say which."""

import pytest
from test_model_config import DEEPSEEK, GEMMA_3N, GPT_OSS, LLAMA, saved

from pagefuzz import Supports
from pagefuzz._errors import UsageError
from pagefuzz._store.model_fit import fit_model
from pagefuzz._store.model_layers import layout_of

GEMMA_4 = saved("gemma4_text", num_hidden_layers=6)


def fit(config, kept=None, **declared):
    return fit_model(
        layout_of(config).forms, Supports(**declared | (kept or {})), Supports(**declared)
    )


def test_each_kind_of_layer_is_listed():
    result = fit(GPT_OSS, window=True, sinks=True)
    heads = "64 query and 8 KV heads of 64, scale 0.125"
    assert result.tested == (
        "the model, at tensor-parallel sizes 1, 2, 4, 8, 16:",
        f"  12 layers (0, 2, 4, 6, ..., 22): {heads}, a window of 128, sinks",
        f"  12 layers (1, 3, 5, 7, ..., 23): {heads}, sinks",
    )
    assert result.not_tested == ()
    ranks = [(model[0].q_heads, model[0].kv_heads, len(model[0].sinks)) for model in result.models]
    assert ranks == [(64, 8, 64), (32, 4, 32), (16, 2, 16), (8, 1, 8), (4, 1, 4)]


def test_one_layer_that_the_backend_cannot_take_is_an_error():
    with pytest.raises(UsageError, match="layer 5 has head size 512, which the backend does not"):
        fit(GEMMA_4, window=True, head_dims=[128, 256])


def test_so_is_one_that_the_search_leaves_out():
    with pytest.raises(UsageError, match=r"layer 5 has head size 512, .* this search leaves out"):
        fit(GEMMA_4, {"head_dims": [256]}, window=True, head_dims=[256, 512])


@pytest.mark.parametrize(
    ("config", "declared", "tested", "not_tested"),
    [
        (DEEPSEEK, {"head_dim_pairs": [(192, 128)]}, "prefill shape", "absorbed MLA: layer 0"),
        (DEEPSEEK, {"latent_dims": [(576, 512)]}, "absorbed MLA", "prefill shape: layer 0"),
        (GEMMA_3N, {"window": True}, "a cache for each layer", "layer 20 has a shared cache"),
        (LLAMA, {"groups": [4]}, "sizes 1, 2, 4, 8:", "size 16: layer 0 has a group of 2"),
    ],
)
def test_a_form_that_is_left_out_is_named(config, declared, tested, not_tested):
    result = fit(config, **declared)
    assert tested in result.tested[0]
    (line,) = result.not_tested
    assert not_tested in line
