"""What a failure may depend on, and how to take each thing away."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from pagefuzz.scenario import Data, Layer, Row, Scenario, Step, Supports
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._features import BY_FIELD, FEATURES, Feature
from pagefuzz.scenario._geometry import cached_layers, query_tokens
from pagefuzz.scenario._simple import usual_head_sizes, usual_heads
from pagefuzz.scenario._types import EVICTED, NO_SCALE


@dataclass(frozen=True)
class Need:
    name: str  # completes "it needs ..."
    remove: Callable[[Scenario], Scenario]
    condition: str | None = None  # holds of calls that have the feature


def possible_needs(supports: Supports) -> Iterator[Need]:
    """In the order to remove them: first what makes later tries cheaper."""
    yield Need("a graph replay", partial(edits.map_steps, edit=eager), "graph = true")
    yield _option("a host that runs ahead of the device", overlap=False)
    yield Need("several layers", _first_layer, "layers > 1")
    yield _without(BY_FIELD["shares_cache"], supports)
    yield Need("a layer with no cache", _cached_only, "cacheless_layers > 0")
    yield Need("several pools", partial(edits.set_layers, pool=0), "pools > 1")
    yield Need("padding rows", _without_padding, "padding_rows > 0")
    yield Need("padding tokens", _without_padding_tokens, "padding_tokens > 0")
    yield Need("a row with no queries", _at_least_one("q_len"), "rows_without_queries > 0")
    yield Need("a row with no context", _at_least_one("kv_len"), "rows_without_context > 0")
    yield Need("several queries in a row", _decode_only, "max_q_len > 1")

    yield _option("NaN in free pages", nan_free_pages=False)
    yield _option("NaN in page tails", nan_tails=False)
    yield _filler("unused entries that are -1", "negative")
    yield _filler("unused entries that name the scratch page", "scratch")
    yield _option("new tokens off the FP8 grid", off_grid=False)
    yield _option("Q sliced from a fused QKV", fused_qkv=False)
    yield _option("buffers that steps share", shared_buffers=False)
    yield _option("a capture at the longest context", long_capture=False)
    # A longer row in another step widens a graph's table too.
    no_spare = partial(replace, spare_context=0)
    yield Need("spare columns in the page table", no_spare, "spare_keys > 0")
    yield _data("shifted logits", "logit_shift")
    yield _data("scaled queries", "gain")
    yield _data("scaled values", "value_scale")
    yield _data("keys and values that use every bit of the dtype", "recipe")
    yield from (_knob(name, values[0]) for name, values in supports.knobs.items())

    yield Need("evicted pages", without_holes, "evicted_pages > 0")
    yield from (_without(each, supports) for each in FEATURES if each.field != "shares_cache")
    unscaled = partial(edits.set_layers, k_scale=NO_SCALE, v_scale=NO_SCALE)
    yield Need("cache scales", unscaled, "cache_scales = true")
    yield Need("a scale other than 1/√d", _default_scale, "default_scale = false")

    yield _pools("the HND layout", "layout", "!=", next(iter(supports.layouts)))
    yield _pools("a strided cache", "storage", "!=", next(iter(supports.storages)))
    yield _pools("blocks of several pages", "pages_per_block", ">", 1)
    yield Need("shared pages", _without_sharing, "shared_pages > 0")
    yield Need("pages out of order", _pages_in_order)
    yield Need("sparse layer ids", _dense_layer_ids)


def shape_needs(supports: Supports) -> Iterator[Need]:
    """Removed after lengths are short, since fewer heads aim at fewer keys."""
    (kv_heads, group), head_dim = usual_heads(supports), usual_head_sizes(supports).head_dim
    dtype, *others = supports.dtypes
    fewest_heads = _cached(lambda layer: edits.with_heads(layer, kv_heads, layer.group))
    yield Need("several KV heads", fewest_heads, f"kv_heads > {kv_heads}")
    least_group = _cached(lambda layer: edits.with_heads(layer, layer.kv_heads, group))
    yield Need("grouped heads", least_group, f"group > {group}")
    usual_size = partial(edits.map_layers, edit=partial(edits.with_head_dim, head_dim=head_dim))
    yield Need(f"a head size other than {head_dim}", usual_size, f"head_dim != {head_dim}")
    for other in others:
        yield Need(str(other), partial(_in_place_of, other, dtype), f"dtype = {other}")


def _in_place_of(old: object, new: object, scenario: Scenario) -> Scenario:
    return replace(scenario, dtype=new) if scenario.dtype == old else scenario


def _without(feature: Feature, supports: Supports) -> Need:
    def turned_off(item: Any) -> Any:
        if feature.field == "latent" and item.latent:
            # V becomes as wide as K, unless the backend takes the same sizes in two caches.
            is_taken = (item.head_dim, item.value_dim) in supports.head_dim_pairs
            item = item if is_taken else replace(item, v_head_dim=None)
        return replace(item, **{feature.field: feature.off})

    map_items = edits.map_rows if feature.per_row else edits.map_layers
    return Need(feature.label, lambda s: map_items(s, turned_off), feature.condition)


def _option(name: str, **default: Any) -> Need:
    ((field, value),) = default.items()
    return Need(name, lambda s: replace(s, **default), f"{field} != {str(value).lower()}")


def _data(name: str, field: str) -> Need:
    plain = {field: getattr(Data(), field)}
    condition = f"{field} != {plain[field]:g}"
    return Need(name, lambda s: replace(s, data=replace(s.data, **plain)), condition)


def _pools(name: str, field: str, differs: str, default: Any) -> Need:
    return Need(name, partial(edits.set_pools, **{field: default}), f"{field} {differs} {default}")


def _filler(name: str, kind: str) -> Need:
    def remove(scenario: Scenario) -> Scenario:
        return replace(scenario, filler="free") if scenario.filler == kind else scenario

    return Need(name, remove, f"filler = {kind}")


def _knob(name: str, default: int) -> Need:
    def remove(scenario: Scenario) -> Scenario:
        knobs = scenario.knobs
        return replace(scenario, knobs=knobs | {name: default} if name in knobs else knobs)

    return Need(f"{name} other than {default}", remove, f"knobs.{name} != {default}")


def _cached(edit: Callable[[Layer], Layer]) -> Callable[[Scenario], Scenario]:
    return lambda s: edits.map_layers(s, lambda layer: edit(layer) if layer.kv_heads else layer)


def _at_least_one(field: str) -> Callable[[Scenario], Scenario]:
    return lambda s: edits.map_rows(
        s, lambda r: r if getattr(r, field) else replace(r, **{field: 1})
    )


def eager(step: Step) -> Step:
    return replace(step, bucket=None)


def _first_layer(scenario: Scenario) -> Scenario:
    first = cached_layers(scenario)[0]
    kept = tuple(layer for layer in scenario.layers if layer is first or not layer.kv_heads)
    return replace(scenario, layers=kept)


def _cached_only(scenario: Scenario) -> Scenario:
    return replace(scenario, layers=tuple(cached_layers(scenario)))


def _dense_layer_ids(scenario: Scenario) -> Scenario:
    ids: dict[int | None, int] = {layer.id: index for index, layer in enumerate(scenario.layers)}
    return edits.map_layers(
        scenario,
        lambda each: replace(each, id=ids[each.id], shares_cache=ids.get(each.shares_cache)),
    )


def _exact_bucket(step: Step, rows: tuple[Row, ...]) -> Step:
    longest = max(row.q_len for row in rows)
    shape = {"rows": len(rows), "tokens": query_tokens(rows), "max_q_len": longest}
    return Step(rows=rows, bucket=step.bucket and replace(step.bucket, **shape))


def _without_padding(scenario: Scenario) -> Scenario:
    def remove(step: Step) -> Step:
        live = tuple(row for row in step.rows if not row.is_padding)
        return step if live == step.rows else _exact_bucket(step, live)

    return edits.map_steps(scenario, remove)


def _without_padding_tokens(scenario: Scenario) -> Scenario:
    def remove(step: Step) -> Step:
        padded = step.bucket and step.bucket.tokens > query_tokens(step.rows)
        return _exact_bucket(step, step.rows) if padded else step

    return edits.map_steps(scenario, remove)


def _decode_only(scenario: Scenario) -> Scenario:
    edited = edits.map_rows(scenario, lambda row: replace(row, q_len=min(1, row.q_len)))
    return edits.map_steps(
        edited, lambda step: replace(step, bucket=step.bucket and replace(step.bucket, max_q_len=1))
    )


def _default_scale(scenario: Scenario) -> Scenario:
    return edits.map_layers(scenario, lambda layer: replace(layer, scale=layer.head_dim**-0.5))


def without_holes(scenario: Scenario) -> Scenario:
    """A row with holes gives up its pages, and `repair` hands it a full set."""

    def remove(row: Row) -> Row:
        return replace(row, pages=tuple(() if EVICTED in pages else pages for pages in row.pages))

    return edits.map_rows(scenario, remove)


def _without_sharing(scenario: Scenario) -> Scenario:
    def remove(step: Step) -> Step:
        rows = list(step.rows)
        for pool in range(len(scenario.pools)):
            seen: set[int] = set()
            for index, row in enumerate(rows):
                pages = set(() if row.is_padding else row.pages[pool]) - {EVICTED}
                rows[index] = edits.with_pages(row, pool, ()) if pages & seen else row
                seen |= pages
        return replace(step, rows=tuple(rows))

    return edits.map_steps(scenario, remove)


def _pages_in_order(scenario: Scenario) -> Scenario:
    """The same page ids, handed out in rising order."""
    for index, pool in enumerate(scenario.pools):
        scratch, *used = edits.named_blocks(scenario, index)
        moves = {scratch: scratch, **dict(zip(used, sorted(used), strict=True))}
        scenario = edits.move_blocks(scenario, index, moves, pool.pages // pool.pages_per_block)
    return scenario
