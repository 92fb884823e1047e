"""The adapter for a backend in SGLang's registry.

SGLang has no table of what a backend takes. So it is asked to make the backend for a plain and a
latent layer, and the rest is read from the backend's methods and the server's rules for pages.
"""

import inspect
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from pagefuzz import Layer, Limits, Model, Supports
from pagefuzz.backends._gpu import DTYPES, TRITON_E4M3
from pagefuzz.backends._interpreter import INTERPRETED, on_interpreter
from pagefuzz.backends._protocol import DoesNotFit
from pagefuzz.backends._runner import kernel_traits, named_adapter, unknown_backend
from pagefuzz.backends.sglang import private
from pagefuzz.backends.sglang.engine import KNOBS, SGLangRunner
from pagefuzz.backends.sglang.pools import Pools
from pagefuzz.backends.sglang.server import Drafts, Server, use_arguments
from pagefuzz.scenario import Pool

PLAIN = Layer(id=0, q_heads=16, kv_heads=2, head_dim=128, scale=1.0)
LATENT = Layer(id=0, q_heads=16, kv_heads=1, head_dim=576, v_head_dim=512, scale=1.0, latent=True)
PAGE_SIZES = (1, 16, 32, 64, 128)
# How SGLang's backends say that they do not fit a machine or a model.
REFUSALS = (AssertionError, ImportError, NotImplementedError, ValueError)


def adapter(name: str) -> type:
    private.load_plugins()
    if name not in private.ATTENTION_BACKENDS:
        raise unknown_backend("SGLang", name, private.ATTENTION_BACKENDS)
    if not (torch.cuda.is_available() or (INTERPRETED and name == "triton")):
        raise DoesNotFit("it needs a GPU; TRITON_INTERPRET=1 runs sglang/triton without one")
    supports = declared(name)
    if INTERPRETED:
        supports = on_interpreter(supports, max_q_len=70, max_kv_len=140)
    return named_adapter(name, SGLangRunner, supports)


def page_sizes(name: str) -> list[int]:
    """Those that the server does not replace by another."""
    views = (mock.Mock(attention_backend=name, page_size=size) for size in PAGE_SIZES)
    return [view.page_size for view in views if not private.page_constraints(view)]


def made_for(name: str, layer: Layer, page_size: int) -> Any:
    model = Model(
        dtype=torch.float16 if INTERPRETED else getattr(torch, DTYPES[-1]),
        device=torch.device("cpu" if INTERPRETED else "cuda"),
        layers=(layer,),
        pools=(Pool(page_size=page_size, pages=4),),
        knobs=dict.fromkeys(KNOBS, 0),
    )
    use_arguments(name, model, layer, Drafts())
    pools = Pools(model, Limits(max_rows=1, max_tokens=1, max_kv_len=128, buckets=()), [layer])
    return Server(name, model, pools, Drafts()).backend


def declared(name: str) -> Supports:
    sizes, backends, reasons = page_sizes(name), {}, []
    # The backends that are only for MLA do not all check that.
    for layer in [LATENT] if "mla" in name else [PLAIN, LATENT]:
        try:
            backends[layer] = made_for(name, layer, sizes[-1])
        except REFUSALS as refusal:
            reasons.append(f"{type(refusal).__name__}: {refusal}")
    if not backends:
        raise DoesNotFit(f"SGLang says: {reasons[0]}")
    backend = type(next(iter(backends.values())))
    has_graphs = backend.init_cuda_graph_state is not private.AttentionBackend.init_cuda_graph_state
    traits, is_plain = kernel_traits(name), PLAIN in backends
    # Its cache write is compiled for each width of a token.
    traits["compiles_on"].append("shapes")
    for feature in ("window", "sinks") if is_plain else ():
        # No model has them with MLA.
        traits.setdefault("limits_with", {}).setdefault(feature, {})["latent_dims"] = []
    supports = Supports(
        devices=["cuda"],
        dtypes=DTYPES,
        head_dims=[64, 128, 256] * is_plain,
        latent_dims=[(LATENT.head_dim, LATENT.value_dim)] * (LATENT in backends),
        cache_dtypes=TRITON_E4M3,
        fp8_queries=name != "flashinfer",
        page_sizes=None if len(sizes) == len(PAGE_SIZES) else sizes,
        layouts=["NHD"],
        storages=["separate"],
        # The runner replaces a step's padding by SGLang's, which is written.
        scratch_page=True,
        graphs=has_graphs,
        window=is_plain,
        softcap=is_plain,
        sinks=is_plain and "sinks" in inspect.signature(backend.forward_decode).parameters,
        masks=["tree"] * (has_graphs and len(sizes) == len(PAGE_SIZES)),
        knobs=KNOBS | ({} if has_graphs else {"drafts": (0,)}),
        **traits,
    )
    if name != "triton":
        return supports
    # As for `sglang-decode`, which rounds each product in q.k if heads are not grouped.
    logit_error = 2**-11 if INTERPRETED else 2**-8
    return replace(supports, head_dims=range(16, 257, 8), logit_error=logit_error)
