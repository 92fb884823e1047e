"""Small derived quantities that generation, validation and the harness must agree on."""

from collections.abc import Iterable, Sequence

from pagefuzz.scenario._types import Bucket, Layer, PaddingKind, Pool, Row, Scenario, Step


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def cached_layers(scenario: Scenario) -> list[Layer]:
    return [layer for layer in scenario.layers if layer.kv_heads]


def layer_by_id(scenario: Scenario, layer_id: int) -> Layer:
    return next(layer for layer in scenario.layers if layer.id == layer_id)


def live_rows(step: Step) -> list[Row]:
    return [row for row in step.rows if not row.is_padding]


def query_tokens(rows: Iterable[Row]) -> int:
    return sum(row.q_len for row in rows)


def buffer_tokens(step: Step) -> int:
    """Rows of the query tensor: in a graph, this includes tokens past `q_indptr[-1]`."""
    return step.bucket.tokens if step.bucket else query_tokens(step.rows)


def buckets(scenario: Scenario) -> list[Bucket]:
    return list(dict.fromkeys(step.bucket for step in scenario.steps if step.bucket))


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


def pool_elements(layer: Layer, pool: Pool) -> int:
    return pool.pages * pool.page_size * layer.kv_heads * (layer.head_dim + layer.value_dim)
