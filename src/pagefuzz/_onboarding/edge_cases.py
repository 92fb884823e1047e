"""Small scenarios that lie outside a declaration in just one way."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from pagefuzz._onboarding.plain import Lengths, Plain
from pagefuzz.scenario import Bucket, Data, Scenario, Supports
from pagefuzz.scenario._features import OPTIONS
from pagefuzz.scenario._geometry import ceil_div, query_tokens
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits, refusal
from pagefuzz.scenario._types import CacheDType, DType, Layout, Storage
from pagefuzz.scenario._validate import InvalidScenario, validate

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
    admitted_by: tuple[str, Any]
    # Each changes the plain cases in its own way.
    variants: Sequence[Mapping[str, Any]] = ({},)
    edit: Callable[[Scenario], Scenario] = lambda scenario: scenario
    # An adapter that reads none of these names cannot pass the option on.
    options: tuple[str, ...] = ()
    compile_axis: str | None = None


def plain_case(supports: Supports) -> Plain:
    plain = Plain.within(supports).with_heads(supports, 2, preferred(supports.groups, 4, 2))
    return plain._replace(pages_reversed=True)


def cases_inside(supports: Supports, plain: Plain) -> list[Scenario]:
    return [each for each in _batches(supports, plain, {}) if not refusal(supports, each)]


def cases_outside(supports: Supports, plain: Plain, edge: Edge) -> list[Scenario]:
    wider = _widened(supports, edge)
    cases = (edge.edit(each) for v in edge.variants for each in _batches(supports, plain, v))
    return [
        each
        for each in cases
        if refusal(supports, each) and not refusal(wider, each) and _is_valid(each)
    ]


def _is_valid(scenario: Scenario) -> bool:
    try:
        validate(scenario)
    except InvalidScenario:
        return False
    return True


def _batches(supports: Supports, plain: Plain, changes: Mapping[str, Any]) -> Iterator[Scenario]:
    """A short decode, then a decode and a prefill of two rows over several pages and tiles."""
    plain = plain._replace(**changes)
    room = min(supports.max_kv_len or _MOST_TOKENS, (supports.max_pool_tokens or _MOST_TOKENS) // 3)
    long, q_len = min(max(301, 2 * plain.page_size + 3), room), min(20, supports.max_q_len or 20)
    batches: list[Lengths] = [((1, min(5, long)),)]
    for queries in sorted({1, min(q_len, long)}):
        batches.append(((queries, long), (queries, max(queries, long // 4)))[: supports.max_rows])
    for lengths in [plain.lengths] if "lengths" in changes else batches:
        yield replace(plain._replace(lengths=lengths).scenario(), data=Data())


def edges(supports: Supports, plain: Plain, scales_caches: bool) -> Iterator[Edge]:
    everywhere = (*_memory(scales_caches), *_padding(), *_options())
    for edge in (*_sizes(supports, plain), *_limits(supports, plain), *everywhere):
        if _widened(supports, edge) != supports:
            yield edge


def _widened(supports: Supports, edge: Edge) -> Supports:
    field, value = edge.admitted_by
    if isinstance(value, str | tuple):
        listed = getattr(supports, field)
        value = listed if value in listed else (*listed, value)
    return dataclasses.replace(supports, **{field: value})


def _sizes(supports: Supports, plain: Plain) -> Iterator[Edge]:
    equal = {"v_head_dim": None, "latent": False}
    for axis, (name, sizes) in _SIZES.items():
        for size in _nearest(getattr(supports, f"{axis}s"), sizes, getattr(plain, axis)):
            change = {axis: size} | (equal if axis == "head_dim" else {})
            yield Edge(f"{name} {size}", (f"{axis}s", None), [change], compile_axis=axis)
    if supports.kv_heads:
        count = max(supports.kv_heads) + 1
        yield Edge(f"{count} KV heads", ("kv_heads", None), [{"kv_heads": count}])
    if supports.q_heads:
        count = 2 * max(supports.q_heads)
        splits = [{"kv_heads": count // g, "group": g} for g in {1, plain.group, count}]
        yield Edge(f"{count} query heads", ("q_heads", None), splits)
    for what, field, (head_dim, v_head_dim) in (
        ("head sizes", "head_dim_pairs", (192, 128)),
        ("head sizes", "head_dim_pairs", (128, 64)),
        ("a latent cache of", "latent_dims", (576, 512)),
    ):
        pair = {"head_dim": head_dim, "v_head_dim": v_head_dim, "latent": field == "latent_dims"}
        admitted_by = (field, (head_dim, v_head_dim))
        yield Edge(f"{what} {head_dim}/{v_head_dim}", admitted_by, [pair], compile_axis="head_dim")


def _nearest(declared: Collection[int] | None, sizes: Sequence[int], usual: int) -> list[int]:
    """A few below the declared sizes, a few in their gaps, and a few above."""
    if declared == ():
        return [128]
    sides: dict[tuple[bool, bool], list[int]] = {}
    for size in sorted(sizes, key=lambda size: abs(size - usual)):
        if declared and not admits(declared, size):
            sides.setdefault((size < min(declared), size > max(declared)), []).append(size)
    return sorted(size for side in sides.values() for size in side[:_SIZES_A_SIDE])


def _limits(supports: Supports, plain: Plain) -> Iterator[Edge]:
    past: dict[str, tuple[str, Callable[[int], list[Lengths]]]] = {
        "max_q_len": ("queries in a row", lambda n: [((n, n + 4),), ((n, n + 70), (n, n))]),
        "max_kv_len": ("keys in a row", lambda n: [((1, n),)]),
        "max_rows": ("rows", lambda n: [((1, 5),) * n]),
    }
    for field, (unit, batches) in past.items():
        if (limit := getattr(supports, field)) and limit < _MOST_TOKENS:
            variants = [{"lengths": lengths} for lengths in batches(limit + 1)]
            yield Edge(f"{limit + 1} {unit}", (field, None), variants)
    if supports.max_pool_tokens and supports.max_pool_tokens < _MOST_TOKENS:
        pages = supports.max_pool_tokens // plain.page_size + 1
        yield Edge(
            f"a pool of {pages * plain.page_size} tokens",
            ("max_pool_tokens", None),
            edit=lambda scenario: _at_the_end_of(pages, scenario),
        )
    unlike = [{"lengths": ((1, 5), (2, 7))}, {"lengths": ((3, 70), (1, 3))}]
    yield Edge("unlike query lengths", ("uniform_q_len", False), unlike)


def _at_the_end_of(pages: int, scenario: Scenario) -> Scenario:
    (pool,), (step,) = scenario.pools, scenario.steps
    shift = pages - pool.pages + 1
    rows = (
        replace(row, pages=(tuple(page + shift for page in row.pages[0]),)) for row in step.rows
    )
    return replace(
        scenario, pools=(replace(pool, pages=pages),), steps=(replace(step, rows=tuple(rows)),)
    )


def _memory(scales_caches: bool) -> Iterator[Edge]:
    for dtype in get_args(DType):
        yield Edge(dtype, ("dtypes", dtype), [{"dtype": dtype}], compile_axis="dtype")
    for dtype in get_args(CacheDType):
        # Scales that the adapter drops would be blamed on the library.
        scale = 0.5 if scales_caches else 1.0
        change = {"cache_dtype": dtype, "cache_scale": scale}
        what = f"a {dtype} cache, scale {scale:g}"
        yield Edge(what, ("cache_dtypes", dtype), [change], compile_axis="fp8")
    for layout in get_args(Layout):
        yield Edge(f"layout {layout}", ("layouts", layout), [{"layout": layout}])
    for storage in get_args(Storage):
        yield Edge(f"{storage} storage", ("storages", storage), [{"storage": storage}])
    yield Edge("strided queries", ("strided_q", True), [{"fused_qkv": True}])
    yield Edge("a shared cache", ("shared_cache", True), edit=_with_a_reader)
    for what, level, change in (
        ("NaN in free pages", "nan_free_pages", {"nan_free_pages": True}),
        ("NaN in tails", "nan_tails", {"nan_tails": True}),
        ("-1 entries", "negative_entries", {"filler": "negative"}),
    ):
        yield Edge(what, ("tolerates", level), edit=_setting(change))


def _setting(fields: Mapping[str, Any]) -> Callable[[Scenario], Scenario]:
    return lambda scenario: replace(scenario, **fields)


def _with_a_reader(scenario: Scenario) -> Scenario:
    (layer,) = scenario.layers
    return replace(scenario, layers=(layer, replace(layer, id=1, shares_cache=0)))


def _padding() -> Iterator[Edge]:
    def rows(*shapes: tuple[int, int]) -> list[dict[str, Any]]:
        return [{"padding": (shape,)} for shape in shapes]

    yield Edge("padding with no context", ("padding", "no_context"), rows((1, 0)), _padding_first)
    yield Edge("padding on a dummy page", ("padding", "dummy_page"), rows((1, 1)), _padding_first)
    # Such a row is always of one of the other kinds too.
    yield Edge(
        "padding with no queries", ("padding", "no_queries"), rows((0, 0), (0, 1)), _padding_first
    )
    yield Edge("graphs", ("graphs", True), edit=lambda scenario: _replayed(scenario, 0))
    yield Edge(
        "padding tokens", ("padding_tokens", True), [{}, *rows((0, 0))], lambda s: _replayed(s, 1)
    )


def _padding_first(scenario: Scenario) -> Scenario:
    """In front, a padding row can shift the others."""
    (step,) = scenario.steps
    return replace(scenario, steps=(replace(step, rows=(step.rows[-1], *step.rows[:-1])),))


def _replayed(scenario: Scenario, spare_tokens: int) -> Scenario:
    (step,) = scenario.steps
    rows, tokens = len(step.rows), query_tokens(step.rows) + spare_tokens
    longest = max(ceil_div(tokens, rows), *(row.q_len for row in step.rows))
    bucket = Bucket(rows=rows, tokens=tokens, max_q_len=longest)
    return replace(scenario, steps=(replace(step, bucket=bucket),))


def _options() -> Iterator[Edge]:
    for each in OPTIONS:
        variants = [{"option": (each, number)} for number in range(len(each.examples))]
        yield Edge(
            each.label,
            (each.switch, True),
            variants,
            options=(each.field,),
            compile_axis=each.compile_axis,
        )
    for kind, mask in (("tree", ("100", "110", "101")), ("custom", ("0101", "1010", "0011"))):
        cases = [{"mask": mask, "lengths": ((3, kv_len), (3, 5))} for kv_len in (7, 70)]
        options = ("mask", "masks")
        yield Edge(f"{kind} masks", ("masks", kind), cases, options=options, compile_axis="masks")
