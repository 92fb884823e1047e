"""The keys and values of FP8, latent and shared caches."""

import numpy as np
import pytest
import torch
from building import layer

from pagefuzz._data.vectors import Vectors
from pagefuzz.scenario import Data
from pagefuzz.strategies._layer_layouts import CACHE_SCALES

TOKENS = np.arange(40)


def vectors(of, dtype=torch.float16, **data):
    return Vectors(Data(**data), of, dtype, torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cache_dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_an_fp8_cache_holds_the_new_tokens_exactly(dtype, cache_dtype):
    for scales in zip(CACHE_SCALES, reversed(CACHE_SCALES), strict=True):
        made = vectors(layer(cache_dtype=cache_dtype, k_scale=scales[0], v_scale=scales[1]), dtype)
        given = made.pair(TOKENS)
        for new, stored, scale in zip(given, made.stored(*given), scales, strict=True):
            assert stored.dtype == getattr(torch, cache_dtype)
            assert torch.equal(stored.double() * scale, new.double())
            assert len(new.unique()) > 8


@pytest.mark.parametrize(
    "data",
    [{}, {"logit_shift": 99}, *({"queries": each, "values": "spiky"} for each in ("flat", "comb"))],
)
def test_latent_values_are_the_first_channels_of_the_keys(data):
    made = vectors(layer(v_head_dim=12, latent=True), **data)
    assert torch.equal(made.pair(TOKENS)[1], made.pair(TOKENS)[0][..., :12])


def test_a_reader_has_its_owners_keys_and_values_and_queries_of_its_own():
    owner, reader, other = map(vectors, [layer(), layer(id=1, shares_cache=0), layer(id=1)])
    assert torch.equal(reader.pair(TOKENS)[0], owner.pair(TOKENS)[0])
    assert torch.equal(reader.pair(TOKENS)[1], owner.pair(TOKENS)[1])
    assert not torch.equal(other.pair(TOKENS)[0], owner.pair(TOKENS)[0])
    assert not torch.equal(reader.plain_queries(TOKENS), owner.plain_queries(TOKENS))
