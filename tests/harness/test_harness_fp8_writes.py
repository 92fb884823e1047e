"""A write to a cache of 8 bits must round to nearest and saturate. How it gets there is free."""

from typing import get_args

import pytest
import torch
from building import layer, scenario
from msgspec.structs import replace
from offenders import STEPS, assert_clean, only_failure, run

from pagefuzz.backends.tiled import Tiled
from pagefuzz.scenario import Data
from pagefuzz.scenario._types import CacheDType

CACHE_DTYPES = pytest.mark.parametrize("cache_dtype", get_args(CacheDType))
E4M3 = torch.float8_e4m3fn
DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def saturated(numbers, dtype):
    return numbers.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def by_reciprocal(new, scale, dtype):
    return saturated(new.float() * (1 / scale), dtype)


def in_16_bits(new, scale, dtype):
    return saturated(new / scale, dtype)


def ties_away_from_zero(new, scale, dtype):
    return saturated(new.float() / scale * (1 + 2**-20), dtype)


def truncated(new, scale, dtype):
    exact = new.float() / scale
    nearest = saturated(exact, dtype)
    too_far = nearest.float().abs() > exact.abs() * (1 + 2**-7)
    return (nearest.view(torch.uint8) - too_far.byte()).view(dtype)


def unsaturated(new, scale, dtype):
    exact = new.float() / scale
    return exact.masked_fill(exact.abs() > 1.2 * torch.finfo(dtype).max, torch.nan).to(dtype)


def writing(convert):
    class Writer(Tiled):
        def write(self, layer, k, v):
            slots, scales = self.batch.slots[0], (layer.k_scale, layer.v_scale)
            for cache, new, scale in zip(self.cache[layer.id], (k, v), scales, strict=True):
                cache[slots // 4, slots % 4] = convert(new, scale, cache.dtype)

    return Writer


def history(dtype, cache_dtype):
    """Some of its values are past the range."""
    value_scale = 128.0 if cache_dtype == "float8_e5m2" else 1.0
    layers = [layer(cache_dtype=cache_dtype, k_scale=0.3, v_scale=3 / 1024)]
    data = Data(value_scale=value_scale)
    return scenario(*STEPS, layers=layers, dtype=dtype, data=data, off_grid=True)


@DTYPES
@CACHE_DTYPES
@pytest.mark.parametrize("convert", [by_reciprocal, in_16_bits, ties_away_from_zero])
def test_each_honest_conversion_passes(convert, cache_dtype, dtype):
    assert_clean(run(writing(convert), history(dtype, cache_dtype)))


@DTYPES
@CACHE_DTYPES
@pytest.mark.parametrize(("convert", "words"), [(truncated, "round"), (unsaturated, "saturate")])
def test_a_wrong_conversion_shows_only_off_the_grid(convert, words, cache_dtype, dtype):
    case = history(dtype, cache_dtype)
    failure = only_failure(run(writing(convert), case))
    assert (failure.check, failure.diagnosis.kind) == ("cache", "wrong_conversion")
    assert failure.diagnosis.text.startswith(f"did not {words} ")
    assert_clean(run(writing(convert), replace(case, off_grid=False)))


def with_token_scales(kind, dtype="float16", storage="separate"):
    case = scenario(*STEPS, layers=[layer(token_scales=kind)], dtype=dtype, off_grid=True)
    return replace(case, pools=(replace(case.pools[0], storage=storage),))


@DTYPES
@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn"])
def test_a_write_with_token_scales_must_round_too(kind, dtype):
    class Truncates(Tiled):
        def write(self, layer, k, v):
            scale = k.float().abs().amax(-1, keepdim=True) / (127 if kind == "int8" else 448)
            numbers = (k / scale).trunc() if kind == "int8" else truncated(k, scale, E4M3).float()
            super().write(layer, (numbers * scale).to(k.dtype), v)

    case = with_token_scales(kind, dtype)
    assert_clean(run(Tiled, case))
    failure = only_failure(run(Truncates, case))
    assert failure.diagnosis.text.startswith(f"did not round to the nearest {kind} number")
    assert_clean(run(Truncates, replace(case, off_grid=False)))


@pytest.mark.parametrize("storage", ["separate", "fused"])
@pytest.mark.parametrize("name", ["k", "v_scale_cache"])
@pytest.mark.parametrize("is_before", [True, False])
def test_a_cache_with_token_scales_has_canaries(storage, name, is_before):
    class Overruns(Tiled):
        def write(self, layer, k, v):
            super().write(layer, k, v)
            pages = getattr(self.cache[layer.id], name)
            offset = pages.storage_offset() + pages.stride(0) * (-1 if is_before else len(pages))
            pages.as_strided((1,), (1,), offset).zero_()

    failure = only_failure(run(Overruns, with_token_scales("int8", storage=storage)))
    assert (failure.check, "next to the cache" in failure.message) == ("guards", True)
