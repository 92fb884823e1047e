"""Small scenarios that lie outside a declaration in just one way."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from pagefuzz._errors import BadField
from pagefuzz._onboarding.plain import (
    EXAMPLES,
    LIMITS,
    UNLIKE_Q_LENS,
    Case,
    plain_case,
    scenario_of,
)
from pagefuzz.scenario import Data, Scenario, Supports
from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits, refusal
from pagefuzz.scenario._types import CacheDType, DType, Layout, Storage
from pagefuzz.scenario._validate import validate

# Sizes that models have, and some that break the usual rules of alignment.
_SIZES = {
    "head_dim": ("head size", (4, 8, 16, 32, 48, 64, 68, 80, 96, 128, 132, 192, 256, 264, 512)),
    "page_size": ("page size", (1, 8, 16, 24, 32, 48, 64, 128, 256, 384, 512, 1024)),
    "group": ("a group of", (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)),
}
_SIZES_A_SIDE = 2
# A limit past this many tokens has no small case.
_MOST_TOKENS = 2**18


class Edge(NamedTuple):
    what: str
    # A field of `Supports`, and what it would have to be, or list too, to admit this.
    field: str
    value: Any
    # Each changes the plain cases in its own way.
    changes: Sequence[Case]
    compile_axis: str | None = None
    # An adapter that reads none of these names cannot pass the option on.
    options: tuple[str, ...] = ()
    # Switches that must be on with it.
    needs: tuple[str, ...] = ()

    def widened(self, supports: Supports) -> Supports:
        value, declared = self.value, getattr(supports, self.field)
        if isinstance(value, str | tuple):
            value = declared if value in declared else (*declared, value)
        changes: dict[str, Any] = dict.fromkeys(self.needs, True) | {self.field: value}
        return dataclasses.replace(supports, **changes)


def base_case(supports: Supports) -> Case:
    plain = plain_case(supports, 2, preferred(supports.groups, 4, 2))
    return plain | {"pages_reversed": True, "data": Data()}


def cases_inside(supports: Supports, base: Case) -> list[Scenario]:
    return [each for each in _batches(supports, base, {}) if not refusal(supports, each)]


def cases_outside(supports: Supports, base: Case, edge: Edge) -> list[Scenario]:
    wider = edge.widened(supports)
    cases = (each for change in edge.changes for each in _batches(supports, base, change))
    return [each for each in cases if refusal(supports, each) and not refusal(wider, each)]


def _batches(supports: Supports, base: Case, change: Case) -> Iterator[Scenario]:
    """A short decode, then a decode and a prefill of two rows over several pages and tiles."""
    room = min(supports.max_kv_len or _MOST_TOKENS, (supports.max_pool_tokens or _MOST_TOKENS) // 3)
    long = min(max(301, 2 * (base | change)["page_size"] + 3), room)
    batches: list[Case] = [{"lengths": ((1, min(5, long)),)}]
    for q_len in sorted({1, min(20, supports.max_q_len or 20, long)}):
        rows = ((q_len, long), (q_len, max(q_len, long // 4)))
        batches.append({"lengths": rows[: supports.max_rows]})
    for batch in [{}] if "lengths" in change else batches:
        scenario = scenario_of(**base | change | batch)
        with suppress(BadField):
            validate(scenario)
            yield scenario


def edges(supports: Supports, base: Case, scales_caches: bool) -> list[Edge]:
    anywhere = (*_memory(scales_caches), *_padding(), *_options())
    every = (*_sizes(supports, base), *_limits(supports, base), *anywhere)
    return [edge for edge in every if edge.widened(supports) != supports]


def _sizes(supports: Supports, base: Case) -> Iterator[Edge]:
    for axis, (name, sizes) in _SIZES.items():
        equal: Case = {"v_head_dim": None, "latent": False} if axis == "head_dim" else {}
        for size in _nearest(getattr(supports, f"{axis}s"), sizes, base[axis]):
            yield Edge(f"{name} {size}", f"{axis}s", None, [equal | {axis: size}], axis)
    if supports.kv_heads:
        count = max(supports.kv_heads) + 1
        yield Edge(f"{count} KV heads", "kv_heads", None, [{"kv_heads": count}])
    if supports.q_heads:
        count = 2 * max(supports.q_heads)
        splits = [{"kv_heads": count // g, "group": g} for g in {1, base["group"], count}]
        yield Edge(f"{count} query heads", "q_heads", None, splits)
    for what, field, qk, v in (
        ("head sizes", "head_dim_pairs", 192, 128),
        ("head sizes", "head_dim_pairs", 128, 64),
        ("a latent cache of", "latent_dims", 576, 512),
    ):
        change = {"head_dim": qk, "v_head_dim": v, "latent": field == "latent_dims"}
        yield Edge(f"{what} {qk}/{v}", field, (qk, v), [change], "head_dim")


def _nearest(declared: Collection[int] | None, sizes: Sequence[int], usual: int) -> list[int]:
    """A few below the declared sizes, a few in their gaps, and a few above."""
    if declared == ():
        return [128]
    sides: dict[tuple[bool, bool], list[int]] = {}
    for size in sorted(sizes, key=lambda size: abs(size - usual)):
        if declared and not admits(declared, size):
            sides.setdefault((size < min(declared), size > max(declared)), []).append(size)
    return sorted(size for side in sides.values() for size in side[:_SIZES_A_SIDE])


def _limits(supports: Supports, base: Case) -> Iterator[Edge]:
    for field, limit in LIMITS.items():
        if (most := getattr(supports, field)) and most < _MOST_TOKENS:
            yield Edge(f"{most + 1} {limit.unit}", field, None, limit.cases(most + 1))
    if supports.max_pool_tokens and supports.max_pool_tokens < _MOST_TOKENS:
        pages = supports.max_pool_tokens // base["page_size"] + 1
        what = f"a pool of {pages * base['page_size']} tokens"
        yield Edge(what, "max_pool_tokens", None, [{"pages": pages}])
    yield Edge("unlike query lengths", "uniform_q_len", False, UNLIKE_Q_LENS)


def _memory(scales_caches: bool) -> Iterator[Edge]:
    for dtype in get_args(DType):
        yield Edge(dtype, "dtypes", dtype, [{"dtype": dtype}], "dtype")
    # Scales that the adapter drops would be blamed on the library.
    scale = 0.5 if scales_caches else 1.0
    for dtype in get_args(CacheDType):
        change = {"cache_dtype": dtype, "k_scale": scale, "v_scale": scale}
        yield Edge(f"a {dtype} cache, scale {scale:g}", "cache_dtypes", dtype, [change], "fp8")
    for layout in get_args(Layout):
        yield Edge(f"layout {layout}", "layouts", layout, [{"layout": layout}])
    for storage in get_args(Storage):
        yield Edge(f"{storage} storage", "storages", storage, [{"storage": storage}])
    yield Edge("strided queries", "strided_q", True, [{"fused_qkv": True}])
    yield Edge("a shared cache", "shared_cache", True, [{"shared_cache": True}])
    yield Edge("NaN in free pages", "tolerates", "nan_free_pages", [{"nan_free_pages": True}])
    yield Edge("NaN in tails", "tolerates", "nan_tails", [{"nan_tails": True}])
    yield Edge("-1 entries", "tolerates", "negative_entries", [{"filler": "negative"}])


def _padding() -> Iterator[Edge]:
    for what, kind, rows in (
        ("with no context", "no_context", [(1, 0)]),
        ("on a dummy page", "dummy_page", [(1, 1)]),
        # Such a row is always of one of the other kinds too.
        ("with no queries", "no_queries", [(0, 0), (0, 1)]),
    ):
        # In front, a padding row can shift the others.
        changes = [{"padding": (row,), "padding_first": True} for row in rows]
        yield Edge(f"padding {what}", "padding", kind, changes)
    yield Edge("graphs", "graphs", True, [{"spare_tokens": 0}])
    changes = [{"spare_tokens": 1}, {"spare_tokens": 1, "padding": ((0, 0),)}]
    yield Edge("padding tokens", "padding_tokens", True, changes)


def _options() -> Iterator[Edge]:
    for option, changes in EXAMPLES.items():
        if not option.arguments:
            continue  # Only an adapter that was written for it can take it.
        names, needs = option.arguments[0][:1], tuple(BY_FIELD[e].switch for e in option.needs)
        yield Edge(option.label, option.switch, True, changes, option.compile_axis, names, needs)
    masks = {"tree": "100 110 101", "span": "110 110 111", "custom": "0101 1010 0011"}
    for kind, lines in masks.items():
        mask = tuple(lines.split())
        changes = [{"mask": mask, "lengths": ((3, kv_len), (3, 5))} for kv_len in (7, 70)]
        yield Edge(f"{kind} masks", "masks", kind, changes, "masks", ("mask", "masks"))
