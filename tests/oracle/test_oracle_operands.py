"""ALiBi, masks, and FP8 and latent caches, against attention on dense sequences."""

import math
from random import Random

import pytest
import torch
from building import layer, row
from dense_cases import Case, assert_same, cases, cut_at, dense_attention
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import seeded

from pagefuzz._data.masks import row_mask
from pagefuzz.oracle import paged_attention, reference
from pagefuzz.oracle._quantization import quantized

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def assert_both_forms_give(expected, arguments, options):
    assert_same(paged_attention(*arguments, **options), expected)
    assert_same(reference(*arguments, **options)[:2], expected)
    with cut_at(64):
        assert_same(reference(*arguments, **options)[:2], expected)


@seeded(30)
@given(cases())
def test_alibi(case):
    slopes = [0.7**head for head in range(case.sequences[0][0].shape[1])]
    case.options |= {"sinks": None, "alibi": slopes}
    assert_both_forms_give(case.dense(), case.paged(), case.options)


@seeded(30)
@given(cases())
def test_a_mask_is_the_whole_rule(case):
    """Each query is answered alone, from a copy of just the keys that it sees."""
    rng, window = Random(case.seed), case.options["window"]
    width = max(len(k) for _, k, _ in case.sequences) + 2
    lines, answers = [], []
    for q, k, v in case.sequences:
        first = max(0, len(k) - len(q) + 1 - window) if window else 0
        for token in range(len(q)):
            own = len(k) - len(q) + token
            seen = [key for key in range(first, len(k)) if key == own or rng.random() < 0.5]
            lines.append([key in seen for key in range(width)])
            rest = {name: case.options[name] for name in ("softcap", "sinks")}
            answers.append(dense_attention(q[token, None], k[seen], v[seen], case.scale, **rest))
    expected = tuple(map(torch.cat, zip(*answers, strict=True)))
    assert_both_forms_give(expected, case.paged(), case.options | {"mask": torch.tensor(lines)})


@seeded(30)
@given(cases(), st.sampled_from(FP8), st.floats(0.02, 4), st.floats(0.02, 4))
def test_an_fp8_cache_and_its_scales(case, dtype, k_scale, v_scale):
    def on_the_grid(half, scale):
        return (half.double() / scale).to(dtype).double()

    stored = [(q, on_the_grid(k, k_scale), on_the_grid(v, v_scale)) for q, k, v in case.sequences]
    meant = [(q, k * k_scale, v * v_scale) for q, k, v in stored]
    expected = Case(meant, case.page_size, case.scale, case.options).dense()
    q, k_cache, v_cache, *rest = Case(stored, case.page_size, case.scale, case.options).paged()
    options = case.options | {"k_scale": k_scale, "v_scale": v_scale}
    assert_both_forms_give(expected, (q, k_cache.to(dtype), v_cache.to(dtype), *rest), options)


def test_absorbed_decode_on_a_latent_cache_is_the_models_own_attention():
    heads, rank, rope, dim = 3, 8, 2, 4
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, heads, dim), (2, heads, rope), (11, 1, rank + rope), *[(heads, rank, dim)] * 2]
    q, q_rope, latent, up_k, up_v = (torch.randn(s, generator=generator).double() for s in shapes)
    k, v = (torch.einsum("tr,hrd->thd", latent[:, 0, :rank], up) for up in (up_k, up_v))
    k = torch.cat([k, latent[..., rank:].expand(-1, heads, -1)], -1)
    out, lse = dense_attention(torch.cat([q, q_rope], -1), k, v, 0.3)

    absorbed = torch.cat([torch.einsum("thd,hrd->thr", q, up_k), q_rope], -1)
    _, cache, _, *rest = Case([(absorbed, latent, latent)], 4, 0.3, {}).paged()
    for form in (paged_attention, reference):
        mixed, same_lse = form(absorbed, cache, cache[..., :rank], *rest)[:2]
        assert_same((torch.einsum("thr,hrd->thd", mixed, up_v), same_lse), (out, lse))


def test_alibi_is_taken_off_after_the_scale_and_the_cap_in_both_directions():
    sequence = (torch.full((2, 1, 1), 3.0), torch.full((2, 1, 1), 4.0), torch.ones(2, 1, 1))
    arguments = Case([sequence], 1, 0.5, {}).paged()
    _, lse = paged_attention(*arguments, softcap=5.0, alibi=[2.0], causal=False)
    expected = 5 * math.tanh(6 / 5) + math.log(1 + math.exp(-2))
    assert lse.flatten().tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize(("dtype", "largest"), [(FP8[0], 448), (FP8[1], 57344)])
def test_a_write_divides_by_the_scale_and_saturates(dtype, largest):
    tokens = torch.tensor([3.0, 1e6, -1e6], dtype=torch.bfloat16)
    assert quantized(tokens, dtype, 0.5).tolist() == [6, largest, -largest]
    assert torch.equal(quantized(tokens, torch.bfloat16, 0.5), tokens)


@pytest.mark.parametrize(
    ("mask", "window", "seen"),
    [
        (("100", "110", "101"), None, ["11100", "11110", "11101"]),
        # Both children are one step from the root, so both still see it.
        (("100", "110", "101"), 2, ["01100", "00110", "00101"]),
        (("0101", "1010", "0001"), None, ["10101", "11010", "10001"]),
        (None, 2, ["01100", "00110", "00011"]),
    ],
)
def test_what_a_rows_mask_lets_each_query_see(mask, window, seen):
    visible = row_mask(replace(row(0, 3, 5, [1, 2]), mask=mask), layer(window=window))
    assert ["".join(str(int(bit)) for bit in line) for line in visible] == seen
