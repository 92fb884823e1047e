"""The glue of the FlashInfer adapters, on a library that the oracle plays."""

import sys
from importlib import import_module
from unittest import mock

import fake_flashinfer
import pytest
import torch
from absent_libraries import stand_ins  # noqa: F401
from building import eager, layer, pool, replay, row, scenario
from msgspec.structs import replace
from sampling import is_small, sample

from pagefuzz._harness.run import run_scenario
from pagefuzz._verdict import FLAWS
from pagefuzz.scenario._features import alibi_slopes
from pagefuzz.scenario._supports import refusal

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
PADDING = row(None, 1, 0, [])
DECODES = eager(row(0, 1, 9, [5, 2, 7]), row(1, 1, 6, [9, 1]), row(2, 1, 3, [4]))
MIXED = eager(row(0, 1, 9, [5, 2, 7]), row(1, 3, 6, [9, 1]), PADDING, row(2, 1, 3, [4]))
PREFILL = eager(row(3, 5, 7, [3, 6]))
FP8 = {"cache_dtype": E4M3, "k_scale": 0.75, "v_scale": 3.25}


def wide(**fields):
    return layer(head_dim=64, q_heads=4, kv_heads=2, **fields)


@pytest.fixture
def adapter(stand_ins, monkeypatch):  # noqa: F811
    monkeypatch.setattr(fake_flashinfer, "backends", [])
    monkeypatch.setattr(fake_flashinfer, "kernels", [])
    sys.modules["flashinfer"] = fake_flashinfer
    import_module("pagefuzz.backends.flashinfer.paged").WORKSPACE_BYTES = 16

    def adapter(spec):
        module, name = spec.split(":")
        return getattr(import_module(f"pagefuzz.backends.flashinfer.{module}"), name)

    return adapter


def run(factory, case):
    assert refusal(factory.supports, case) is None
    return run_scenario(factory, factory.supports, case, torch.device("cpu"))


def assert_right(factory, case):
    verdict = run(factory, case)
    assert verdict.failures == ()
    assert verdict.checked, verdict.refusal


@pytest.mark.parametrize(
    "spec",
    [
        *("prefill:PrefillAuto", "decode:DecodeAuto", "decode:VerifyAuto"),
        *("sparse:BlockSparse", "pod:BatchPOD", "rope:RopeAppend"),
    ],
)
def test_drawn_scenarios_agree_with_the_oracle(adapter, spec):
    def keep(case):
        return is_small(case) and not case.knobs.get("packed_mask")

    factory = adapter(spec)
    verdicts = [run(factory, case) for case in sample(factory.supports, 15, keep=keep)]
    assert [each.failures for each in verdicts] == [()] * 15
    assert sum(each.checked for each in verdicts) >= 10


@pytest.mark.parametrize("spec", ["prefill:PrefillAuto", "decode:DecodeAuto", "decode:VerifyAuto"])
def test_the_library_picks_the_kernels(adapter, spec):
    assert_right(adapter(spec), scenario(DECODES, layers=[wide()]))
    assert fake_flashinfer.backends == ["auto"]


@pytest.mark.parametrize("fields", [{}, {"causal": False}, {"softcap": 2.0, **FP8}])
def test_sparse_and_dense_layers_list_their_slots(adapter, fields):
    layers = [wide(topk=3, **fields), wide(id=1, **fields)]
    assert_right(adapter("sparse:BlockSparse"), scenario(MIXED, PREFILL, layers=layers))


@pytest.mark.parametrize("step", [MIXED, DECODES, PREFILL])
@pytest.mark.parametrize("fields", [{"window": 3, **FP8}, {"alibi": alibi_slopes(4)}])
def test_pod_takes_a_step_with_either_side_or_both(adapter, step, fields):
    layers = [wide(**fields), wide(id=1, causal=False)]
    assert_right(adapter("pod:BatchPOD"), scenario(step, layers=layers))


@pytest.mark.parametrize("rotary", ["neox", "interleaved", "partial"])
@pytest.mark.parametrize("cache", [{}, FP8, {"cache_dtype": E5M2, "k_scale": 0.5, "v_scale": 0.5}])
def test_rope_is_fused_into_an_fp8_append(adapter, monkeypatch, rotary, cache):
    library = mock.Mock(wraps=fake_flashinfer.rope)
    monkeypatch.setattr(fake_flashinfer, "rope", library)
    owner = wide(rotary=rotary, **cache)
    case = scenario(
        MIXED,
        replay(*PREFILL.rows, PADDING, tokens=8),
        layers=[owner, replace(owner, id=1, shares_cache=0)],
        pools=[pool(layout="HND")],
        fused_qkv=True,
        off_grid=bool(cache),
        dtype="bfloat16",
    )
    assert_right(adapter("rope:RopeAppend"), case)
    in_float16 = run(adapter("rope:RopeAppend"), replace(case, dtype="float16"))
    assert ("two cache scales" in (in_float16.refusal or "")) == (cache == FP8)
    assert library.rope_quantize_fp8_append_paged_kv_cache.called == bool(cache)


# No wrapper takes the longest row's lengths.
OF_THE_TABLE = {"int64_table", "strided_table"}
OF_THE_KEYS = {*OF_THE_TABLE, "narrow_table", "int64_lengths", "strided_lengths"}
OF_EVERY_LIST = {*OF_THE_KEYS, "int64_offsets"}


@pytest.mark.parametrize(
    ("spec", "arriving"),
    [
        ("decode:Decode", OF_THE_KEYS),
        ("decode:Verify", OF_THE_KEYS),
        ("prefill:PrefillFA2", OF_EVERY_LIST),
        ("prefill:PrefillFA3", OF_EVERY_LIST),
        ("batch:BatchAttention", OF_EVERY_LIST),
        ("mla:LatentFA2", OF_EVERY_LIST),
        # They cut each row into parts, which are shorter than the table.
        ("cascade:Cascade", OF_EVERY_LIST - {"narrow_table"}),
        ("chunked:Chunked", OF_EVERY_LIST - {"narrow_table"}),
        ("pod:BatchPOD", OF_THE_KEYS),
        ("sparse:BlockSparse", OF_THE_TABLE),
    ],
)
def test_flaws_reach_the_library(adapter, spec, arriving):
    latent = layer(head_dim=576, v_head_dim=512, latent=True)
    case = scenario(DECODES, layers=[latent if "mla" in spec else wide()])
    for flaw, words in FLAWS.items():
        ending = run(adapter(spec), replace(case, opt_in="invalid", flaw=flaw)).opt_in
        if flaw != "short_max_q_len":
            assert ending == f"{words}, {'refused' if flaw in arriving else 'answered rightly'}"


@pytest.mark.parametrize(
    ("flaw", "rows", "arrives"),
    [
        ("int64_offsets", [row(0, 2, 3, [1])], True),
        # As int32 the offsets are 0, 0, 2, so only two queries of five are planned.
        ("int64_offsets", [row(0, 2, 3, [1]), row(1, 3, 3, [2])], False),
        # As int32 the lengths are 2, 0, 4, 0. Then 2, 0, 1, 0, with two queries on that one key.
        ("int64_lengths", [row(n, 2, 2 + 2 * (n % 2), [n + 1]) for n in range(4)], True),
        ("int64_lengths", [row(n, 2 - n % 2, 2 - n % 2, [n + 1]) for n in range(4)], False),
    ],
)
def test_a_flaw_is_left_out_where_a_kernel_could_spin(adapter, flaw, rows, arrives):
    case = scenario(eager(*rows), layers=[wide()], opt_in="invalid", flaw=flaw)
    assert run(adapter("prefill:PrefillFA3"), case).opt_in.endswith("refused") == arrives
