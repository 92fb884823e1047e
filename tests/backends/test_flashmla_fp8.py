"""The packed FP8 adapter, on stand-ins that take what vLLM's operators document."""

import importlib
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sampling import sample

from pagefuzz._harness.run import run_scenario
from pagefuzz.backends._launch import launch


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale):
    assert (kv_cache_dtype, slot_mapping.dtype) == ("fp8_ds_mla", torch.int64)

    def kernel():
        tiles, live = kv_c.float().view(-1, 4, 128), slot_mapping >= 0
        scales = (tiles.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil().exp2()
        numbers = (tiles / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
        packed = torch.cat([each.view(torch.uint8) for each in (numbers, scales, k_pe)], 1)
        kv_cache.view(-1, 656)[slot_mapping[live]] = packed[live]

    launch(kernel)


def flash_mla_with_kvcache(q, k_cache, *, softmax_scale, indices, attn_sink, is_fp8_kvcache, **_):
    assert is_fp8_kvcache
    assert (k_cache.shape[1:], k_cache.stride(1)) == ((64, 1, 656), 656)
    assert (indices.dtype, indices.shape[:2], indices.shape[2] % 64) == (
        torch.int32,
        q.shape[:2],
        0,
    )
    assert q.shape[2] in (64, 128)
    packed, is_listed = k_cache.view(-1, 656)[indices.clamp(min=0)], indices[:, :, None] >= 0
    v = packed[..., :512].view(torch.float8_e4m3fn).float()
    v = v * packed[..., 512:528].view(torch.float32).repeat_interleave(128, -1)
    k = torch.cat([v, packed[..., 528:].view(torch.bfloat16)], -1)
    logits = (q.float() @ k.mT * softmax_scale).where(is_listed, -torch.inf)
    out, lse = logits.softmax(-1) @ v.where(is_listed.mT, 0), logits.logsumexp(-1)
    if attn_sink is not None:
        out = out * (lse - attn_sink).sigmoid()[..., None]
    return out.to(q.dtype), lse.transpose(1, 2)


@pytest.fixture
def adapter():
    interface = SimpleNamespace(
        flash_mla_with_kvcache=flash_mla_with_kvcache,
        flash_mla_sparse_fwd=None,
        get_mla_metadata=lambda: (None, None),
    )
    modules = {
        "vllm": SimpleNamespace(_custom_ops=sys.modules[__name__]),
        "vllm.third_party.flashmla.flash_mla_interface": interface,
    }
    with mock.patch.dict(sys.modules, modules):
        for name in ("flashmla", "flashmla_fp8"):
            sys.modules.pop(f"pagefuzz.backends.flash_attn.{name}", None)
        module = importlib.import_module("pagefuzz.backends.flash_attn.flashmla_fp8")
    module.MAX_CALL_TOKENS = 3
    return module.SparseFP8


def is_small_and_packed(case):
    layers = [each for each in case.layers if each.kv_heads]
    tokens = sum(row.q_len for step in case.steps for row in step.rows) * len(layers)
    return tokens < 30 and all(each.token_scales for each in layers)


def test_its_calls_and_the_packed_cache_agree_with_the_oracle(adapter):
    supports = replace(adapter.supports, devices=["cpu"], max_kv_len=300, max_pool_tokens=4096)
    cases = sample(supports, 20, keep=is_small_and_packed)
    assert {case.knobs["one_row"] for case in cases} == {0, 1}
    for case in cases:
        verdict = run_scenario(adapter, supports, case, torch.device("cpu"))
        assert (verdict.failures, verdict.checked) == ((), True), case
