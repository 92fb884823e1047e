"""A kernel that multiplies in FP8 is judged by FP8's bound, which still shows one lost key."""

import pytest
import torch
from building import eager, layer, pool, row, scenario
from msgspec.structs import replace
from tensor_cores import fp8_dots

import pagefuzz
from pagefuzz.scenario import Data
from pagefuzz.testing import check


def in_fp8(declared, lost=None):
    @pagefuzz.supports(fp8_queries=declared, max_q_len=1, devices=["cpu"])
    def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, k_scale, v_scale):
        fp8, length = k_cache.dtype, int(kv_lens[0])
        k, v = (
            each.float()[page_table[0]].flatten(0, 1)[:length, 0] for each in (k_cache, v_cache)
        )
        logits = fp8_dots(q[0].to(fp8), k) * (scale * k_scale)
        if lost is not None:
            logits[:, lost] = -torch.inf
        weights = (logits - logits.amax(-1, keepdim=True)).exp()
        out = (256 * weights).to(fp8).float() / 256 @ v / weights.sum(-1, keepdim=True)
        return (out * v_scale)[None].to(q.dtype)

    return attention


def decode(cache_dtype, kv_len):
    pages = -(-kv_len // 16)
    return scenario(
        eager(row(0, 1, kv_len, range(1, pages + 1))),
        layers=[layer(q_heads=64, kv_heads=1, head_dim=128, cache_dtype=cache_dtype, k_scale=0.5)],
        pools=[pool(page_size=16, pages=pages + 1, scratch_page=0)],
    )


@pytest.mark.parametrize("kv_len", [40, 4100])
@pytest.mark.parametrize("cache_dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_only_rounding_is_allowed_and_only_if_declared(cache_dtype, kv_len):
    case = decode(cache_dtype, kv_len)
    check(in_fp8(True), case)
    for wrong in (in_fp8(False), in_fp8(True, lost=0), in_fp8(True, lost=-1)):
        with pytest.raises(AssertionError, match="wrong output"):
            check(wrong, case)


def test_an_lse_may_lose_all_that_the_cores_can_cut_and_no_more():
    """Every product loses most of a unit, and all have one sign."""
    case = scenario(
        eager(row(0, 1, 2, [1])),
        layers=[layer(0, 1, 1, 160, scale=0.11858541225631422, cache_dtype="float8_e4m3fn")],
        pools=[pool(page_size=16, pages=2)],
        dtype="bfloat16",
        data=Data(logit_shift=120.0),
    )
    lses = []

    def with_lse(error):
        @pagefuzz.supports(fp8_queries=True, devices=["cpu"])
        def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, k_scale, v_scale):
            k, v = (each[1, :2, 0].float() for each in (k_cache, v_cache))
            logits = fp8_dots(q[0], k) * scale
            lses.append(logits.logsumexp(-1)[None])
            return (logits.softmax(-1) @ v)[None].to(q.dtype), lses[-1] + error

        return attention

    check(with_lse(0), case)
    # What FlashAttention 3 returned on an H200, for an exact 128.645.
    assert lses[0].item() == pytest.approx(127.334, abs=1e-3)
    with pytest.raises(AssertionError, match="wrong LSE"):
        check(with_lse(-1.3), case)


@pytest.mark.parametrize("shift", [20.0, -120.0, 1500.0])
def test_the_truncation_beside_one_large_product_is_allowed(shift):
    check(in_fp8(True), replace(decode("float8_e4m3fn", 40), data=Data(logit_shift=shift)))
