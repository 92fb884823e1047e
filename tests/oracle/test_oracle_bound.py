import math

import pytest
import torch
from dense_cases import Case, random_sequences

from pagefuzz.oracle import reference
from pagefuzz.oracle._bound import error_ratio

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
HEAD_DIM, SCALE = 64, 0.125


def answer_for(q, k, v, scale=SCALE, **options):
    """One row in one page."""
    metadata = (torch.tensor(each) for each in ([[0]], [len(k)], [0, len(q)]))
    return reference(q, k[None], v[None], *metadata, scale, **options)


def worst(out, answer):
    return error_ratio(out, answer.out, answer.out_bound).max().item()


def sequence(keys, dtype, heads=1):
    return random_sequences([(1, keys)], heads, 1, HEAD_DIM, HEAD_DIM, dtype)[0]


def aimed_at(k, *targets):
    keys = k[list(targets)].float()
    keys = keys / keys.square().sum(-1, keepdim=True)
    return (keys.sum(0, keepdim=True) * (math.log(len(k)) + 2) / SCALE).to(k.dtype)


def logits_of(q, k):
    return q[0].float() @ k[:, 0].float().T * SCALE


def one_pass(q, k, v, scale=1.0):
    weights = (logits_of(q, k) * scale).softmax(-1)
    return (weights @ v[:, 0].float()).to(q.dtype)[None]


def rounded_weights(q, k, v):
    """Normalises first, so in fp16 small weights are subnormal."""
    weights = logits_of(q, k).softmax(-1).to(q.dtype).float()
    return (weights @ v[:, 0].float()).to(q.dtype)[None]


def online_base_2(q, k, v, tile=128):
    """As FlashAttention does: exp2, and weights rounded before they meet V."""
    logits = q[0].float() @ k[:, 0].float().T * (SCALE * math.log2(math.e))
    peak, total, sums = torch.tensor(-torch.inf), 0, 0
    for part, values in zip(logits.split(tile, 1), v[:, 0].float().split(tile), strict=True):
        previous, peak = peak, peak.maximum(part.amax(1, keepdim=True))
        weights, rescale = (part - peak).exp2(), (previous - peak).exp2()
        total = total * rescale + weights.sum(1, keepdim=True)
        sums = sums * rescale + weights.to(q.dtype).float() @ values
    return (sums / total).to(q.dtype)[None]


def split_kv(q, k, v):
    """Partial outputs are rounded to the input's dtype, then merged by LSE."""
    parts = list(zip(k.chunk(5), v.chunk(5), strict=True))
    outs = torch.cat([online_base_2(q, *part) for part in parts]).float()
    lses = torch.stack([logits_of(q, keys).logsumexp(-1) for keys, _ in parts])
    return (lses.softmax(0)[..., None] * outs).sum(0, keepdim=True).to(q.dtype)


def hostile_inputs(dtype):
    for keys in (1, 2, 17, 300, 4096):
        q, k, v = sequence(keys, dtype, heads=8)
        shifted_q, shifted_k = q.clone(), k.clone()
        shifted_q[..., 0], shifted_k[..., 0] = -800, 700
        for queries, keys_used in [
            (q, k),
            (q * 0, k),
            (q * 30, k),
            (aimed_at(k, 0, keys - 1), k),
            (shifted_q, shifted_k),
        ]:
            for values in (v, v.abs(), v * 2048, v * 2**-14):
                yield queries, keys_used, values


@DTYPES
def test_honest_implementations_are_within_the_bound_but_not_far_within(dtype):
    ratios = dict.fromkeys((one_pass, rounded_weights, online_base_2, split_kv), 0.0)
    for inputs in hostile_inputs(dtype):
        answer = answer_for(*inputs)
        for kernel, ratio in ratios.items():
            ratios[kernel] = max(ratio, worst(kernel(*inputs), answer))
        lse = logits_of(*inputs[:2]).logsumexp(-1)[None]
        assert error_ratio(lse, answer.lse, answer.lse_bound).max() <= 1
    assert all(0.1 < ratio <= 1 for ratio in ratios.values()), ratios


def test_an_lse_of_rounded_weights_passes_only_if_that_is_declared():
    # Each weight after the first is just past a midpoint of bfloat16, so all round up.
    q, k = torch.zeros(1, 1, HEAD_DIM), torch.zeros(64, 1, HEAD_DIM)
    q[..., 0], k[1:, :, 0] = 1, -1
    q, k, scale = q.bfloat16(), k.bfloat16(), -math.log(0.5 + 2**-9 + 2**-16)
    lse = (k[:, 0, 0].double() * scale).exp().bfloat16().double().sum().log()
    strict, declared = (answer_for(q, k, k, scale, rounded_sum=each) for each in (False, True))
    assert error_ratio(lse, strict.lse, strict.lse_bound) > 1
    assert 0.5 < error_ratio(lse, declared.lse, declared.lse_bound) <= 1
    assert torch.equal(strict.out_bound, declared.out_bound)


@DTYPES
@pytest.mark.parametrize("wrong", [torch.nan, torch.inf, -torch.inf])
def test_one_element_that_is_not_finite_is_wrong(dtype, wrong):
    q, k, v = sequence(9, dtype)
    v = v * 0
    out = one_pass(q, k, v)
    assert worst(out, answer_for(q, k, v)) == 0
    out[0, 0, 5] = wrong
    assert worst(out, answer_for(q, k, v)) == math.inf


@DTYPES
def test_one_aimed_key_in_32768_is_noticed_if_dropped_or_counted_twice(dtype):
    _, k, v = sequence(32768, dtype)
    q = aimed_at(k, 5, 32767)
    answer = answer_for(q, k, v)
    assert worst(one_pass(q, k, v), answer) <= 1
    assert worst(one_pass(q, k[:-1], v[:-1]), answer) > 5
    assert worst(one_pass(q, torch.cat([k, k[-1:]]), torch.cat([v, v[-1:]])), answer) > 5


@DTYPES
def test_a_scale_or_an_output_that_is_a_little_off_is_wrong(dtype):
    q, k, v = sequence(8, dtype, heads=4)
    answer = answer_for(q, k, v)
    assert worst(one_pass(q, k, v, scale=1.05), answer) > 1
    assert worst(answer.out * (1 + 4 * torch.finfo(dtype).eps), answer) > 1


def test_a_float16_kernel_may_not_round_as_bfloat16_does():
    q, k, v = sequence(2, torch.float16, heads=4)
    assert worst(one_pass(q, k, v).bfloat16(), answer_for(q, k, v)) > 1


@DTYPES
def test_the_bound_is_the_documented_formula(dtype):
    q, k, v = (each.to(dtype) for each in (
        torch.full((1, 1, 4), 100.0),
        torch.tensor([[50, -50, 0, 0], [0, 0, 0, 0], [0, 0, 0, -2]])[:, None],
        torch.tensor([1, -3, 1024]).view(3, 1, 1),
    ))  # fmt: skip
    answer = answer_for(q, k, v, scale=0.125)

    weights, values = torch.tensor([0, 0, -25.0]).double().softmax(0), v.flatten().double()
    u = torch.finfo(dtype).eps / 2
    t, delta = u * torch.finfo(dtype).tiny, (2 * math.sqrt(4) + 4 / 2) * 2**-24 * 0.125 * 100 * 100
    expected = (
        (4 * u + 3 * 2**-24) * weights @ values.abs()
        + 2 * weights.clamp(max=t) @ values.abs()
        + 4 * t
        + math.sinh(delta) * (weights @ values**2 - (weights @ values) ** 2).sqrt()
        + 16 * 2**-24 * math.log(2 + math.exp(-25)) * (weights @ values).abs()
    )
    assert answer.out_bound.item() == pytest.approx(expected.item(), rel=1e-9)
    assert answer.lse_bound.item() == pytest.approx(0.002 + 2 * delta, rel=1e-9)


def tensor_core_dot(q, k):
    """Hopper: 16 products and the sum so far are cut to 25 bits below the largest, then added."""
    total = 0.0
    for products in (q.double() * k.double()).split(16):
        terms = [total, *products.tolist()]
        unit = 2.0 ** (math.frexp(max(map(abs, terms)))[1] - 26)
        total = sum(math.trunc(term / unit) for term in terms) * unit
        unit = 2.0 ** (math.frexp(total)[1] - 24)
        total = math.trunc(total / unit) * unit
    return total


def test_logits_from_truncating_tensor_cores_are_within_the_bound():
    ((_, k, v),) = random_sequences([(1, 1)], 1, 1, 256, 8, torch.bfloat16)
    q = k.clone()
    q[..., 0] = k[..., 0] = 1024
    answer = answer_for(q, k, v)
    error = abs(tensor_core_dot(q.flatten(), k.flatten()) * SCALE - answer.lse.item())
    assert 0.1 < error / answer.lse_bound.item() <= 0.5


def test_weights_taken_from_a_float32_lse_need_not_sum_to_1():
    q = torch.tensor([[[-700.0, 1]]]).half()
    k = torch.tensor([[[800.0, 0]], [[800.0, -44.5]]]).half()
    v = torch.ones(2, 1, 1).half()
    logits = logits_of(q, k)
    out = (logits - logits.logsumexp(-1)).exp() @ v[:, 0].float()
    assert (out - 1).abs() > 4 * 2**-11
    assert worst(out[None], answer_for(q, k, v)) <= 1


def test_coarse_logits_pass_only_if_declared():
    q, k, v = sequence(40, torch.float16, heads=8)
    out = (logits_of(q * 8, k).bfloat16().float().softmax(-1) @ v[:, 0].float())[None]
    assert worst(out, answer_for(q * 8, k, v)) > 1
    assert worst(out, answer_for(q * 8, k, v, logit_error=2**-8)) <= 1


@pytest.mark.parametrize(("error", "gap"), [(0.5, 1), (4, 8), (30, 50), (900, 1000)])
def test_a_light_key_may_gain_all_that_coarse_logits_allow(error, gap):
    q, k = torch.ones(1, 1, 1).half(), torch.tensor([2048.0, 2048 - gap]).view(2, 1, 1).half()
    v = torch.tensor([1.0, -1]).view(2, 1, 1).half()
    answer = answer_for(q, k, v, scale=1.0, logit_error=error / 2048)
    logits = k.flatten().double() + torch.tensor([-error, error])
    assert worst((logits.softmax(0) @ v[:, 0].double())[None, None], answer) <= 1
    assert worst(torch.full((1, 1, 1), torch.inf), answer) > 1


def test_a_coarse_tanh_passes_only_if_declared():
    q, k, v = sequence(40, torch.float16, heads=8)
    logits = 50 * (logits_of(q * 64, k) / 50).tanh().half().float()
    out = (logits.softmax(-1) @ v[:, 0].float())[None]
    assert worst(out, answer_for(q * 64, k, v, softcap=50.0)) > 1
    assert worst(out, answer_for(q * 64, k, v, softcap=50.0, tanh_error=2**-11)) <= 1


def test_keys_that_a_query_cannot_see_do_not_widen_its_bound():
    ((q, k, v),) = random_sequences([(2, 6)], 1, 1, 8, 8, torch.float16)
    before = reference(*Case([(q, k, v)], 4, 1.0, {}).paged())
    k[-1], v[-1] = 1000, 1000
    after = reference(*Case([(q, k, v)], 4, 1.0, {}).paged())
    assert torch.equal(after.out_bound[0], before.out_bound[0])
    assert torch.equal(after.lse_bound[0], before.lse_bound[0])
