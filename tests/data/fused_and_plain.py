"""Compares the Triton kernels with the plain code. Triton must be imported in the right mode."""

import dataclasses
import sys
from functools import partial
from itertools import product
from unittest import mock

import torch
from msgspec.structs import replace
from sampling import WITH_OPERANDS, is_small, sample
from test_data_recipe import RECIPES, history

from pagefuzz import Supports
from pagefuzz._data.inputs import Inputs
from pagefuzz.oracle import _batched, _fused
from pagefuzz.scenario._geometry import mask_kinds

DEVICE = torch.device(sys.argv[2])
INTERPRETED = DEVICE.type == "cpu"
DECLARED = (
    Supports(),
    Supports(logit_error=2**-9, tanh_error=2**-11, rounded_sum=True, roundings=7, fp8_queries=True),
)


def is_cheap(scenario):
    tokens = sum(row.q_len for step in scenario.steps for row in step.rows)
    return is_small(scenario) and tokens * sum(each.q_heads for each in scenario.layers) < 150


def is_cheap_and_has(name, scenario):
    return is_cheap(scenario) and any(getattr(x, name) and not x.topk for x in scenario.layers)


def drawn():
    if not INTERPRETED:
        return sample(
            dataclasses.replace(WITH_OPERANDS, head_scales=True), 40, "cuda", keep=is_small
        )
    rare = sample(WITH_OPERANDS, 4, keep=lambda each: is_cheap(each) and mask_kinds(each.steps))
    for name in ("softcap", "sinks", "alibi", "window"):
        rare += sample(WITH_OPERANDS, 1, keep=partial(is_cheap_and_has, name))
    # The interpreter rounds to bfloat16 wrongly.
    return [replace(x, dtype="float16") for x in rare + sample(WITH_OPERANDS, 16, keep=is_cheap)]


def inputs_of(scenario, fused):
    with mock.patch("pagefuzz._data.inputs.can_fuse", return_value=fused):
        inputs = Inputs(scenario, DEVICE if fused else torch.device("cpu"))
    return inputs, inputs.rows.tokens(range(len(scenario.steps)))


def calls(scenario, fused):
    inputs, tokens = inputs_of(scenario, fused)
    return [inputs.oracle_call(x, tokens, inputs.queries(x, tokens)) for x in inputs.layers]


def data():
    for fields, _ in RECIPES.values():
        long = history(**fields | {"dtype": "float16"})
        both = inputs_of(long, True), inputs_of(long, False)
        for layer in long.layers:
            assert torch.equal(*(inputs.queries(layer, tokens).cpu() for inputs, tokens in both))
    for scenario in drawn():
        for fused, plain in zip(calls(scenario, True), calls(scenario, False), strict=True):
            for name in ("q", "k_cache", "v_cache"):
                ours, theirs = (getattr(each, name).float().cpu() for each in (fused, plain))
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
                yield name


def answers():
    for number, scenario in enumerate(drawn()):
        for call in filter(_fused._is_for_the_kernel, calls(scenario, not INTERPRETED)):
            fused, plain = (
                each.evaluate(call, DECLARED[number % 2]) for each in (_fused, _batched)
            )
            for ours, exact, bound in zip(fused[:2], plain[:2], plain[2:], strict=True):
                close = (ours - exact).abs() <= 1e-4 * bound
                assert (close | ours.isnan() & exact.isnan()).all(), scenario
            # A bound past the dtype's range passes any finite output, whatever its digits.
            most = 2 * torch.finfo(call.q.dtype).max
            bounds = ([bound.clamp(max=most) for bound in each[2:]] for each in (fused, plain))
            torch.testing.assert_close(*bounds, rtol=1e-3, atol=0, equal_nan=True)
            yield from (
                x for x in ("softcap", "sinks", "alibi", "window") if getattr(call.layer, x)
            )
            yield from ["mask"] * (call.mask is not None)


def ratios():
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 9.0])
    for dtype, channels in product((torch.float16, torch.float32), (1, 64, 130)):
        actual = torch.randn(9, 3, channels).to(dtype)
        exact, bound = torch.rand(9, 3, 2 * channels, dtype=torch.float64).to(DEVICE).chunk(2, -1)
        actual[:5, 1, -1], exact[5, 2, 0], bound[6, 0, 0] = odd, torch.nan, torch.nan
        ours, theirs = (x.worst_ratios(actual.to(DEVICE), exact, bound) for x in (_fused, _batched))
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)
        yield str(channels)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(*sorted(set(globals()[sys.argv[1]]())))
