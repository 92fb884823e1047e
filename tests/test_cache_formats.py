"""Head scales, block scales, the packed latent cache and 4 bits: from the bytes to the script."""

import struct
import sys
from dataclasses import replace as with_fields
from typing import get_args
from unittest import mock

import pytest
import torch
from building import eager, layer, pool, row, scenario
from cli.conftest import pagefuzz  # noqa: F401
from cli.users import run, saved, write
from msgspec.structs import replace
from sampling import WITH_OPERANDS, is_small, sample

from pagefuzz._data.inputs import Inputs
from pagefuzz._errors import BadField, UsageError
from pagefuzz._harness.run import run_scenario
from pagefuzz._onboarding.conventions import first_miss
from pagefuzz._selftest.planted._base import State, by_group, normalized
from pagefuzz._selftest.planted._formats import HeadScaled, Unpacking
from pagefuzz._store import conditions
from pagefuzz._store.fixture import load_fixture
from pagefuzz.backends._loading import load
from pagefuzz.backends._scaled import ScaledKVCache
from pagefuzz.backends.tiled import Quantized
from pagefuzz.oracle import paged_attention, reference
from pagefuzz.oracle._quantization import off_scaled_grid, with_token_scales
from pagefuzz.scenario import Data
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._logits import largest_logit
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._types import ScaledFormat
from pagefuzz.scenario._validate import validate
from pagefuzz.testing import check, step_tensors

CPU = torch.device("cpu")
LATENT = {"head_dim": 576, "v_head_dim": 512, "latent": True}
HEADS = {"kv_heads": 2, "cache_dtype": "float8_e4m3fn", "head_scales": ((0.5, 2.0), (1.5, 0.75))}


def layer_of(kind, **fields):
    if kind == "heads":
        return layer(**HEADS | {"head_dim": 128} | fields)
    shape = LATENT if FORMATS[kind].latent else {"head_dim": 256, "kv_heads": 2}
    return layer(token_scales=kind, **shape | fields)


def one_row(kind, kv_len, q_len=1, q_heads=2, **fields):
    pages = range(1, 1 + -(-kv_len // 16))
    layers, pools = [layer_of(kind, q_heads=q_heads)], [pool(16, len(pages) + 1)]
    return scenario(eager(row(0, q_len, kv_len, pages)), layers=layers, pools=pools, **fields)


def failures(adapter, case):
    verdict = run_scenario(adapter, adapter.supports, case, CPU)
    assert verdict.checked
    return verdict.failures


def holding(kind, tokens, **memory):
    of = layer_of(kind, kv_heads=tokens.shape[1])
    cache = ScaledKVCache(of, pool(8, len(tokens) // 8, **memory), tokens.dtype, CPU)
    slots = torch.arange(len(tokens))
    cache.load(slots // 8, slots % 8, tokens, tokens[..., : of.value_dim])
    return cache


@pytest.mark.parametrize("kind", FORMATS)
def test_a_large_cache_is_read_a_few_pages_at_a_time(kind, monkeypatch):
    tokens = torch.randn(40, 1, layer_of(kind).head_dim, generator=torch.Generator().manual_seed(0))
    cache = holding(kind, tokens.half())
    at_once = cache.read()
    monkeypatch.setattr("pagefuzz.backends._scaled._ELEMENTS_AT_ONCE", 2 * at_once[0][0].numel())
    with mock.patch.object(cache, "dequantized", wraps=cache.dequantized) as dequantized:
        assert all(map(torch.equal, cache.read(), at_once))
    assert {len(call.args[0]) for call in dequantized.call_args_list} == {2, 1}


def test_a_ledger_may_name_a_format():
    conditions.parse("cache_format = int4")
    with pytest.raises(BadField, match="int3"):
        conditions.parse("cache_format = int3")


def test_each_name_has_a_format():
    assert get_args(ScaledFormat) == tuple(FORMATS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("size", "storage"), [(2**-14, "separate"), (1, "padded"), (2**13, "fused")]
)
def test_tokens_on_the_grid_and_off_it_are_stored_exactly(dtype, kind, size, storage):
    of = layer_of(kind)
    drawn = torch.randn(32, of.kv_heads, of.head_dim, generator=torch.Generator().manual_seed(0))
    drawn[1], drawn[2], drawn[3] = drawn[1].abs(), -drawn[2].abs(), -1
    tokens = with_token_scales((drawn * size).to(dtype), kind, spread=True)
    tokens[5] = torch.nan
    moved = off_scaled_grid(tokens, kind)
    assert size != 1 or (moved != tokens)[6:].float().mean() > 0.1
    for given in (tokens, moved):
        cache = holding(kind, given, storage=storage, layout="HND")
        for found, due in zip(cache.read(), (tokens, tokens[..., : of.value_dim]), strict=True):
            assert torch.equal(found.flatten(0, 1).view(torch.int16), due.view(torch.int16))
        assert not cache.was_overrun()


def test_a_packed_token_has_deepseeks_656_bytes():
    tokens = torch.zeros(8, 1, 576, dtype=torch.bfloat16)
    tokens[1, 0, :512:128], tokens[1, 0, 1] = torch.tensor([448, -224, 896, 56]), 1
    tokens[1, 0, 512:] = -2.5
    memory = holding("fp8_ds_mla", tokens).k
    assert (memory.shape, memory.is_contiguous()) == ((1, 8, 1, 656), True)
    packed = bytes(memory[0, 1, 0].tolist())
    assert (packed[:3], packed[:512:128]) == (b"\x7e\x38\x00", b"\x7e\xfe\x7e\x7e")
    assert struct.unpack("<4f", packed[512:528]) == (1, 0.5, 2, 0.125)
    assert packed[528:] == b"\x20\xc0" * 64


@pytest.mark.parametrize("queries", ["aimed", "comb"])
def test_packed_scales_suit_writes_that_round_them_up_to_a_power_of_two(queries):
    case = one_row("fp8_ds_mla", 64, 64, data=Data(queries=queries, value_scale=2**-14))
    k = Inputs(case, CPU).call(0, case.layers[0]).k.double()
    scales = k[..., :512].unflatten(-1, (4, 128)).abs().amax(-1) / 448
    assert torch.equal(scales, scales.clamp(min=1e-4).log2().ceil().exp2())
    assert len(scales.unique()) > 1


def test_4_bit_numbers_lie_low_nibble_first_with_the_zero_point_in_the_scale():
    tokens = torch.zeros(8, 1, 256)
    tokens[0, 0, :3] = torch.tensor([-1.5, 6, 0.5])
    cache = holding("int4", tokens)
    assert cache.k[0, 0, 0, :3].tolist() == [0xF0, 0x34, 0x33]
    assert cache.k_scale_cache.view(torch.int32)[0, 0, 0] == 0x3F000003


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["heads", "int8_block32", "fp8_block128", "fp8_ds_mla", "int4"])
@pytest.mark.parametrize(
    ("lost", "data"), [(0, Data()), (1234, Data(queries="flat", values="spiky"))]
)
def test_the_bound_catches_one_lost_key(dtype, kind, lost, data):
    correct = HeadScaled if kind == "heads" else Unpacking

    class Loses(correct):
        def keys(self, row):
            return (keys := super().keys(row))[keys != lost]

        def attend(self, layer, q, out):
            return super().attend(layer, q, out)[0]

    case = one_row(kind, 2000, q_len=4, q_heads=16, dtype=dtype, data=data, off_grid=True)
    assert not failures(correct, case)
    assert [each.check for each in failures(Loses, case)] == ["output"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_kernel_may_take_zero_points_off_after_its_sum(dtype):
    class Late(Unpacking):
        def softmax(self, row, logits, v):
            (weights, lse), low = normalized(logits, -1), v.amin(-1, keepdim=True).clamp(max=0)
            rounded = weights.to(self.model.dtype).float()
            return State(by_group(rounded, v - low) + by_group(weights, low), lse)

    assert not failures(Late, one_row("int4", 40, q_len=40, dtype=dtype))


def test_both_oracles_take_scales_for_each_head():
    call = step_tensors(one_row("heads", 20, q_len=3, q_heads=4))
    assert (call["k_scale"].tolist(), call["v_scale"].tolist()) == ([0.5, 1.5], [2, 0.75])
    plain = {f"{x}_cache": call[f"{x}_cache"].double() * call[f"{x}_scale"][:, None] for x in "kv"}
    due = paged_attention(**call | plain | {"k_scale": 1.0, "v_scale": 1.0})[0]
    for oracle in (paged_attention, reference):
        torch.testing.assert_close(oracle(**call)[0], due)
        with pytest.raises(ValueError, match="v_scale has 4 scales, for 2 KV heads"):
            oracle(**call | {"v_scale": torch.ones(4)})


def test_drawn_scenarios_are_valid_and_reach_every_form():
    drawn = sample(Quantized.supports, 300)
    for each in drawn:
        validate(each)
        assert refusal(Quantized.supports, each) is None
    layers = [x for each in drawn for x in each.layers]
    assert {x.token_scales for x in layers} == {None, *FORMATS}
    assert any(len(set(x.head_scales or ())) > 2 for x in layers)
    for each in [each for each in drawn if is_small(each)][:25]:
        assert not failures(Quantized, each)


def test_head_scales_change_no_scenario_without_an_fp8_cache():
    plain = with_fields(WITH_OPERANDS, cache_dtypes=())
    assert sample(with_fields(plain, head_scales=True), 20) == sample(plain, 20)


@pytest.mark.parametrize("kind", ["int8_block32", "fp8_block32", "fp8_ds_mla", "int4"])
@pytest.mark.parametrize("queries", ["aimed", "plain", "comb"])
@pytest.mark.parametrize("shift", [0, 0.3, 1.5, 40, 5000])
def test_logits_stay_within_what_max_logit_is_told(kind, queries, shift):
    case = one_row(kind, 200, 200, q_heads=8, data=Data(queries=queries, logit_shift=shift))
    (of,) = case.layers
    q, k, _ = Inputs(case, CPU).call(0, of)
    logits = torch.einsum("qhd,khd->hqk", q.double(), k.double().repeat_interleave(of.group, 1))
    assert (logits * of.scale).abs().max() <= largest_logit(case)


@pytest.mark.parametrize(
    ("name", "kind", "fields", "text"),
    [
        ("head-scales-of-head-0-in-decode", "heads", {}, "used the scales of KV head 0"),
        ("head-scales-written-as-one", "heads", {}, "stored KV head 1 with a wrong scale"),
        ("block-scales-of-block-0", "fp8_block32", {}, "each head's first block for V"),
        ("block-scales-in-bfloat16", "int8_block32", {"dtype": "float32"}, "rounded to bfloat16"),
        ("token-scales-as-exponents", "int8", {}, "rounded down to powers of two for V"),
        ("packed-rope-written-as-fp8", "fp8_ds_mla", {}, "RoPE channels wrongly"),
        ("packed-scales-by-page", "fp8_ds_mla", {}, "the scales of each page's first slot"),
        ("int4-high-nibble-first", "int4", {}, "swapped the two numbers of each byte for K and V"),
        ("int4-read-as-symmetric", "int4", {}, "took 8 as every zero point"),
    ],
)
def test_a_planted_fault_is_diagnosed(name, kind, fields, text):
    with pytest.raises(AssertionError, match=text):
        check(
            f"planted/{name}", one_row(kind, 40, data=Data(queries="plain"), **fields), device="cpu"
        )


def test_a_write_with_the_other_halfs_scale_is_not_called_missing():
    fp8 = layer(head_dim=64, cache_dtype="float8_e4m3fn", k_scale=0.5, v_scale=1.5)
    case = scenario(eager(row(0, 1, 1, [1])), layers=[fp8], pools=[pool(16, 2, layout="HND")])
    with pytest.raises(AssertionError, match="gave K a wrong scale"):
        check("planted/fp8-scales-swapped-in-hnd-write", case, device="cpu")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"token_scales": "int4", "head_dim": 15}, "multiples of 2"),
        ({"token_scales": "fp8_block64", "head_dim": 96}, "multiples of 64"),
        ({"token_scales": "fp8_ds_mla", "head_dim": 576}, "for a latent cache of 576/512"),
        ({"token_scales": "int8", **LATENT}, "is fp8_ds_mla, not int8"),
        ({"head_scales": ((1, 1),)}, "needs an FP8 cache"),
        (HEADS | {"head_scales": ((1, 0),)}, "head_scales"),
    ],
)
def test_a_cache_that_cannot_be_is_refused(fields, message):
    with pytest.raises(BadField, match=message):
        validate(replace(one_row("int4", 1), layers=(layer(**fields),)))


BATCH = "q_heads = 4\npage_size = 16\nkv_lens = [30, 50]\n"
FP8 = BATCH + 'kv_heads = 2\nhead_dim = 64\ncache_dtype = "fp8"\n'


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        (FP8 + "k_scale = [0.1, 0.3]\nv_scale = 2", "head_scales", ((0.1, 2), (0.3, 2))),
        (FP8 + "v_descale = [[0.7, 3], [0.7, 3]]", "head_scales", ((1, 0.7), (1, 3))),
        (BATCH + 'head_dim = 64\ncache_dtype = "int4_per_token_head"', "token_scales", "int4"),
        (BATCH + 'head_dim = 64\ntoken_scales = "fp8_block32"', "token_scales", "fp8_block32"),
        (
            BATCH + 'head_dim = 576\nv_head_dim = 512\nlatent = true\ncache_dtype = "fp8_ds_mla"',
            *("token_scales", "fp8_ds_mla"),
        ),
    ],
)
def test_an_incident_names_its_cache_as_the_libraries_do(tmp_path, keys, field, value):
    write(tmp_path, {"outage.toml": keys})
    case = load_fixture(tmp_path / "outage.toml").scenario
    assert getattr(case.layers[0], field) == value
    assert not failures(Quantized, case)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("k_scale = [1, 2, 3]", "3 scales do not go evenly into 2 KV heads"),
        ("k_scale = [1, 2]\nv_scale = [1, 2, 3]", "K has 2 scales and V has 3"),
        ("k_descale = [[1, 2], [2, 1]]", "its rows differ"),
    ],
)
def test_an_incident_with_the_wrong_scales_is_refused(tmp_path, keys, message):
    write(tmp_path, {"outage.toml": FP8 + keys})
    with pytest.raises(UsageError, match=message):
        load_fixture(tmp_path / "outage.toml")


ADAPTER = """
import torch
import pagefuzz


@pagefuzz.supports(groups=[2], max_kv_len=200, max_rows=4, padding=[], {declared})
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, {arguments}):
    out = q.new_zeros(*q.shape[:2], {value_dim})
    {unpack}
    for pages, n, a, b in zip(page_table, kv_lens, q_indptr, q_indptr[1:]):
        k, v = (x[pages].flatten(0, 1)[:n].float() for x in (k_cache, v_cache))
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        logits = scale * torch.einsum("qhd,khd->hqk", q[a:b].float(), k)
        hidden = torch.arange(n) > torch.arange(n - (b - a), n)[:, None]
        weights = logits.masked_fill(hidden, -torch.inf).softmax(-1)
        out[a:b] = torch.einsum("hqk,khd->qhd", weights, v)
    return out
"""
BY_HEAD = ADAPTER.format(
    declared="head_dims=[64], head_scales=True",
    arguments="k_scale, v_scale",
    value_dim=64,
    unpack="""k_cache = k_cache.float() * torch.as_tensor(k_scale).view(-1, 1)
    v_cache = v_cache.float() * torch.as_tensor(v_scale).view(-1, 1)""",
)
PACKED = ADAPTER.format(
    declared='head_dims=[], latent_dims=[(576, 512)], token_scales=["fp8_ds_mla"]',
    arguments="k_scale_cache, v_scale_cache",
    value_dim=512,
    unpack="""if v_scale_cache is not None:
        v_cache = v_cache.float() * v_scale_cache.repeat_interleave(128, -1)
        k_cache = torch.cat([v_cache, k_cache[..., 528:].view(q.dtype)], -1)""",
)
BACKEND = "--backend=kernel.py:attention"


@pytest.mark.parametrize(
    ("adapter", "right", "wrong", "need"),
    [
        (BY_HEAD, "(v_scale).view(-1, 1)", "(v_scale).view(-1, 1)[:1]", "head scales"),
        (
            PACKED,
            ".repeat_interleave(128, -1)",
            ".repeat(1, 1, 1, 128)",
            "a cache with token scales",
        ),
    ],
    ids=["heads", "packed"],
)
def test_a_fault_is_found_and_scripted(pagefuzz, tmp_path, adapter, right, wrong, need):  # noqa: F811
    write(tmp_path, {"kernel.py": adapter.replace(right, wrong)})
    status, output = pagefuzz("fuzz", BACKEND, "--seed=1", "--examples=40", "-x")
    assert status == 1, output
    (path,) = saved(tmp_path)
    assert need in load_fixture(path).needs
    status, output = pagefuzz("repro", str(path), BACKEND, "--output=script.py")
    assert status == 0, output
    script = (tmp_path / "script.py").read_text()
    write(tmp_path, {"script.py": script.replace(wrong, right)})
    assert run([sys.executable, "script.py"], tmp_path) == (0, "passed\n")


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("head-scales-of-head-0-in-decode", "head scales"),
        ("int4-high-nibble-first", "a cache with token scales"),
        ("correct-formats", None),
    ],
)
def test_a_new_adapter_is_told_the_convention_that_it_breaks(name, subject):
    backend = load(f"planted/{name}")

    def run_case(case):
        validate(case)
        if not refusal(backend.supports, case):
            return run_scenario(backend.factory, backend.supports, case, CPU)
        return None

    miss = first_miss(run_case, backend.supports)
    assert f"plainest case with {subject}. Check" in miss.advice if subject else miss is None
