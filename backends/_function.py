"""The short form of an adapter: a function whose argument names say what it takes."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Never, TypeVar, cast, get_args

from pagefuzz.backends._protocol import AdapterMistake, Batch, KVCache, Limits, Model, Result
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._types import CacheDType, MaskKind

if TYPE_CHECKING:
    from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

CORE_ARGUMENTS = ("q", "k_cache", "v_cache", "page_table", "kv_lens", "q_indptr", "scale")
EXTRA_ARGUMENTS = ("max_q_len", "max_kv_len", "out")
FEATURE_ARGUMENTS = {
    "window": "window",
    "causal": "non_causal",
    "softcap": "softcap",
    "sinks": "sinks",
    "alibi": "alibi",
    "mask": "masks",
    "k_scale": "cache_dtypes",
    "v_scale": "cache_dtypes",
}
# What naming an argument turns on, where that is a list and no switch.
_ALL_KINDS = {"masks": get_args(MaskKind), "cache_dtypes": get_args(CacheDType)}
# What libraries call the same arguments.
_OTHER_NAMES = {
    "q": ("query",),
    "k_cache": ("k", "key_cache"),
    "v_cache": ("v", "value_cache"),
    "page_table": ("block_table", "block_tables"),
    "kv_lens": ("seq_lens", "cache_seqlens", "context_lens", "seqused_k"),
    "q_indptr": ("qo_indptr", "cu_seqlens_q", "query_start_loc"),
    "scale": ("sm_scale", "softmax_scale"),
    "max_q_len": ("max_seqlen_q",),
    "max_kv_len": ("max_seqlen_k",),
    "window": ("window_size", "window_left", "sliding_window"),
    "causal": ("is_causal",),
    "softcap": ("logits_soft_cap", "logit_cap"),
    "sinks": ("s_aux",),
    "alibi": ("alibi_slopes",),
    "mask": ("custom_mask", "attn_mask"),
    "k_scale": ("k_descale",),
    "v_scale": ("v_descale",),
}
_DECLARATION = "_pagefuzz_supports"


def supports(*misplaced: Never, **declared: Any) -> Callable[[F], F]:
    """Narrow or widen what an adapter is given. Takes the fields of `Supports`.

    It adds to what the function or class declares already, and wins where both name a field.
    """
    if misplaced:
        raise TypeError("supports() takes keywords only, as in @pagefuzz.supports(max_q_len=1)")
    fields = [field.name for field in dataclasses.fields(Supports)]
    for name in sorted(declared.keys() - fields):
        meant = FEATURE_ARGUMENTS.get(name) or _closest(name, fields, 0.5)
        hint = f"did you mean {meant!r}?" if meant else f"the arguments are {', '.join(fields)}"
        raise TypeError(f"supports() has no argument {name!r}; {hint}")
    Supports(**declared)

    def declare(adapter: F) -> F:
        if inspect.isclass(adapter):
            cast(Any, adapter).supports = dataclasses.replace(class_supports(adapter), **declared)
        else:
            setattr(adapter, _DECLARATION, getattr(adapter, _DECLARATION, {}) | declared)
        return adapter

    return declare


def class_supports(adapter: type) -> Supports:
    found = getattr(adapter, "supports", Supports())
    if not isinstance(found, Supports):
        raise AdapterMistake("the class's `supports` must be a pagefuzz.Supports")
    return found


def _closest(name: str, known: list[str], likeness: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=likeness)), None)


def _meant(name: str, unnamed: list[str], likeness: float) -> str | None:
    renamed = (each for each in unnamed if name in _OTHER_NAMES.get(each, ()))
    return next(renamed, None) or _closest(name, unnamed, likeness)


def read_signature(function: Callable[..., Result]) -> tuple[Supports, list[str]]:
    """What the function takes, and the names of the arguments to pass."""
    declared = getattr(function, _DECLARATION, {})
    known = [*CORE_ARGUMENTS, *EXTRA_ARGUMENTS, *FEATURE_ARGUMENTS]
    for knob in declared.get("knobs", ()):
        if knob in known:
            raise AdapterMistake(f"the knob {knob!r} has the name of an argument; rename it")
        known.append(knob)
    parameters = inspect.signature(function).parameters
    unnamed = [name for name in known if name not in parameters]
    names: list[str] = []
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += [core for core in CORE_ARGUMENTS if core not in names]
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise AdapterMistake(f"argument {name!r} is positional-only, but is passed by name")
        elif name in known:
            names.append(name)
        elif parameter.default is not parameter.empty:
            _reject_lookalike(name, unnamed, declared)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            meant = _meant(name, unnamed, 0.5)
            hint = f"; did you mean {meant!r}?" if meant else "."
            raise AdapterMistake(
                f"pagefuzz passes no argument {name!r}{hint} The arguments are {', '.join(known)}."
            )
    if "q" not in names:
        raise AdapterMistake(f"the function must name its arguments: {', '.join(CORE_ARGUMENTS)}")
    for argument, feature in FEATURE_ARGUMENTS.items():
        if declared.get(feature) and argument not in names:
            raise AdapterMistake(
                f"it declares {feature}={declared[feature]!r} but has no argument {argument!r}"
            )
    for knob in declared.get("knobs", ()):
        if knob not in names:
            raise AdapterMistake(f"it declares the knob {knob!r} but has no such argument")
    lacking = {feature for name, feature in FEATURE_ARGUMENTS.items() if name not in names}
    named: dict[str, Any] = {
        feature: _ALL_KINDS.get(feature, True)
        for feature in FEATURE_ARGUMENTS.values()
        if feature not in lacking
    }
    return Supports(**named | declared), names


def _reject_lookalike(name: str, unnamed: list[str], declared: Mapping[str, Any]) -> None:
    """It would keep its default, and a clean run would not have tested what its author meant."""
    meant = _meant(name, [each for each in unnamed if each not in EXTRA_ARGUMENTS], 0.8)
    feature = FEATURE_ARGUMENTS.get(meant or "")
    if meant and feature not in declared:
        off = "()" if feature in _ALL_KINDS else "False"
        way_out = f" To leave it untested, declare @pagefuzz.supports({feature}={off})."
        raise AdapterMistake(
            f"pagefuzz passes no argument {name!r}, so it would keep its default; "
            f"did you mean {meant!r}?{way_out if feature else ''}"
        )


class FunctionAdapter:
    """Drives a function through the class protocol."""

    def __init__(
        self,
        function: Callable[..., Result],
        names: list[str],
        model: Model,
        cache: Mapping[int, KVCache],
        limits: Limits,
    ) -> None:
        self.function, self.names, self.knobs, self.cache = function, names, model.knobs, cache
        import torch

        self.by_head = {
            (name, layer.id): torch.tensor(values, dtype=torch.float32, device=model.device)
            for layer in model.layers
            for name, values in (("sinks", layer.sinks), ("alibi", layer.alibi))
            if layer.kv_heads and values
        }

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Result:
        k_scale, v_scale = cache_scales(layer)
        arguments = {
            **self.knobs,
            "q": q,
            "k_cache": self.cache[layer.id].k,
            "v_cache": self.cache[layer.id].v,
            "page_table": self.batch.page_tables[layer.pool],
            "kv_lens": self.batch.kv_lens,
            "q_indptr": self.batch.q_indptr,
            "scale": layer.scale,
            "max_q_len": self.batch.max_q_len,
            "max_kv_len": self.batch.max_kv_len,
            "out": out,
            "window": layer.window,
            "causal": layer.causal,
            "softcap": layer.softcap,
            "sinks": self.by_head.get(("sinks", layer.id)),
            "alibi": self.by_head.get(("alibi", layer.id)),
            "mask": self.batch.masks.get(layer.id),
            "k_scale": k_scale,
            "v_scale": v_scale,
        }
        result = self.function(**{name: arguments[name] for name in self.names})
        if result is None and "out" not in self.names:
            raise AdapterMistake(
                "the function returned None; return out or (out, lse), or name the argument `out` "
                "and fill it"
            )
        return result
