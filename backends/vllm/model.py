"""A scenario's layers as a vLLM model: its configuration, and its attention modules."""

from copy import copy
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Layer, Limits, Model, Unsupported
from pagefuzz.backends._common import attention_layers
from pagefuzz.backends._interpreter import INTERPRETED
from pagefuzz.backends.vllm import private

CACHE_DTYPES = {None: "auto", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
# DeepSeek's. A scenario's latent layer of 192/128 is what each head sees of it: see `UpProjection`.
LATENT_RANK, HEAD_DIM, ROPE_DIM = 512, 128, 64
COPIES = LATENT_RANK // HEAD_DIM


def name_of(layer_id: int) -> str:
    return f"model.layers.{layer_id}.self_attn.attn"


@cache
def default_config(device: str) -> Any:
    eager = private.CompilationConfig(mode=0, custom_ops=["all"])
    config = private.VllmConfig(
        device_config=private.DeviceConfig(device), compilation_config=eager
    )
    config.kernel_config.enable_jit_warmup = False
    return config


def engine_config(model: Model, limits: Limits, drafts: int) -> Any:
    """vLLM's defaults, with the little that attention reads of a checkpoint and a draft model."""
    config, layers = copy(default_config(model.device.type)), attention_layers(model)
    for part in ("attention_config", "cache_config", "compilation_config", "scheduler_config"):
        setattr(config, part, copy(getattr(config, part)))
    config.model_config = SimpleNamespace(
        dtype=model.dtype,
        max_model_len=max([limits.max_kv_len, *(each.max_q_len for each in limits.buckets)]),
        is_mm_prefix_lm=bool(limits.mask_kinds),
        is_diffusion=False,
        is_hybrid=False,
        is_moe=False,
        rswa_window=None,
        hf_text_config=SimpleNamespace(
            kv_lora_rank=LATENT_RANK,
            qk_nope_head_dim=HEAD_DIM,
            qk_rope_head_dim=ROPE_DIM,
            v_head_dim=HEAD_DIM,
        ),
        get_head_size=lambda: head_size(layers[0]),
        get_num_attention_heads=lambda parallel_config: layers[0].q_heads,
        get_num_kv_heads=lambda parallel_config: layers[0].kv_heads,
    )
    if drafts:
        config.speculative_config = SimpleNamespace(
            method="mtp",
            num_speculative_tokens=drafts,
            max_num_new_slots_for_drafting=0,
            enable_adaptive_verification=False,
            speculator_config=SimpleNamespace(parallel_drafting=False),
        )
    # As with --kv-cache-dtype, and --kv-cache-dtype-skip-layers for the others.
    fp8 = {layer.cache_dtype for layer in layers} - {None}
    config.cache_config.cache_dtype = CACHE_DTYPES[fp8.pop() if len(fp8) == 1 else None]
    config.attention_config.use_non_causal = not all(layer.causal for layer in layers)
    if not model.knobs.get("trtllm", 1):
        config.attention_config.use_trtllm_attention = False
    config.scheduler_config.max_num_seqs = limits.max_rows
    config.scheduler_config.max_num_batched_tokens = max(
        limits.max_tokens, limits.max_rows * (1 + drafts)
    )
    config.compilation_config.static_forward_context = {}
    return config


def head_size(layer: Layer) -> int:
    return LATENT_RANK + ROPE_DIM if layer.latent else layer.head_dim


def objections(backend: Any, layer: Layer, dtype: torch.dtype, block_size: int | None) -> list[str]:
    """What vLLM says when this backend is asked for by name."""
    hopper = private.DeviceCapability(9, 0)
    reasons: list[str] = backend.validate_configuration(
        head_size=head_size(layer),
        dtype=dtype,
        kv_cache_dtype=CACHE_DTYPES[layer.cache_dtype],
        block_size=block_size,
        use_mla=layer.latent,
        has_sink=bool(layer.sinks),
        use_sparse=False,
        use_mm_prefix=False,
        use_per_head_quant_scales=False,
        device_capability=(
            not INTERPRETED and private.platforms.current_platform.get_device_capability()
        )
        or hopper,
        attn_type="decoder",
        has_sliding_window=bool(layer.window),
        use_non_causal=not layer.causal,
    )
    return reasons


class UpProjection(torch.nn.Module):
    """MLA's `kv_b_proj`, with weights that only select, so that they add no rounding.

    The latent is four copies of a token's 128 channels, and head `h` takes K and V from copy
    `h % 4`. The absorbed and the expanded path then both compute the scenario's layer.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        copies = torch.eye(LATENT_RANK).view(COPIES, 1, HEAD_DIM, LATENT_RANK)
        weight = copies[torch.arange(heads) % COPIES].repeat(1, 2, 1, 1).flatten(0, 2)
        self.weight, self.quant_method = torch.nn.Parameter(weight, requires_grad=False), None

    def forward(self, latent: Tensor) -> tuple[Tensor, None]:
        return latent @ self.weight.T, None


def attention_module(backend: Any, layer: Layer, model: Model, config: Any) -> Any:
    pool = model.pools[layer.pool]
    if reasons := objections(backend, layer, model.dtype, pool.page_size * pool.pages_per_block):
        raise Unsupported(f"vLLM says: {'; '.join(reasons)}")
    cache_config, owner = copy(config.cache_config), layer.shares_cache
    cache_config.cache_dtype = CACHE_DTYPES[layer.cache_dtype]
    common = {
        "num_heads": layer.q_heads,
        "scale": layer.scale,
        "cache_config": cache_config,
        "prefix": name_of(layer.id),
        "kv_sharing_target_layer_name": None if owner is None else name_of(owner),
        "attn_backend": backend,
    }
    if layer.latent:
        module = private.MLAAttention(
            **common,
            qk_nope_head_dim=HEAD_DIM,
            qk_rope_head_dim=ROPE_DIM,
            v_head_dim=HEAD_DIM,
            q_lora_rank=None,
            kv_lora_rank=LATENT_RANK,
            kv_b_proj=UpProjection(layer.q_heads),
        )
    else:
        module = private.Attention(
            **common,
            head_size=layer.head_dim,
            num_kv_heads=layer.kv_heads,
            alibi_slopes=layer.alibi and list(layer.alibi),
            logits_soft_cap=layer.softcap,
            per_layer_sliding_window=layer.window,
            mm_prefix_clamp_sliding_window=True,
            **({"sinks": torch.tensor(layer.sinks)} if layer.sinks else {}),
        )
    module.process_weights_after_loading()
    if layer.cache_dtype:  # For any other cache, vLLM drops a checkpoint's scales.
        for half, scale in (("k", layer.k_scale), ("v", layer.v_scale)):
            getattr(module, f"_{half}_scale").fill_(scale)
            getattr(module, f"_{half}_scale_cpu").fill_(scale)
            setattr(module, f"_{half}_scale_float", scale)
    return module
