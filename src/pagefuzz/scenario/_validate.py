"""What makes a scenario one that an engine could produce. A backend is given no other."""

from itertools import chain

from pagefuzz._errors import BadField, in_range, require, within
from pagefuzz.scenario._features import BY_FIELD, FEATURES, MAX_CONTEXT, conflicts_of, features_of
from pagefuzz.scenario._formats import misfit
from pagefuzz.scenario._geometry import (
    CACHE_FIELDS,
    buffer_tokens,
    cache_elements,
    cached_layers,
    ceil_div,
    context_limit,
    evictable_pages,
    live_rows,
    masked_steps,
    pool_window,
    query_tokens,
)
from pagefuzz.scenario._indexer import INDEXER_FIELDS, logit_entries
from pagefuzz.scenario._types import EVICTED, Data, Layer, Pool, Row, Scenario, Step

MAX_HEAD_DIM = 576
MAX_HEADS = 256
MAX_LAYERS = 1024
MAX_ROWS = 8192
MAX_STEPS = 2**14
MAX_STEP_TOKENS = 2**17
MAX_REQUEST_ID = 2**20
MAX_CACHE_ELEMENTS = 2**34
MAX_QUERY_ELEMENTS = 2**32
MAX_STEP_CONTEXT = 2**25
# Summed over a scenario's steps.
MAX_CONTEXT_TOKENS = 2**28
MAX_TABLE_ENTRIES = 2**26
MAX_MASK_ENTRIES = 2**29
_CACHE_SCALES = (2**-12, 2**6)


def validate(scenario: Scenario) -> None:
    """Raises BadField."""
    in_range("spare_context", scenario.spare_context, 0, MAX_CONTEXT)
    in_range("steps", len(scenario.steps), 1, MAX_STEPS, "steps")
    for name, value in scenario.knobs.items():
        in_range(f"knobs.{name}", value, -(2**63), 2**63 - 1)
    _validate_data(scenario.data)
    for index, pool in enumerate(scenario.pools):
        with within(f"pools[{index}]."):
            _validate_pool(pool)
    _validate_layers(scenario)
    windows = [pool_window(scenario.layers, index) for index in range(len(scenario.pools))]
    for index, step in enumerate(scenario.steps):
        with within(f"steps[{index}]."):
            _validate_step(scenario, step, windows)
    _validate_totals(scenario)
    if scenario.is_indexer:
        _validate_indexer(scenario)
    is_flawed = scenario.flaw is not None
    cause = 'a flaw and opt_in = "invalid" go together'
    require(is_flawed == (scenario.opt_in == "invalid"), "flaw", cause)
    has_graphs = any(step.bucket for step in scenario.steps)
    require(not (is_flawed and has_graphs), "flaw", "it needs eager steps, and one has a bucket")


def _validate_totals(scenario: Scenario) -> None:
    """Sizes that are products of fields, so that a short file cannot ask for a huge array."""
    context = sum(row.kv_len for step in scenario.steps for row in step.rows)
    in_range("steps", context, 1, MAX_CONTEXT_TOKENS, "context tokens")
    limit, entries, mask_entries = context_limit(scenario), 0, 0
    width = sum(
        each.q_heads * (each.head_dim + each.value_dim) + 2 * (each.topk or 0)
        for each in cached_layers(scenario)
    )
    masked = masked_steps(scenario)
    for index, step in enumerate(scenario.steps):
        in_range(f"steps[{index}]", query_tokens(step.rows), 1, MAX_STEP_TOKENS, "query tokens")
        context = sum(row.kv_len for row in step.rows)
        in_range(f"steps[{index}]", context, 1, MAX_STEP_CONTEXT, "context tokens")
        elements = buffer_tokens(step) * width
        in_range(f"steps[{index}]", elements, 1, MAX_QUERY_ELEMENTS, "query and output elements")
        fixed = step.bucket or scenario.spare_context
        longest = limit if fixed else max(row.kv_len for row in step.rows)
        entries += len(step.rows) * sum(ceil_div(longest, p.page_size) for p in scenario.pools)
        mask_entries += masked[index] * buffer_tokens(step) * longest
    in_range("steps", entries, 1, MAX_TABLE_ENTRIES, "page table entries")
    mask_entries *= len(cached_layers(scenario))
    in_range("steps", mask_entries, 0, MAX_MASK_ENTRIES, "mask entries")


def _validate_indexer(scenario: Scenario) -> None:
    features = {each.field for each in FEATURES if each.is_in(scenario)}
    fits = all(each.indexer and each.kv_heads == 1 for each in cached_layers(scenario))
    cause = "every layer must be one, with kv_heads = 1 and no feature but topk and token_scales"
    require(fits and features == {*INDEXER_FIELDS}, "indexer", cause)
    # Any key of a tie is right, so its answers need not repeat.
    require(not scenario.opt_in, "opt_in", "an indexer takes no opt-in check")
    in_range("steps", logit_entries(scenario), 1, MAX_MASK_ENTRIES, "logits")


def _validate_data(data: Data) -> None:
    in_range("data.seed", data.seed, 0, 2**32 - 1)
    in_range("data.gain", data.gain, 0, 1000)
    in_range("data.logit_shift", data.logit_shift, -1e6, 1e6)
    in_range("data.value_scale", data.value_scale, 2**-14, 2**12)


def _validate_pool(pool: Pool) -> None:
    span = pool.pages_per_block
    in_range("page_size", pool.page_size, 1, MAX_CONTEXT)
    in_range("pages", pool.pages, 2, (2**31 - 1) // pool.page_size)
    in_range("scratch_page", pool.scratch_page, 0, pool.pages - 1)
    in_range("pages_per_block", span, 1, pool.pages)
    require(pool.pages % span == 0, "pages", f"{pool.pages} pages are not whole blocks of {span}")
    require(pool.scratch_page % span == 0, "scratch_page", "it must be the first page of a block")


def _validate_layers(scenario: Scenario) -> None:
    in_range("layers", len(scenario.layers), 1, MAX_LAYERS, "layers")
    ids = [layer.id for layer in scenario.layers]
    require(ids == sorted(set(ids)), "layers", f"ids must rise, but are {ids}")
    require(cached_layers(scenario), "layers", "no layer has KV heads")
    for index, layer in enumerate(scenario.layers):
        with within(f"layers[{index}]."):
            validate_layer(layer)
            require(0 <= layer.pool < len(scenario.pools), "pool", f"there is no pool {layer.pool}")
            size = scenario.pools[layer.pool].page_size
            cause = f"pages of {size} cannot be dealt out over {layer.cp_size} ranks"
            require(size % (layer.cp_size or 1) == 0, "cp_size", cause)
            if layer.shares_cache is not None:
                _validate_reader(layer, scenario.layers[:index])
    used = {layer.pool for layer in cached_layers(scenario)}
    for index in range(len(scenario.pools)):
        require(index in used, f"pools[{index}]", "no layer with KV heads uses this pool")
    elements = sum(cache_elements(layer, scenario.pools[layer.pool]) for layer in scenario.layers)
    in_range("pools", elements, 1, MAX_CACHE_ELEMENTS, "cache elements")


def _validate_reader(layer: Layer, earlier: tuple[Layer, ...]) -> None:
    owners = {each.id: each for each in earlier if each.kv_heads and each.shares_cache is None}
    cause = f"no earlier layer {layer.shares_cache} has a cache of its own"
    require(layer.shares_cache in owners, "shares_cache", cause)
    owner = owners[layer.shares_cache or 0]
    for name in CACHE_FIELDS:
        cause = f"it must be {getattr(owner, name)}, as in layer {owner.id}, whose cache it reads"
        require(getattr(layer, name) == getattr(owner, name), name, cause)


def validate_layer(layer: Layer) -> None:
    in_range("id", layer.id, 0, 2**16)
    in_range("q_heads", layer.q_heads, 1, MAX_HEADS)
    in_range("kv_heads", layer.kv_heads, 0, layer.q_heads)
    in_range("head_dim", layer.head_dim, 1, MAX_HEAD_DIM)
    in_range("scale", layer.scale, 1e-6, 1000)
    cause = f"{layer.q_heads} is not a multiple of kv_heads, {layer.kv_heads}"
    require(not layer.kv_heads or layer.q_heads % layer.kv_heads == 0, "q_heads", cause)
    if layer.v_head_dim is not None:
        in_range("v_head_dim", layer.v_head_dim, 1, MAX_HEAD_DIM)
    for feature in features_of(layer):
        value = getattr(layer, feature.field)
        if feature.limits and feature.per_head:
            low, high = feature.limits
            fits = len(value) == layer.q_heads and all(low <= each <= high for each in value)
            cause = f"expected {layer.q_heads} numbers from {low:g} to {high:g}, one a query head"
            require(fits, feature.field, cause)
        elif feature.limits:
            in_range(feature.field, value, *feature.limits)
        for needed in (BY_FIELD[name] for name in feature.needs):
            cause = f"{feature.label} needs {needed.label} ({needed.condition})"
            require(needed.is_on(layer), feature.field, cause)
        for other in feature.conflicts:
            require(not BY_FIELD[other].is_on(layer), feature.field, _clash(feature.field, other))
    in_range("k_scale", layer.k_scale, *_CACHE_SCALES)
    in_range("v_scale", layer.v_scale, *_CACHE_SCALES)
    if layer.head_scales is not None:
        in_range("head_scales", len(layer.head_scales), 1, MAX_HEADS, "pairs")
        for scale in chain.from_iterable(layer.head_scales):
            in_range("head_scales", scale, *_CACHE_SCALES)
    if layer.token_scales and (reason := misfit(layer.token_scales, layer)):
        raise BadField(f"token_scales: {reason}")
    if layer.latent:
        cause = "a latent cache has one KV head, and a v_head_dim below its head_dim"
        require(layer.kv_heads <= 1 and layer.value_dim < layer.head_dim, "latent", cause)
        cause = "a latent cache has one scale, so it must equal k_scale"
        require(layer.v_scale == layer.k_scale, "v_scale", cause)


def _clash(field: str, other: str) -> str:
    return f"{BY_FIELD[field].label} with {BY_FIELD[other].label} has no one meaning"


def _validate_step(scenario: Scenario, step: Step, windows: list[int | None]) -> None:
    requests = [row.request for row in live_rows(step)]
    require(requests, "rows", "a step needs a row that is not padding")
    require(len(set(requests)) == len(requests), "rows", "a request has two rows")
    in_range("rows", len(step.rows), 1, MAX_ROWS, "rows")
    for index, row in enumerate(step.rows):
        with within(f"rows[{index}]."):
            _validate_row(scenario, row, windows)
    for index, pool in enumerate(scenario.pools):
        _validate_sharing(step, index, pool.page_size)
    if bucket := step.bucket:
        cause = f"the step has {len(step.rows)} rows, not {bucket.rows}; list padding rows too"
        require(bucket.rows == len(step.rows), "bucket.rows", cause)
        longest = max(row.q_len for row in step.rows)
        in_range("bucket.max_q_len", bucket.max_q_len, longest, MAX_STEP_TOKENS)
        fewest = max(query_tokens(step.rows), bucket.max_q_len)
        most = min(bucket.rows * bucket.max_q_len, MAX_STEP_TOKENS)
        in_range("bucket.tokens", bucket.tokens, fewest, most)


def _validate_row(scenario: Scenario, row: Row, windows: list[int | None]) -> None:
    in_range("kv_len", row.kv_len, 0, MAX_CONTEXT)
    in_range("q_len", row.q_len, 0 if row.is_padding else 1, MAX_STEP_TOKENS)
    in_range("request", row.request or 0, 0, MAX_REQUEST_ID)
    cause = f"{row.q_len} queries do not fit in kv_len {row.kv_len}, which includes them"
    require(row.q_len <= row.kv_len or (row.is_padding and not row.kv_len), "q_len", cause)
    if row.mask is not None:
        _validate_mask(row, row.mask)
        for other in sorted(conflicts_of("mask")):
            require(not BY_FIELD[other].is_in(scenario), "mask", _clash(other, "mask"))
    cause = f"expected one list of pages a pool ({len(scenario.pools)}), got {len(row.pages)}"
    require(len(row.pages) == len(scenario.pools), "pages", cause)
    for index, pool in enumerate(scenario.pools):
        _validate_pages(row, row.pages[index], pool, windows[index], f"pages[{index}]")


def _validate_mask(row: Row, mask: tuple[str, ...]) -> None:
    require(not row.is_padding, "mask", "a padding row has no mask")
    require(len(mask) == row.q_len, "mask", f"expected {row.q_len} lines, one a query")
    width = len(mask[0])
    cause = f"a line covers the row's last keys, so it has {row.q_len} to {row.kv_len} digits"
    require(row.q_len <= width <= row.kv_len, "mask[0]", cause)
    for index, line in enumerate(mask):
        field = f"mask[{index}]"
        require(len(line) == width and not line.strip("01"), field, f"expected {width} of 0 and 1")
        require(line[index - row.q_len] == "1", field, "a query must see its own key")


def _validate_pages(
    row: Row, pages: tuple[int, ...], pool: Pool, window: int | None, field: str
) -> None:
    needed = ceil_div(row.kv_len, pool.page_size)
    cause = f"{row.kv_len} tokens take {needed} pages of {pool.page_size}, not {len(pages)}"
    require(len(pages) == needed, field, cause)
    if row.is_padding:
        cause = f"a padding row may name only the scratch page, {pool.scratch_page}"
        require(set(pages) <= {pool.scratch_page}, field, cause)
        return
    evictable = evictable_pages(row.q_len, row.kv_len, pool, window)
    if EVICTED in pages[evictable:]:
        entry = pages.index(EVICTED, evictable)
        raise BadField(f"{field}: entry {entry} is -1 (evicted), but a query sees that page")
    for page in (min(pages), max(pages)):
        cause = f"page {page} is outside the pool, which has pages 0 to {pool.pages - 1}"
        require(EVICTED <= page < pool.pages, field, cause)
    cause = f"page {pool.scratch_page} is the pool's scratch page, which no request may own"
    require(pool.scratch_page not in pages, field, cause)
    span = pool.pages_per_block
    for start in range(0, len(pages), span) if span > 1 else ():
        block = pages[start : start + span]
        aligned = block[0] % span == 0 and block == tuple(range(block[0], block[0] + len(block)))
        if not aligned and set(block) != {EVICTED}:
            raise BadField(f"{field}: pages {list(block)} are not one aligned block of {span}")


def _validate_sharing(step: Step, pool: int, page_size: int) -> None:
    """Rows may share a page at the same place in their contexts, if the step does not write it."""
    named = list(chain.from_iterable(row.pages[pool] for row in live_rows(step)))
    if len(set(named) - {EVICTED}) == len(named) - named.count(EVICTED):
        return
    seen: dict[int, tuple[int, int]] = {}
    for index, row in enumerate(step.rows):
        for place, page in enumerate(() if row.is_padding else row.pages[pool]):
            owner, first_place = seen.setdefault(page, (index, place))
            if page == EVICTED or (owner, first_place) == (index, place):
                continue
            where = f"rows[{index}].pages[{pool}]"
            if place != first_place:
                cause = f"page {page} is entry {place} here and entry {first_place} of row {owner}"
                raise BadField(f"{where}: {cause}")
            first_new = min(user.kv_len - user.q_len for user in (row, step.rows[owner]))
            if first_new < (place + 1) * page_size:
                slot = max(0, first_new - place * page_size)
                cause = f"rows {owner} and {index} both use slot {slot} of page {page}"
                raise BadField(f"{where}: {cause}, and this step writes it")
