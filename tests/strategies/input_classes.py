"""The classes of input that the search must reach, each as a test on a scenario."""

from itertools import pairwise


def layers(s):
    return [layer for layer in s.layers if layer.kv_heads]


def live(step):
    return [row for row in step.rows if row.request is not None]


def tokens(rows):
    return sum(row.q_len for row in rows)


def any_layer(holds):
    return lambda s: any(map(holds, layers(s)))


def any_pool(holds):
    return lambda s: any(map(holds, s.pools))


def any_step(holds):
    return lambda s: any(map(holds, s.steps))


def any_row(holds):
    return any_step(lambda step: any(map(holds, step.rows)))


def any_call(holds):
    """`holds(row, layer, pool)` for a live row."""
    return lambda s: any(
        holds(row, layer, s.pools[layer.pool])
        for layer in layers(s)
        for step in s.steps
        for row in live(step)
    )


def any_table(holds):
    """`holds(gaps)` for the differences between a row's page ids, if it has four or more."""

    def of_call(row, layer, pool):
        pages = [page for page in row.pages[layer.pool][:64] if page >= 0]
        return len(pages) > 3 and holds([after - before for before, after in pairwise(pages)])

    return any_call(of_call)


def any_two_steps(holds):
    return lambda s: any(holds(*pair) for pair in pairwise(s.steps))


def any_two_replays(holds):
    return any_two_steps(lambda a, b: a.bucket and a.bucket == b.bucket and holds(a, b))


def continued(before, after):
    """The rows of the requests that are in both steps."""
    earlier = {row.request: row for row in live(before)}
    return [(earlier[row.request], row) for row in live(after) if row.request in earlier]


def any_continuation(holds):
    return any_two_steps(lambda a, b: any(holds(*rows) for rows in continued(a, b)))


def layers_differ_in(*names, alike=()):
    def values(layer, names):
        return [getattr(layer, name) for name in names]

    return lambda s: any(
        values(a, names) != values(b, names) and values(a, alike) == values(b, alike)
        for a, b in pairwise(layers(s))
    )


def owners(step):
    return {page: row.request for row in live(step) for page in row.pages[0] if page >= 0}


def shares_pages(step):
    return len(owners(step)) < sum(page >= 0 for row in live(step) for page in row.pages[0])


def hands_a_page_over(before, after):
    old, running = owners(before), {row.request for row in after.rows}
    written = (row.pages[0][-1] for row in live(after))
    return any(page in old and old[page] not in running for page in written)


def reorders(before, after):
    places = [live(before).index(row) for row, _ in continued(before, after)[:8]]
    return places != sorted(places)


def last_page_is_live_beside_a_hole(s):
    return s.filler == "negative" and any(
        s.pools[0].pages - 1 in owners(step) and any(-1 in row.pages[0] for row in step.rows)
        for step in s.steps
    )


def eager_between_replays(s):
    kinds = "".join("g" if step.bucket else "e" for step in s.steps)
    return "e" in kinds.strip("e")


def returns_after_an_interlude(s):
    requests = [{row.request for row in live(step)} for step in s.steps]
    threes = zip(requests, requests[1:], requests[2:], strict=False)
    return any(first == last and not first & middle for first, middle, last in threes)


def length_at(unit, remainder):
    return any_row(lambda row: row.kv_len >= unit - 1 and row.kv_len % unit == remainder)


def is_chunk(row):
    return 8 < row.q_len < row.kv_len


PAGE_TABLES = {
    "pages of one token": any_pool(lambda pool: pool.page_size == 1),
    "pages of 256 tokens": any_pool(lambda pool: pool.page_size >= 256),
    "page size not a power of two": any_pool(lambda pool: pool.page_size.bit_count() > 1),
    "pages in order": any_table(lambda gaps: set(gaps) == {1}),
    "pages reversed": any_table(lambda gaps: set(gaps) == {-1}),
    "pages scattered": any_table(lambda gaps: not {1, -1} & set(gaps)),
    "pages nearly contiguous": any_table(lambda gaps: -1 in gaps and set(gaps) <= {-1, 1, 2}),
    "page ids past 2**16": any_call(lambda row, layer, _: row.pages[layer.pool][-1] >= 2**16),
    "page 0 is live": any_step(lambda step: 0 in owners(step)),
    "the last page is live beside -1": last_page_is_live_beside_a_hole,
    "shared pages": any_step(shares_pages),
    "a freed page is reused": any_two_steps(hands_a_page_over),
    "eviction holes": any_row(lambda row: -1 in row.pages[0]),
    "eviction as a history goes on": any_continuation(
        lambda a, b: a.pages[0].count(-1) < b.pages[0].count(-1)
    ),
    "blocks of several pages": any_pool(lambda pool: pool.pages_per_block > 1),
    "HND": any_pool(lambda pool: pool.layout == "HND"),
    "interleaved K and V": any_pool(lambda pool: pool.storage == "interleaved"),
    "padded pages": any_pool(lambda pool: pool.storage == "padded"),
    "fused K and V": any_pool(lambda pool: pool.storage == "fused"),
    "fused QKV": lambda s: s.fused_qkv,
    "spare table columns": lambda s: s.spare_context >= s.pools[0].page_size,
}

BATCHES = {
    "decode alone": any_step(lambda step: {row.q_len for row in step.rows} == {1}),
    "cold prefill": any_row(lambda row: row.request is not None and 8 < row.q_len == row.kv_len),
    "chunked prefill": any_continuation(lambda a, b: is_chunk(b) and a.q_len > 8),
    "verify": any_step(
        lambda step: len(step.rows) > 1 and {r.q_len for r in step.rows} in ({2}, {3}, {4}, {5})
    ),
    "rolled-back drafts": any_continuation(lambda a, b: 0 < b.kv_len - b.q_len < a.kv_len),
    "preemption": any_continuation(lambda a, b: a.kv_len > 8 and b.q_len == b.kv_len),
    "reordered rows": any_two_steps(reorders),
    "prefill, decode and padding together": any_step(
        lambda step: (
            {row.q_len > 1 for row in live(step)} == {True, False} and live(step) != list(step.rows)
        )
    ),
    "padding with no context": any_row(lambda row: row.q_len and not row.kv_len),
    "padding with no queries": any_row(lambda row: not row.q_len),
    "padding on a dummy page": any_row(lambda row: row.request is None and row.kv_len),
    "padding first": any_step(lambda step: step.rows[0].request is None),
    "lengths 100 times apart": any_step(
        lambda step: max(r.kv_len for r in live(step)) > 100 * min(r.kv_len for r in live(step))
    ),
    "the same shapes with other pages": any_two_steps(
        lambda a, b: (
            [r.q_len for r in a.rows] == [r.q_len for r in b.rows] and owners(a) != owners(b)
        )
    ),
    "the same lengths with other pages": any_two_steps(
        lambda a, b: (
            [(r.q_len, r.kv_len) for r in a.rows] == [(r.q_len, r.kv_len) for r in b.rows]
            and owners(a) != owners(b)
        )
    ),
    "a batch returns after an interlude": returns_after_an_interlude,
    "over 1,024 queries in a row": any_row(lambda row: row.q_len > 1024),
    "over 64 rows": any_step(lambda step: len(step.rows) > 64),
    "over 256 rows": any_step(lambda step: len(step.rows) > 256),
    "a second query tile": any_row(lambda row: row.q_len > 128),
    "a host that runs ahead": lambda s: s.overlap,
}

LENGTHS = {
    "a context of one token": any_row(lambda row: row.request is not None and row.kv_len == 1),
    "past 4,096 tokens": any_row(lambda row: row.kv_len > 4096),
    "past 32,768 tokens": any_row(lambda row: row.kv_len > 32768),
    "a full last page": any_call(lambda r, _, p: p.page_size > 8 and not r.kv_len % p.page_size),
    "one token in the last page": any_call(
        lambda r, _, p: r.kv_len > p.page_size > 8 and r.kv_len % p.page_size == 1
    ),
    **{
        f"{remainder} past a multiple of {unit}": length_at(unit, remainder)
        for unit in (128, 2048)
        for remainder in (0, 1, unit - 1)
    },
    "as long as the window": any_call(lambda row, layer, _: 8 < row.kv_len == layer.window),
    "one past the window": any_call(lambda row, layer, _: 8 < row.kv_len - 1 == layer.window),
    "a window that hides most splits": any_call(
        lambda row, layer, _: layer.window and row.kv_len > max(1024, 4 * layer.window)
    ),
    "more queries than the window": any_call(lambda r, layer, _: r.q_len > (layer.window or 1e9)),
}

MODELS = {
    "bfloat16": lambda s: s.dtype == "bfloat16",
    "float16": lambda s: s.dtype == "float16",
    **{f"head size {n}": any_layer(lambda x, n=n: x.head_dim == n) for n in (72, 80, 96, 128, 256)},
    **{f"groups of {n}": any_layer(lambda x, n=n: x.group == n) for n in (1, 3, 5, 7, 8, 16)},
    "the most popular sizes together": any_call(
        lambda _, x, pool: (x.kv_heads, x.group, x.head_dim, pool.page_size) == (8, 4, 128, 16)
    ),
    "large heads with a second query tile": any_call(
        lambda row, layer, _: layer.head_dim == 256 and row.q_len > 64
    ),
    "QK unlike V": any_layer(lambda layer: layer.value_dim != layer.head_dim),
    "several KV heads, grouped": any_layer(lambda layer: layer.kv_heads > 1 and layer.group > 1),
    "an unusual scale": any_layer(lambda layer: layer.scale != layer.head_dim**-0.5),
    "a soft cap": any_layer(lambda layer: layer.softcap),
    "sinks": any_layer(lambda layer: layer.sinks),
    "non-causal with a window": any_layer(lambda layer: layer.window and not layer.causal),
    "KV heads differ by layer": layers_differ_in("kv_heads"),
    "layers differ in scale, not shape": layers_differ_in(
        "scale", alike=("q_heads", "kv_heads", "head_dim")
    ),
    "windows differ in one pool": layers_differ_in("window", alike=("pool",)),
    "pools with their own windows": lambda s: len(s.pools) > 1 and layers_differ_in("window")(s),
    "pools with their own page sizes": lambda s: len({pool.page_size for pool in s.pools}) > 1,
    "the first layer has no cache": lambda s: not s.layers[0].kv_heads,
    "a middle layer has no cache": lambda s: any(not layer.kv_heads for layer in s.layers[1:-1]),
    "sparse layer ids": lambda s: s.layers[-1].id >= len(s.layers),
    "a knob's last value": lambda s: s.knobs["splits"] == 8,
}

GRAPHS = {
    "a batch shrinks in its bucket": any_two_replays(lambda a, b: len(live(a)) > len(live(b))),
    "a verify batch shrinks in its bucket": any_two_replays(
        lambda a, b: a.bucket.max_q_len > 1 and len(live(a)) > len(live(b))
    ),
    "a batch grows in its bucket": any_two_replays(lambda a, b: len(live(a)) < len(live(b))),
    "fewer rows with more tokens in a bucket": any_two_replays(
        lambda a, b: len(live(a)) > len(live(b)) and tokens(live(a)) < tokens(live(b))
    ),
    "pages change between replays": any_two_replays(lambda a, b: owners(a) != owners(b)),
    "the bucket changes": any_two_steps(lambda a, b: a.bucket and b.bucket not in (None, a.bucket)),
    "buckets share buffers": lambda s: (
        s.shared_buffers and len({step.bucket for step in s.steps} - {None}) > 1
    ),
    "an eager step between replays": eager_between_replays,
    "tokens past the last row": any_step(lambda x: x.bucket and x.bucket.tokens > tokens(x.rows)),
    "a prefill graph": any_step(lambda step: step.bucket and step.bucket.max_q_len > 8),
    "a long replay of a short capture": lambda s: (
        not s.long_capture and any_step(lambda x: x.bucket and x.rows[0].kv_len > 1024)(s)
    ),
    "a capture at the longest context": lambda s: s.long_capture,
}

DATA = {
    **{
        f"{x} queries": lambda s, x=x: s.data.queries == x
        for x in ("aimed", "plain", "flat", "comb")
    },
    "logits below -50,000": lambda s: s.data.logit_shift < -50_000,
    "logits that overflow exp": lambda s: s.data.logit_shift > 100,
    "logits that overflow a soft cap": lambda s: (
        (s.data.logit_shift > 1000 or s.data.gain > 10) and any(x.softcap for x in layers(s))
    ),
    "large values": lambda s: s.data.value_scale > 1000,
    "NaN in free pages": lambda s: s.nan_free_pages,
    "NaN in tails": lambda s: s.nan_tails,
    "-1 entries": lambda s: s.filler == "negative",
    "entries that name the scratch page": lambda s: s.filler == "scratch",
}

CLASSES = PAGE_TABLES | BATCHES | LENGTHS | MODELS | GRAPHS | DATA
