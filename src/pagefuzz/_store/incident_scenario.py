"""The scenario that an incident stands for."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import BadField, in_range, require
from pagefuzz._store import incident_pages as paging
from pagefuzz._store.incident import CheckedBatch, Incident, batches_of
from pagefuzz._store.incident_layers import layers_of
from pagefuzz.scenario import Bucket, Data, Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import (
    ceil_div,
    padding_row,
    pool_elements,
    pool_window,
    query_tokens,
)
from pagefuzz.scenario._validate import (
    MAX_CACHE_ELEMENTS,
    MAX_CONTEXT_TOKENS,
    MAX_STEP_TOKENS,
    validate,
)

# The scratch page, and two free pages for unused entries to point at.
_SPARE_PAGES = 3
# From a scenario's fields to the incident's. The first pattern that matches is used.
_OWN_NAMES = {
    r"(steps\[\d+]\.)rows(\[\d+])\.(kv_len|q_len|request)": r"\1\3s\2",
    r"(steps\[\d+]\.)rows(\[\d+])\.pages\[\d+]": r"\1page_table\2",
    r"(steps\[\d+]\.)rows(\[\d+])\.mask(.*)": r"\1masks\2\3",
    r"(steps\[\d+]\.)rows": r"\1requests",
    r"(steps\[\d+]\.)bucket\.\w+": r"\1graph_tokens",
    r"(steps\[\d+])": r"\1.q_lens",
    r"steps": "steps[0].kv_lens",
    r"layers\[\d+]\.(\w+)": r"\1",
    r"data\.(\w+)": r"\1",
    r"spare_context": "page_table",
    r"pools(\[\d+]\.\w+)?": "pool_pages",
}


def scenario_of(incident: Incident, folder: Path) -> Scenario:
    """`folder` is the incident's own, where the path of its model starts."""
    in_range("page_size", incident.page_size, 1, MAX_CONTEXT)
    batches = batches_of(incident)
    context = sum(row.kv_len for batch in batches for row in batch.rows)
    in_range("steps" if incident.steps else "kv_lens", context, 1, MAX_CONTEXT_TOKENS, "tokens")
    try:
        scenario = _built(incident, batches, folder)
        validate(scenario)
    except BadField as error:
        raise BadField(_in_own_words(str(error), incident)) from None
    return scenario


def _built(incident: Incident, batches: list[CheckedBatch], folder: Path) -> Scenario:
    layers, dtype = layers_of(incident, folder)
    given, has_table = [row for batch in batches for row in batch.rows], batches[0].has_table
    size, pool = incident.page_size, _pool(incident, given, has_table, layers)
    pools, pagers = [], list[paging.Pager]()
    for index in range(1 + max(layer.pool for layer in layers)):
        own = partial(paging.given_pages, pool, pool_window(layers, index))
        pagers.append(own if has_table else paging.made_up_pages(given, pool))
        scratch = paging.scratch_page(given, size, pagers[-1])
        cause = f"all {pool.pages} pages are in use, and one more is needed as a scratch page"
        require(scratch < pool.pages, "pool_pages", cause)
        pools.append(replace(pool, scratch_page=scratch))
    return Scenario(
        dtype=dtype,
        layers=layers,
        pools=tuple(pools),
        steps=_steps(batches, [_rows(batch, pagers, pools, incident) for batch in batches]),
        data=Data(seed=incident.seed),
        knobs=incident.knobs,
        spare_context=paging.spare_context(given, size),
        filler=incident.filler or paging.filler_of(given, size, pools[0].scratch_page),
    )


def _pool(incident: Incident, rows: list[Row], has_table: bool, layers: Sequence[Layer]) -> Pool:
    """Its size is checked here, before any table is made up."""
    size = incident.page_size
    if incident.pool_pages is not None:
        key, pages = "pool_pages", incident.pool_pages
        in_range(key, pages, 2, (2**31 - 1) // size)
    elif has_table:
        highest = max(max((0, *paging.used_entries(row, size))) for row in rows)
        key, pages = "page_table", highest + 1 + _SPARE_PAGES
    else:
        key, pages = "kv_lens", sum(paging.pages_needed(rows, size).values()) + _SPARE_PAGES
    pool = Pool(page_size=size, pages=pages, layout=incident.layout)
    per_page = sum(pool_elements(layer, replace(pool, pages=1)) for layer in layers)
    most = min(MAX_CACHE_ELEMENTS // per_page, (2**31 - 1) // size)
    cause = f"it takes a pool of {pages} pages, and the limit for these layers is {most}"
    require(pages <= most, key, cause)
    return pool


def _rows(
    batch: CheckedBatch, pagers: list[paging.Pager], pools: list[Pool], incident: Incident
) -> tuple[Row, ...]:
    rows = tuple(
        padding_row(row.q_len, row.kv_len, pools)
        if row.is_padding
        else replace(row, pages=tuple(pager(row) for pager in pagers))
        for row in batch.rows
    )
    # A graph of equal query lengths, as for decode or verify, pads with rows of that length.
    q_len = rows[0].q_len if len({row.q_len for row in rows}) == 1 else 1
    lengths = {"dummy_page": (q_len, q_len), "no_context": (q_len, 0), "no_queries": (0, 0)}
    padding = padding_row(*lengths[incident.padding], pools)
    return rows + (padding,) * max(0, batch.graph_rows - len(rows))


def _steps(batches: list[CheckedBatch], rows: list[tuple[Row, ...]]) -> tuple[Step, ...]:
    """Steps whose graphs have the same rows and tokens replay one graph."""
    shapes, longest = [], dict[tuple[int, int], int]()
    for batch, own in zip(batches, rows, strict=True):
        tokens = query_tokens(own)
        in_range(f"{batch.prefix}q_lens", tokens, 1, MAX_STEP_TOKENS, "query tokens")
        if batch.graph_rows and batch.graph_tokens is not None:
            in_range(f"{batch.prefix}graph_tokens", batch.graph_tokens, tokens, MAX_STEP_TOKENS)
            tokens = batch.graph_tokens
        shapes.append(shape := (batch.graph_rows, tokens))
        q_lens = (row.q_len for row in batch.rows)
        longest[shape] = max(longest.get(shape, 0), ceil_div(tokens, len(own)), *q_lens)
    graphs = {
        (height, tokens): Bucket(rows=height, tokens=tokens, max_q_len=max_q_len)
        for (height, tokens), max_q_len in longest.items()
        if height
    }
    pairs = zip(rows, shapes, strict=True)
    return tuple(Step(rows=own, bucket=graphs.get(shape)) for own, shape in pairs)


def _in_own_words(message: str, incident: Incident) -> str:
    field, _, cause = message.partition(": ")
    if field != "steps" or incident.steps is None:
        matches = ((re.fullmatch(pattern, field), own) for pattern, own in _OWN_NAMES.items())
        field = next((match.expand(own) for match, own in matches if match), field)
    if cause.endswith("this step writes it"):
        cause += "; if they are padding rows, give them -1 in requests"
    return f"{field if incident.steps else field.removeprefix('steps[0].')}: {cause}"
