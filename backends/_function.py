"""The short form of an adapter: a function whose argument names say what it takes."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pagefuzz.backends._protocol import AdapterMistake, Batch, KVCache, Limits, Model, Result
from pagefuzz.scenario import Layer, Supports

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
}
_DECLARATION = "_pagefuzz_supports"


def supports(**declared: Any) -> Callable[[F], F]:
    """Narrow or widen what a function adapter is given. Takes the fields of `Supports`."""
    fields = [field.name for field in dataclasses.fields(Supports)]
    for name in declared.keys() - fields:
        raise TypeError(f"supports() has no argument {name!r}{_suggestion(name, fields)}")
    Supports(**declared)

    def declare(function: F) -> F:
        setattr(function, _DECLARATION, declared)
        return function

    return declare


def _suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
    return f"; did you mean {close[0]!r}?" if close else ""


def read_signature(function: Callable[..., Result]) -> tuple[Supports, list[str]]:
    """What the function takes, and the names of the arguments to pass."""
    declared = getattr(function, _DECLARATION, {})
    known = [*CORE_ARGUMENTS, *EXTRA_ARGUMENTS, *FEATURE_ARGUMENTS, *declared.get("knobs", ())]
    names: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += [core for core in CORE_ARGUMENTS if core not in names]
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise AdapterMistake(f"argument {name!r} is positional-only, but is passed by name")
        elif name in known:
            names.append(name)
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL:
            raise AdapterMistake(
                f"pagefuzz passes no argument {name!r}{_suggestion(name, known) or '.'} "
                f"The arguments are {', '.join(known)}."
            )
    if "q" not in names:
        raise AdapterMistake(f"the function must name its arguments: {', '.join(CORE_ARGUMENTS)}")
    for argument, feature in FEATURE_ARGUMENTS.items():
        if declared.get(feature) and argument not in names:
            raise AdapterMistake(f"it declares {feature}=True but has no argument {argument!r}")
    named: dict[str, Any] = {feature: name in names for name, feature in FEATURE_ARGUMENTS.items()}
    return Supports(**named | declared), names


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
        self.sinks = {
            layer.id: cache[layer.id].k.new_zeros(()).float().new_tensor(layer.sinks)
            for layer in model.layers
            if layer.kv_heads and layer.sinks
        }

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Result:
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
            "sinks": self.sinks.get(layer.id),
        }
        result = self.function(**{name: arguments[name] for name in self.names})
        if result is None and "out" not in self.names:
            raise AdapterMistake("the function returned None; return out, or (out, lse)")
        return result
