"""What the user asked of a search, and the part of a backend's `Supports` that this leaves."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagefuzz._values import DEFAULT_TIMEOUT, OPT_IN_COMPILES
from pagefuzz._worker.messages import Unavailable
from pagefuzz.scenario import Layer, Scenario, Supports
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits


@dataclass(frozen=True, kw_only=True)
class Options:
    seed: int
    seconds: float | None = None
    examples: int | None = None
    stream: str = "1"  # tells apart the shards and workers of one run
    dtypes: Collection[str] = ()
    head_dims: Collection[int] = ()
    compiles: Collection[str] = ()
    timeout: float = DEFAULT_TIMEOUT
    regressions: Path = Path("regressions")
    max_findings: int = 10
    huge_pools: bool = False
    model: tuple[Layer, ...] | None = None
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
        changes["head_dim_pairs"] = [
            p for p in supports.head_dim_pairs if p[0] in options.head_dims
        ]
        if not changes["head_dims"]:
            raise Unavailable("it takes none of the head sizes that were asked for")
    elif "head_dim" in costly:
        changes |= {"head_dims": [preferred(supports.head_dims, 128, 64)], "head_dim_pairs": ()}
        if supports.head_dims is None or len(supports.head_dims) > 1:
            held.append(f"head sizes other than {changes['head_dims'][0]} (--head-dim)")

    for feature in OPT_IN_COMPILES:
        if feature in costly and getattr(supports, feature) and feature not in options.compiles:
            changes[feature] = False
            held.append(f"{feature} (--compile {feature})")
    notes = [f"not tried, since each needs another compile: {', '.join(held)}"] if held else []
    return replace(supports, **changes), notes
