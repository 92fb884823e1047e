"""A write to an FP8 cache must round to nearest and saturate. How it gets there is free."""

import pytest
import torch
from building import layer, scenario
from msgspec.structs import replace
from offenders import STEPS, assert_clean, only_failure, run

from pagefuzz.backends.tiled import Tiled
from pagefuzz.scenario import Data

CACHE_DTYPES = pytest.mark.parametrize("cache_dtype", ["float8_e4m3fn", "float8_e5m2"])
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
    value_scale = 1.0 if cache_dtype == "float8_e4m3fn" else 128.0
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
