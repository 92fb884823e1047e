"""The part of a backend's `Supports` that a search keeps to under its settings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pagefuzz._settings import Settings
from pagefuzz._worker.messages import Unavailable
from pagefuzz.scenario import Supports
from pagefuzz.scenario._features import FEATURES
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits

_OPT_IN = {each.compile_axis: each for each in FEATURES if each.compile_is_opt_in}
_USUAL_SIZES = {"page_size": (16, 64), "group": (4, 8)}


def narrowed(supports: Supports, settings: Settings) -> tuple[Supports, dict[str, str]]:
    """Also returns what it left out, and why. A compile can take minutes, so most are opt-in."""
    changes: dict[str, Any] = {}
    left_out: dict[str, str] = {}
    # A given model or case needs few compiles, and must not be cut down.
    costly = () if settings.model or settings.around else supports.compiles_on
    if settings.dtypes:
        changes["dtypes"] = [dtype for dtype in supports.dtypes if dtype in settings.dtypes]
        if not changes["dtypes"]:
            asked = " or ".join(settings.dtypes)
            raise Unavailable(f"it takes only {_listed(supports.dtypes)}, not {asked}")
        others = (str(dtype) for dtype in supports.dtypes if dtype not in settings.dtypes)
        left_out |= dict.fromkeys(others, "not asked for")
    elif "dtype" in supports.compiles_on and not settings.around and len(supports.dtypes) > 1:
        kept = "bfloat16" if "bfloat16" in supports.dtypes else "float16"
        changes["dtypes"] = [kept]
        left_out |= {str(e): "another compile: --dtype" for e in supports.dtypes if e != kept}

    if dims := settings.head_dims:
        changes["head_dims"] = [dim for dim in dims if admits(supports.head_dims, dim)]
        for name in ("head_dim_pairs", "latent_dims"):
            changes[name] = [pair for pair in getattr(supports, name) if pair[0] in dims]
        if not any(changes[name] for name in ("head_dims", "head_dim_pairs", "latent_dims")):
            raise Unavailable("it takes none of the head sizes that were asked for")
        left_out[f"head sizes other than {_listed(dims)}"] = "not asked for"
    elif "head_dim" in costly and supports.head_dims != ():
        dim = preferred(supports.head_dims, 128, 64)
        changes |= {"head_dims": [dim], "head_dim_pairs": (), "latent_dims": ()}
        unequal = supports.head_dim_pairs or supports.latent_dims
        if supports.head_dims != (dim,) or unequal:
            left_out[f"head sizes other than {dim}"] = "another compile: --head-dim"

    if size := settings.page_size:
        if not admits(supports.page_sizes, size):
            raise Unavailable(f"it does not take pages of {size}")
        changes["page_sizes"], costly = [size], [each for each in costly if each != "page_size"]
        left_out[f"page sizes other than {size}"] = "not asked for"

    for axis in (each for each in costly if each not in settings.compile):
        why = f"another compile: --compile {axis}"
        if (feature := _OPT_IN.get(axis)) and getattr(supports, feature.switch):
            changes[feature.switch] = getattr(Supports(), feature.switch)
            left_out[feature.plural] = why
        elif axis in _USUAL_SIZES:
            declared = getattr(supports, f"{axis}s")
            sizes = [size for size in _USUAL_SIZES[axis] if admits(declared, size)]
            changes[f"{axis}s"] = sizes = sizes or [preferred(declared)]
            if declared is None or len(declared) > len(sizes):
                left_out[f"{axis.replace('_', ' ')}s other than {_listed(sizes)}"] = why
    return replace(supports, **changes), left_out


def asked_but_not_taken(supports: Supports, settings: Settings) -> Iterator[str]:
    yield from (dtype for dtype in settings.dtypes if dtype not in supports.dtypes)
    unequal = {dim for dim, _ in (*supports.head_dim_pairs, *supports.latent_dims)}
    for dim in settings.head_dims:
        if not admits(supports.head_dims, dim) and dim not in unequal:
            yield f"head size {dim}"
    for axis in settings.compile:
        if axis in _OPT_IN and not getattr(supports, _OPT_IN[axis].switch):
            yield axis


def _listed(values: Iterable[object]) -> str:
    return " and ".join(map(str, values))
