"""The FlashAttention adapters, on stand-ins that check each call and answer it with the oracle."""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from absent_libraries import stand_ins  # noqa: F401
from sampling import is_small, sample

from pagefuzz.backends._launch import launch
from pagefuzz.backends._loading import load
from pagefuzz.oracle import paged_attention
from pagefuzz.scenario._features import FEATURES
from pagefuzz.scenario._supports import refusal
from pagefuzz.testing import check

E4M3 = torch.float8_e4m3fn


def answer(q, k, v, q_v, table, kv_lens, q_indptr, scale, window, descales, out=None, **options):
    """`out` and an LSE of `[heads, tokens]`. A callable option is made when the kernel runs."""
    in_fp8 = q.element_size() == 1
    assert q.dtype == k.dtype == v.dtype
    assert q.shape[-1] == k.shape[-1] <= 256
    assert q.shape[-1] * q.element_size() % 16 == 0
    assert [each is not None for each in descales] == [in_fp8] * 3
    for each in descales if in_fp8 else ():
        assert (each.shape, each.dtype) == ((len(kv_lens), k.shape[2]), torch.float32)
    dtype = torch.bfloat16 if in_fp8 else q.dtype
    out = torch.empty(*q.shape[:2], v.shape[-1], dtype=dtype) if out is None else out
    assert out.dtype == dtype
    lse, (left, right) = torch.empty(q.shape[1], len(q)), window

    def kernel():
        of_q = descales[0].unique().item() if in_fp8 else 1.0
        of_k, of_v = (x.unique(dim=0).view(k.shape[2], 1) if in_fp8 else 1.0 for x in descales[1:])
        queries, keys = q.double(), k.double()
        if q_v is not None:
            queries, keys = (
                torch.cat([queries, q_v.double()], -1),
                torch.cat([keys, v.double()], -1),
            )
        result, sums = paged_attention(
            *(queries * of_q, keys * of_k, v.double() * of_v, table, kv_lens, q_indptr, scale),
            window=None if left in (None, -1) else left + 1,
            window_right=None if right == -1 else right,
            **{name: value() if callable(value) else value for name, value in options.items()},
        )
        out.copy_(result)
        lse.copy_(sums.T)

    launch(kernel)
    return out, lse


def vllm_schedule(*, qkv_dtype, **shape):
    return torch.tensor([qkv_dtype.itemsize], dtype=torch.int32)


def vllm_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k, softmax_scale, causal,
    window_size, softcap, block_table, return_softmax_lse, out, num_splits, fa_version, q_v=None,
    alibi_slopes=None, scheduler_metadata=None, s_aux=None, q_descale=None, k_descale=None,
    v_descale=None,
):  # fmt: skip
    assert return_softmax_lse
    if fa_version == 2:
        assert (q_v, s_aux, scheduler_metadata, q_descale) == (None,) * 4
        assert (k.shape[1] % 16, k.shape) == (0, v.shape)
        assert num_splits <= 1
        assert alibi_slopes is None or alibi_slopes.dtype == torch.float32
    else:
        assert (fa_version, alibi_slopes) == (3, None)
        assert q.dtype != E4M3 or (q_v is None and v.shape[-1] <= q.shape[-1])
        assert s_aux is None or (s_aux.dtype, k.shape) == (torch.bfloat16, v.shape)
        assert s_aux is None or len(s_aux) <= 64
    if scheduler_metadata is not None:
        launch(lambda: torch.testing.assert_close(int(scheduler_metadata), q.element_size()))
    return answer(
        *(q, k, v, q_v, block_table, seqused_k, cu_seqlens_q, softmax_scale, window_size),
        *((q_descale, k_descale, v_descale), out),
        causal=causal, softcap=softcap or None, sinks=s_aux, alibi=alibi_slopes,
    )  # fmt: skip


def upstream_with_kvcache(
    q, k_cache, v_cache, *, qv, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q,
    softmax_scale, causal, window_size, attention_chunk, softcap, num_splits, pack_gqa,
    return_softmax_lse, q_descale=None, k_descale=None, v_descale=None,
):  # fmt: skip
    assert return_softmax_lse
    assert qv is None or (q.shape[-1] <= 64 and qv.shape[-1] >= 256 and q.dtype != E4M3)
    out, lse = answer(
        *(q, k_cache, v_cache, qv, page_table, cache_seqlens, cu_seqlens_q, softmax_scale),
        *(window_size, (q_descale, k_descale, v_descale)),
        causal=causal, softcap=softcap or None, chunk=attention_chunk or None,
    )  # fmt: skip
    return out, lse, "partial outputs", "partial LSEs"


def fa4_varlen(
    q, k, v, *, qv, cu_seqlens_q, max_seqlen_q, max_seqlen_k, seqused_k, page_table, softmax_scale,
    learnable_sink, softcap, num_splits, return_lse, scales, causal=False,
    window_size=(None, None), score_mod=None, mask_mod=None, aux_tensors=None,
):  # fmt: skip
    assert return_lse
    assert q.shape[-1] % 16 == v.shape[-1] % 16 == 0
    assert not (softcap and score_mod)
    if torch.cuda.get_device_capability() < (10, 0):
        assert (qv, scales, num_splits) == (None, None, 1)
    if qv is not None:
        assert (softcap, score_mod, mask_mod, window_size) == (0, None, None, (None, None))
        assert scales is None or scales[1] is scales[2]

    def rows():
        ends = cu_seqlens_q.tolist()
        for start, end, kv_len in zip(ends, ends[1:], seqused_k.tolist(), strict=False):
            yield SimpleNamespace(offset_q=start, seqlen_q=end - start, seqlen_k=kv_len)

    def tile(row):
        """It overhangs the row, as a kernel's does."""
        queries, keys = torch.arange(row.seqlen_q + 3)[:, None], torch.arange(row.seqlen_k + 3)
        return {
            "q_idx": [queries],
            "kv_idx": [keys],
            "seqlen_info": row,
            "aux_tensors": aux_tensors,
        }

    def mask():
        seen = torch.zeros(len(q), max_seqlen_k, dtype=torch.bool)
        for row in rows():
            seen[row.offset_q :][: row.seqlen_q, : row.seqlen_k] = mask_mod(0, 0, **tile(row))[
                :-3, :-3
            ]
        return seen

    def slopes():
        """Of a score_mod, which must be ALiBi."""
        heads = [torch.arange(q.shape[1])[:, None, None]]
        row = SimpleNamespace(offset_q=5, seqlen_q=2, seqlen_k=3)
        bias = score_mod(0.0, 0, heads, **tile(row))[:, :-3, :-3]
        assert torch.equal(bias, bias[:, :1, :1] * torch.tensor([[1, 0, 1], [2, 1, 0]]))
        return -bias[:, 0, 0]

    out, lse = answer(
        *(q, k, v, qv, page_table, seqused_k, cu_seqlens_q, softmax_scale, window_size),
        scales or (None,) * 3,
        causal=causal, softcap=softcap or None, sinks=learnable_sink,
        mask=mask_mod and mask, alibi=score_mod and slopes,
    )  # fmt: skip
    return out, lse if qv is None else lse.T


STAND_INS = {
    "vllm.vllm_flash_attn": {
        "flash_attn_varlen_func": vllm_varlen,
        "get_scheduler_metadata": vllm_schedule,
    },
    "flash_attn_interface": {"flash_attn_with_kvcache": upstream_with_kvcache},
    "flash_attn.cute": {"flash_attn_varlen_func": fa4_varlen, "TensorwiseScales": lambda *x: x},
    "flash_attn.cute.utils": {"scalar_to_ssa": lambda value, dtype: value},
    "cutlass": {"min": torch.clamp_max, "max": torch.clamp_min, "Float32": torch.Tensor.float},
}


@pytest.fixture
def adapter_on(stand_ins, monkeypatch):  # noqa: F811
    def adapter_on(backend, capability):
        for module, members in STAND_INS.items():
            for name, member in members.items():
                setattr(importlib.import_module(module), name, member)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: capability)
        with monkeypatch.context() as gpu:
            gpu.setattr("torch.cuda.is_available", lambda: True)
            gpu.setattr("torch.version.hip", None)
            loaded = load(backend)
        supports = replace(loaded.supports, devices=["cpu"], compiles_on=())
        return type("OnCpu", (loaded.factory,), {"supports": supports})

    return adapter_on


def traits(case):
    found = {each.switch for each in FEATURES if each.is_in(case)} | set(case.knobs.items())
    if any(each.cache_dtype for each in case.layers):
        found |= {("in FP8", each) for each in found}
    return found | {"graphs" for step in case.steps if step.bucket}


@pytest.mark.parametrize(
    ("backend", "capability"),
    [
        ("vllm-fa2", (8, 0)),
        ("fa3", (9, 0)),
        ("fa3-fp8", (9, 0)),
        ("fa3-upstream", (9, 0)),
        ("fa3-upstream-fp8", (9, 0)),
        ("fa4", (9, 0)),
        ("fa4", (10, 0)),
        ("fa4-mla", (10, 0)),
    ],
)
def test_each_declared_feature_and_knob_reaches_the_library(adapter_on, backend, capability):
    adapter = adapter_on(backend, capability)
    supports, met = adapter.supports, set()
    for case in sample(supports, 150, keep=is_small):
        if not traits(case) <= met:
            check(adapter, case, device="cpu")
            met |= traits(case)
    assert met >= {"graphs", *(each.switch for each in FEATURES if getattr(supports, each.switch))}


@pytest.mark.parametrize("backend", ["fa3", "fa3-fp8"])
def test_fa3_is_drawn_only_sinks_that_it_takes(adapter_on, backend):
    supports = adapter_on(backend, (9, 0)).supports
    drawn = sample(supports, 40, keep=lambda case: any(each.sinks for each in case.layers))
    assert [refusal(supports, case) for case in drawn] == [None] * 40
    sinks = torch.tensor([x for case in drawn for each in case.layers for x in each.sinks or ()])
    assert torch.equal(sinks.bfloat16().float(), sinks)


def test_upstreams_fa3_has_unequal_head_sizes_only_on_hopper(adapter_on):
    supports = adapter_on("fa3-upstream", (8, 0)).supports
    assert (supports.head_dim_pairs, supports.latent_dims) == ((), ())
