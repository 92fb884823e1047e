"""The short form of an adapter: a function whose argument names say what it takes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Never, TypeVar, cast

from pagefuzz._spelling import closest
from pagefuzz.backends._protocol import (
    METHODS,
    AdapterMistake,
    Batch,
    KVCache,
    Limits,
    Model,
    Result,
)
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import FEATURES, PER_HEAD, options_of
from pagefuzz.scenario._geometry import cache_scales, scales_by_head

if TYPE_CHECKING:
    from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

CORE_ARGUMENTS = ("q", "k_cache", "v_cache", "page_table", "kv_lens", "q_indptr", "scale")
EXTRA_ARGUMENTS = ("max_q_len", "max_kv_len", "out")
FEATURE_ARGUMENTS = {names[0]: feature for feature in FEATURES for names in feature.arguments}
# These say how a context is stored, which changes no answer.
STORAGE_ARGUMENTS = ("k_scale_cache", "v_scale_cache", "cp_size", "cp_rank")
ORACLE_ARGUMENTS = {k: v for k, v in FEATURE_ARGUMENTS.items() if k not in STORAGE_ARGUMENTS}
ARGUMENTS = (*CORE_ARGUMENTS, *EXTRA_ARGUMENTS, *FEATURE_ARGUMENTS)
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
    **{names[0]: names[1:] for feature in FEATURES for names in feature.arguments},
}
# The defaults by which libraries leave a feature off.
_OFF_VALUES = ("None", "False", "True", "0", "0.0", "-1", "(-1, -1)", "[-1, -1]", "(None, None)")
_DECLARATION = "_pagefuzz_supports"
_NAME_THE_ARGUMENTS = (
    "If a decorator hides it, give that decorator functools.wraps. Otherwise call it from a "
    f"function, which must name its arguments: {', '.join(CORE_ARGUMENTS)}, and any optional ones."
)


def supports(*misplaced: Never, **declared: Any) -> Callable[[F], F]:
    """Narrow or widen what an adapter is given. Takes the fields of `Supports`.

    It adds to what the function or class declares already, and wins where both name a field.
    """
    if misplaced:
        raise TypeError("supports() takes keywords only, as in @pagefuzz.supports(max_q_len=1)")
    fields = [field.name for field in dataclasses.fields(Supports)]
    for name in sorted(declared.keys() - fields):
        feature = FEATURE_ARGUMENTS.get(name)
        meant = feature.switch if feature else closest(name, fields)
        hint = f"did you mean {meant!r}?" if meant else f"the arguments are {', '.join(fields)}"
        raise TypeError(f"supports() has no argument {name!r}; {hint}")
    # `topks` is valid only beside what the class declares, so it is checked with that.
    Supports(**{name: value for name, value in declared.items() if name != "topks"})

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


def read_signature(function: Callable[..., Result]) -> tuple[Supports, list[str]]:
    """What the function takes, and the names of the arguments to pass."""
    declared = getattr(function, _DECLARATION, {})
    knobs = declared.get("knobs", ())
    for knob in knobs:
        if knob in ARGUMENTS:
            raise AdapterMistake(f"the knob {knob!r} has the name of an argument; rename it")
    known, parameters = [*ARGUMENTS, *knobs], _readable_parameters(function, declared)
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
            _reject_lookalike(parameter, unnamed, declared)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            meant = _likely_name(name, unnamed) or _feature_named_in(name, unnamed)
            hint = f"; did you mean {meant!r}?" if meant else "."
            raise AdapterMistake(
                f"pagefuzz passes no argument {name!r}{hint} The arguments are {', '.join(known)}."
            )
    if "q" not in names:
        raise AdapterMistake(f"the function must name its arguments: {', '.join(CORE_ARGUMENTS)}")
    for argument, feature in FEATURE_ARGUMENTS.items():
        if (value := declared.get(feature.switch)) and argument not in names:
            raise AdapterMistake(
                f"it declares {feature.switch}={value!r} but has no argument {argument!r}"
            )
    if declared.get("head_scales") and not {"k_scale", "v_scale"} <= {*names}:
        raise AdapterMistake("it declares head_scales=True but lacks 'k_scale' or 'v_scale'")
    if declared.get("rotary"):
        raise AdapterMistake("it declares rotary embeddings, which only a class adapter is given")
    for knob in knobs:
        if knob not in names:
            raise AdapterMistake(f"it declares the knob {knob!r} but has no such argument")
    named: dict[str, Any] = {
        feature.switch: feature.kinds or True
        for feature in FEATURE_ARGUMENTS.values()
        if all(spellings[0] in names for spellings in feature.arguments)
    }
    try:
        return Supports(**named | declared), names
    except ValueError as error:
        raise AdapterMistake(f"{error}; its arguments are {', '.join(names)}") from None


def unpassed_arguments(adapter: Any) -> tuple[str, ...]:
    """The arguments of a function, or of a class's methods, that always keep their defaults."""
    rest: list[inspect.Parameter] = []
    if inspect.isclass(adapter):
        for name, passed in METHODS.items():
            if inspect.isfunction(method := inspect.getattr_static(adapter, name, None)):
                _self, *own = inspect.signature(method).parameters.values()
                rest += own[len(passed) :]
    else:
        names, parameters = read_signature(adapter)[1], inspect.signature(adapter).parameters
        rest = [parameter for name, parameter in parameters.items() if name not in names]
    return tuple(dict.fromkeys(each.name for each in rest if each.default is not each.empty))


def _readable_parameters(
    function: Callable[..., Result], declared: Mapping[str, Any]
) -> Mapping[str, inspect.Parameter]:
    """A wrapper that hides the real arguments would leave their features untested."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        raise AdapterMistake(f"its signature cannot be read. {_NAME_THE_ARGUMENTS}") from None
    parameters = signature.parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if parameters.keys() >= set(CORE_ARGUMENTS):
        return parameters
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        raise AdapterMistake(
            f"its signature cannot be read from {signature}. {_NAME_THE_ARGUMENTS}"
        )
    if inspect.Parameter.VAR_KEYWORD in kinds:
        for name in _wrapped_arguments(function):
            feature = FEATURE_ARGUMENTS.get(name)
            if feature and name not in parameters and feature.switch not in declared:
                raise AdapterMistake(
                    f"its signature cannot be read from {signature}: the function that it wraps "
                    f"takes {name!r}, which would never be passed. {_NAME_THE_ARGUMENTS}"
                )
    return parameters


def _wrapped_arguments(wrapper: object) -> list[str]:
    """Of the functions that a closure or a callable object holds."""
    if inspect.isfunction(wrapper):
        held = inspect.getclosurevars(wrapper).nonlocals
    else:
        held = getattr(wrapper, "__dict__", {})
    names: list[str] = []
    for each in held.values():
        with suppress(TypeError, ValueError):
            names += inspect.signature(each).parameters
    return names


def _likely_name(name: str, candidates: Collection[str]) -> str | None:
    renamed = (each for each in candidates if name in _OTHER_NAMES.get(each, ()))
    return next(renamed, None) or closest(name, candidates)


def _feature_named_in(name: str, candidates: Collection[str]) -> str | None:
    """As `window` is in `sliding_window_size`, or `sinks` in `sink_logits`."""
    letters = name.lower().replace("_", "")
    for each in filter(FEATURE_ARGUMENTS.__contains__, candidates):
        if any(
            spelling.replace("_", "").removesuffix("s") in letters
            for spelling in (each, *_OTHER_NAMES[each])
        ):
            return each
    return None


def _reject_lookalike(
    parameter: inspect.Parameter, unnamed: list[str], declared: Mapping[str, Any]
) -> None:
    """It would keep its default, and a clean run would not have tested what its author meant."""
    name = parameter.name
    meant = _likely_name(name, [each for each in unnamed if each not in EXTRA_ARGUMENTS])
    # `mask_value=-1e9` is a setting, and no switch for masks.
    if not meant and repr(parameter.default) in _OFF_VALUES:
        meant = _feature_named_in(name, unnamed)
    feature = FEATURE_ARGUMENTS.get(meant or "")
    if not meant or (feature and feature.switch in declared):
        return
    message = f"pagefuzz passes no argument {name!r}, so it would keep its default; "
    message += f"did you mean {meant!r}?"
    if feature:
        off = "()" if feature.kinds else "False"
        message += f" To leave it untested, declare @pagefuzz.supports({feature.switch}={off})."
    raise AdapterMistake(message)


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
        import torch

        self.function, self.names, self.cache = function, names, cache
        self.layer_arguments = {}
        for layer in model.layers:
            values = options_of(layer)
            for name in PER_HEAD:
                if layer.kv_heads and (per_head := values[name]):
                    values[name] = torch.tensor(per_head, dtype=torch.float32, device=model.device)
            values["k_scale"], values["v_scale"] = cache_scales(layer)
            if layer.head_scales:
                pairs = torch.tensor(scales_by_head(layer), device=model.device)
                values["k_scale"], values["v_scale"] = pairs.T.contiguous()
            values |= {"cp_size": layer.cp_size or 1, "cp_rank": 0}
            for name in ("k_scale_cache", "v_scale_cache"):
                values[name] = getattr(cache.get(layer.id), name, None)
            self.layer_arguments[layer.id] = {**model.knobs, **values, "scale": layer.scale}

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def arguments(self, layer: Layer, q: Tensor, out: Tensor, **own: Any) -> dict[str, Any]:
        everything = {
            **self.layer_arguments[layer.id],
            "q": q,
            "k_cache": self.cache[layer.id].k,
            "v_cache": self.cache[layer.id].v,
            "page_table": self.batch.page_tables[layer.pool],
            "kv_lens": self.batch.kv_lens,
            "q_indptr": self.batch.q_indptr,
            "max_q_len": self.batch.max_q_len,
            "max_kv_len": self.batch.max_kv_len,
            "out": out,
            "mask": self.batch.masks.get(layer.id),
            "selected": self.batch.selected.get(layer.id),
            **own,
        }
        return {name: everything[name] for name in self.names}

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Result:
        if layer.cp_size:
            return self._attend_over_ranks(layer, q, out)
        result = self.function(**self.arguments(layer, q, out))
        if result is None and "out" not in self.names:
            raise AdapterMistake(
                "the function returned None; return out or (out, lse), or name the argument `out` "
                "and fill it"
            )
        return result

    def _attend_over_ranks(self, layer: Layer, q: Tensor, out: Tensor) -> Result:
        from pagefuzz.backends._ranks import over_ranks

        def on_rank(rank: int, k: Tensor, v: Tensor) -> Result:
            given = self.arguments(layer, q, out, cp_rank=rank, k_cache=k, v_cache=v)
            result = self.function(**given)
            if "out" in given and isinstance(result, tuple):
                return out, result[1]  # As in any call, `out` is what a caller reads.
            return result

        return over_ranks(on_rank, layer.cp_size or 1, *self.cache[layer.id], out)
