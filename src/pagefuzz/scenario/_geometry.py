"""Small derived quantities that generation, validation and the harness must agree on."""

from collections.abc import Iterable, Sequence
from itertools import compress, takewhile

from pagefuzz.scenario._types import (
    EVICTED,
    Bucket,
    Layer,
    MaskKind,
    PaddingKind,
    Pool,
    Row,
    Scenario,
    Step,
)

# What layers that share a cache must agree on.
CACHE_FIELDS = (
    *("pool", "kv_heads", "head_dim", "v_head_dim"),
    *("latent", "cache_dtype", "k_scale", "v_scale", "head_scales", "token_scales"),
)
# Elements between the pages of `padded` storage.
_PAGE_GAP = 64


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def cached_layers(scenario: Scenario) -> list[Layer]:
    return [layer for layer in scenario.layers if layer.kv_heads]


def call_count(scenario: Scenario) -> int:
    return len(scenario.steps) * len(cached_layers(scenario))


def cache_owner(layer: Layer) -> int:
    return layer.id if layer.shares_cache is None else layer.shares_cache


def cache_scales(layer: Layer) -> tuple[float, float]:
    """What the stored K and V are multiplied by, unless the layer has `head_scales`."""
    return (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1.0, 1.0)


def scales_by_head(layer: Layer) -> list[tuple[float, float]]:
    """The same for each KV head, of any layer."""
    pairs = layer.head_scales or [cache_scales(layer)]
    return [pairs[head % len(pairs)] for head in range(layer.kv_heads)]


def rank_page_size(layer: Layer, pool: Pool) -> int:
    """A page spans the ranks, and a kernel sees one rank's slots of it."""
    return pool.page_size // (layer.cp_size or 1)


def layer_by_id(scenario: Scenario, layer_id: int) -> Layer:
    return next(layer for layer in scenario.layers if layer.id == layer_id)


def live_rows(step: Step) -> list[Row]:
    # Called for every step drawn, and several times as quick as asking `is_padding`.
    return [row for row in step.rows if row.request is not None]


def common_pages(step: Step, pool: int) -> int:
    """How many leading pages all its live rows share, if it has several."""
    tables = [row.pages[pool] for row in live_rows(step)]
    columns = zip(*tables, strict=False) if len(tables) > 1 else ()
    return sum(1 for _ in takewhile(lambda pages: {*pages} == {pages[0]} != {EVICTED}, columns))


def query_tokens(rows: Iterable[Row]) -> int:
    return sum(row.q_len for row in rows)


def buffer_tokens(step: Step) -> int:
    """Rows of the query tensor: in a graph, this includes tokens past `q_indptr[-1]`."""
    return step.bucket.tokens if step.bucket else query_tokens(step.rows)


def buckets(scenario: Scenario) -> list[Bucket]:
    return list(dict.fromkeys(step.bucket for step in scenario.steps if step.bucket))


def masked_steps(scenario: Scenario) -> list[bool]:
    """A graph is captured with masks or without, so one masked row decides for its bucket."""
    has_mask = [any(row.mask for row in step.rows) for step in scenario.steps]
    masked = {step.bucket for step in compress(scenario.steps, has_mask)} - {None}
    return [
        own or step.bucket in masked for step, own in zip(scenario.steps, has_mask, strict=True)
    ]


def span_mask(row: Row, spans: Iterable[range]) -> tuple[str, ...] | None:
    """The mask with these `Row.spans`. What lies outside the row's new tokens changes nothing."""
    context = row.kv_len - row.q_len
    ends = {
        position: min(span.stop, row.kv_len)
        for span in spans
        for position in range(max(span.start, context), min(span.stop, row.kv_len) - 1)
    }
    lines = ("1" * (ends.get(each, each + 1) - context) for each in range(context, row.kv_len))
    return tuple(line.ljust(row.q_len, "0") for line in lines) if ends else None


def mask_kind(row: Row) -> MaskKind:
    """In a tree, each query sees itself and just what its parent sees."""
    if row.spans:
        return "span"
    mask = row.mask or ()
    for index, line in enumerate(mask):
        parent = line.rfind("1", 0, index)
        inherited = mask[parent][:index] if parent >= 0 else "0" * index
        if line != inherited + "1".ljust(len(mask) - index, "0"):
            return "custom"
    return "tree"


def mask_kinds(steps: Iterable[Step]) -> tuple[MaskKind, ...]:
    return tuple(sorted({mask_kind(row) for step in steps for row in step.rows if row.mask}))


def context_limit(scenario: Scenario) -> int:
    """The engine's longest allowed context, which sizes page tables in graphs."""
    longest = max(row.kv_len for step in scenario.steps for row in step.rows)
    longest_query = max((bucket.max_q_len for bucket in buckets(scenario)), default=0)
    return max(longest, longest_query) + scenario.spare_context


def pool_window(layers: Iterable[Layer], pool: int) -> int | None:
    """The widest window of a pool's layers; None if one of them sees everything."""
    windows = [layer.window for layer in layers if layer.kv_heads and layer.pool == pool]
    return None if None in windows else max(window or 0 for window in windows)


def evictable_pages(q_len: int, kv_len: int, pool: Pool, window: int | None) -> int:
    """How many of a row's leading pages, in whole blocks, none of its queries can see."""
    if window is None:
        return 0
    first_visible = max(0, kv_len - q_len + 1 - window)
    return first_visible // (pool.page_size * pool.pages_per_block) * pool.pages_per_block


def padding_kinds(row: Row) -> set[PaddingKind]:
    if not row.is_padding:
        return set()
    kinds: set[PaddingKind] = {"dummy_page" if row.kv_len else "no_context"}
    return kinds if row.q_len else kinds | {"no_queries"}


def padding_row(q_len: int, kv_len: int, pools: Sequence[Pool]) -> Row:
    pages = tuple((pool.scratch_page,) * ceil_div(kv_len, pool.page_size) for pool in pools)
    return Row(request=None, q_len=q_len, kv_len=kv_len, pages=pages)


def page_strides(layer: Layer, pool: Pool) -> list[int]:
    """Elements from one page to the next, in K and in V."""
    dims = (layer.head_dim, 0 if layer.latent else layer.value_dim)
    vectors = pool.page_size * layer.kv_heads
    if pool.storage in ("interleaved", "fused"):
        return [vectors * sum(dims)] * 2
    return [vectors * dim + _PAGE_GAP * (pool.storage == "padded") for dim in dims]


def cache_elements(layer: Layer, pool: Pool) -> int:
    channels = layer.head_dim + (0 if layer.latent else layer.value_dim)
    return pool.pages * pool.page_size * layer.kv_heads * channels
