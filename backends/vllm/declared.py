"""The adapter for a backend in vLLM's registry, which takes what vLLM says the backend takes."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from msgspec.structs import replace as replace_fields

from pagefuzz import Layer, Supports
from pagefuzz.backends._interpreter import INTERPRETED, on_interpreter
from pagefuzz.backends._protocol import DoesNotFit
from pagefuzz.backends._runner import kernel_traits, named_adapter, unknown_backend
from pagefuzz.backends.vllm import private
from pagefuzz.backends.vllm.engine import KNOBS, VllmRunner
from pagefuzz.backends.vllm.model import (
    CACHE_DTYPES,
    HEAD_DIM,
    ROPE_DIM,
    default_config,
    objections,
)

PLAIN = Layer(id=0, q_heads=8, kv_heads=1, head_dim=128, scale=1.0)
LATENT = replace_fields(PLAIN, head_dim=HEAD_DIM + ROPE_DIM, v_head_dim=HEAD_DIM, latent=True)


def adapter(name: str) -> type:
    private.load_general_plugins()
    members = {key.lower(): each for key, each in private.AttentionBackendEnum.__members__.items()}
    if name not in members:
        raise unknown_backend("vLLM", name, members)
    if not (torch.cuda.is_available() or (INTERPRETED and name == "triton_attn")):
        raise DoesNotFit("it needs a GPU; TRITON_INTERPRET=1 runs vllm/triton_attn without one")
    with private.set_current_vllm_config(default_config("cpu" if INTERPRETED else "cuda")):
        try:
            backend = members[name].get_class()
        except (ImportError, OSError, ValueError) as error:
            raise DoesNotFit(f"vLLM cannot load it: {error}") from error
        supports = declared(backend, name)
    if name == "flex_attention":
        # vLLM's limit is for one model, and this process serves thousands.
        compiler = torch._dynamo.config
        compiler.recompile_limit = compiler.accumulated_recompile_limit = 2**16
    if backend.is_mla() and private.has_flashinfer():
        # A prefill of 128 heads builds one of its kernels. Unwatched, that would pass for a hang.
        import_module("flashinfer.jit.core")
    if INTERPRETED:
        on_cpu = on_interpreter(supports, max_q_len=20, max_kv_len=100)
        supports = replace(on_cpu, cache_dtypes=supports.cache_dtypes)
    return named_adapter(name, VllmRunner, supports)


def declared(backend: Any, name: str) -> Supports:
    plain = LATENT if backend.is_mla() else PLAIN

    def takes(dtype: torch.dtype, block_size: int | None = None, **options: Any) -> bool:
        return not objections(backend, replace_fields(plain, **options), dtype, block_size)

    sizes = [plain.head_dim] if plain.latent else range(8, 513, 8)
    fits = [
        (dtype, size)
        for dtype in (torch.bfloat16, torch.float16)
        for size in sizes
        if takes(dtype, head_dim=size)
    ]
    if not fits:
        raise DoesNotFit(
            f"vLLM says: {'; '.join(objections(backend, plain, torch.bfloat16, None))}"
        )
    head_dims, dtype = [size for _, size in fits], fits[0][0]
    if plain.head_dim not in head_dims:
        plain = replace_fields(plain, head_dim=head_dims[0])
    supports = Supports(
        devices=["cuda"],
        dtypes=[each for each, _ in fits],
        head_dims=head_dims,
        cache_dtypes=[each for each in CACHE_DTYPES if each and takes(dtype, cache_dtype=each)],
        page_sizes=[size for size in range(1, 1025) if takes(dtype, size)],
        storages=["fused"],
        graphs=True,
        # Its attention layer quantizes them on a GPU, for any backend that can take them so.
        fp8_queries=not INTERPRETED,
        # On Hopper it decodes with XQA: see `flashinfer-xqa`.
        roundings=8 if name == "flashinfer" else 4,
        knobs=KNOBS | ({"trtllm": (1, 0)} if name == "flashinfer" else {}),
        **kernel_traits(name),
    )
    if plain.latent:
        # Its windows and non-causal rows are for draft models, which never prefill.
        pair, knobs = (plain.head_dim, plain.value_dim), {**supports.knobs, "short_chunks": (0, 1)}
        return replace(supports, head_dims=[], latent_dims=[pair], knobs=knobs)
    return replace(
        supports,
        window=takes(dtype, window=16),
        non_causal=takes(dtype, causal=False),
        sinks=takes(dtype, sinks=(0.0,) * plain.q_heads),
        # vLLM offers these to every backend, which must refuse them if it lacks them.
        softcap=True,
        shared_cache=True,
        # For ALiBi, flash_attn falls back to FlashAttention 2, which a build may lack.
        alibi=name != "flash_attn" or private.is_fa_version_supported(2),
        compiles_on={*supports.compiles_on, "masks"},
        # Other backends take spans through FlashAttention 4 or kernels of their own.
        masks=["span"] * (name == "triton_attn"),
    )
