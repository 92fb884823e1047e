"""What the user asked of a search, and the part of a backend's `Supports` that this leaves."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagefuzz._values import DEFAULT_TIMEOUT
from pagefuzz._worker.messages import Unavailable
from pagefuzz.scenario import Layer, Scenario, Supports
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits
from pagefuzz.scenario._types import OptInCheck

# What a run keeps to on each axis of compiles that the user did not ask for.
_FEATURES_OFF: dict[str, tuple[str, Any]] = {
    **{name: (name, False) for name in ("softcap", "sinks", "alibi")},
    "fp8": ("cache_dtypes", ()),
    "masks": ("masks", ()),
}
_USUAL_SIZES = {"page_size": (16, 64), "group": (4, 8)}


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int
    seconds: float | None = None
    examples: int | None = None
    stream: str = "1"  # tells apart the shards and workers of one run
    dtypes: Collection[str] = ()
    head_dims: Collection[int] = ()
    compiles: Collection[str] = ()
    checks: Collection[OptInCheck] = ()
    timeout: float = DEFAULT_TIMEOUT
    regressions: Path = Path("regressions")
    max_findings: int = 10
    huge_pools: bool = False
    model: tuple[tuple[Layer, ...], ...] | None = None  # each form that engines run it in
    around: Scenario | None = None


def narrowed(supports: Supports, options: Options) -> tuple[Supports, list[str]]:
    """Also returns notes on what was left out unasked: each compile can take minutes."""
    changes: dict[str, Any] = {}
    held = []
    # A given model or case needs few compiles, and must not be cut down.
    costly = () if options.model or options.around else supports.compiles_on
    if options.dtypes:
        changes["dtypes"] = [dtype for dtype in supports.dtypes if dtype in options.dtypes]
        if not changes["dtypes"]:
            raise Unavailable(f"it takes only {' and '.join(map(str, supports.dtypes))}")
    elif "dtype" in supports.compiles_on and not options.around and len(supports.dtypes) > 1:
        changes["dtypes"] = ["bfloat16"]
        held.append("float16 (--dtype)")

    if options.head_dims:
        changes["head_dims"] = [dim for dim in options.head_dims if admits(supports.head_dims, dim)]
        for name in ("head_dim_pairs", "latent_dims"):
            changes[name] = [p for p in getattr(supports, name) if p[0] in options.head_dims]
        if not any(changes[name] for name in ("head_dims", "head_dim_pairs", "latent_dims")):
            raise Unavailable("it takes none of the head sizes that were asked for")
    elif "head_dim" in costly and supports.head_dims != ():
        changes["head_dims"] = [preferred(supports.head_dims, 128, 64)]
        changes |= {"head_dim_pairs": (), "latent_dims": ()}
        if supports.head_dims is None or len(supports.head_dims) > 1:
            held.append(f"head sizes other than {changes['head_dims'][0]} (--head-dim)")

    for axis in (each for each in costly if each not in options.compiles):
        if axis in _FEATURES_OFF and getattr(supports, _FEATURES_OFF[axis][0]):
            changes.update([_FEATURES_OFF[axis]])
            held.append(f"{axis} (--compile {axis})")
        elif axis in _USUAL_SIZES:
            declared = getattr(supports, f"{axis}s")
            sizes = [size for size in _USUAL_SIZES[axis] if admits(declared, size)]
            changes[f"{axis}s"] = sizes = sizes or [preferred(declared)]
            if declared is None or len(declared) > len(sizes):
                kept = " and ".join(map(str, sizes))
                held.append(f"{axis.replace('_', ' ')}s other than {kept} (--compile {axis})")
    notes = [f"not tried, since each needs another compile: {', '.join(held)}"] if held else []
    if untaken := ", ".join(_asked_in_vain(supports, options)):
        notes.append(f"asked for, but not taken by the backend: {untaken}")
    return replace(supports, **changes), notes


def _asked_in_vain(supports: Supports, options: Options) -> Iterator[str]:
    yield from (dtype for dtype in options.dtypes if dtype not in supports.dtypes)
    unequal = {dim for dim, _ in (*supports.head_dim_pairs, *supports.latent_dims)}
    for dim in options.head_dims:
        if not admits(supports.head_dims, dim) and dim not in unequal:
            yield f"head size {dim}"
    for axis, (name, _) in _FEATURES_OFF.items():
        if axis in options.compiles and not getattr(supports, name):
            yield axis
    for knob in options.around.knobs if options.around else ():
        if knob not in supports.knobs:
            yield f"the knob {knob}"


def declared_slack(supports: Supports) -> Iterator[str]:
    if supports.logit_error:
        yield f"the bound allows a declared relative error of {supports.logit_error:.2g} in q·k"
    if supports.tanh_error and supports.softcap:
        yield f"the bound allows a declared relative error of {supports.tanh_error:.2g} in tanh"
