"""The scenario that an incident stands for."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pagefuzz._errors import BadField, in_range, require, within
from pagefuzz._store.incident import Batch, Incident
from pagefuzz._store.incident_layers import layers_of
from pagefuzz._store.incident_pages import paged
from pagefuzz.scenario import Bucket, Data, Row, Scenario, Step
from pagefuzz.scenario._features import MAX_CONTEXT
from pagefuzz.scenario._geometry import ceil_div, query_tokens
from pagefuzz.scenario._validate import MAX_ROWS, MAX_STEP_TOKENS, MAX_STEPS, validate

_PADDING_REQUEST = -1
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
    try:
        steps, (layers, dtype) = _steps(incident), layers_of(incident, folder)
        draft = Scenario(dtype=dtype, layers=layers, pools=(), steps=steps, knobs=incident.knobs)
        scenario = replace(paged(draft, incident), data=Data(seed=incident.seed))
        validate(scenario)
    except BadField as error:
        raise BadField(_in_own_words(str(error), incident)) from None
    return scenario


def _steps(incident: Incident) -> tuple[Step, ...]:
    """A row's one list of pages is its whole row of the page table, or empty if none is given."""
    if incident.steps is not None:
        in_range("steps", len(incident.steps), 1, MAX_STEPS, "steps")
        for key in ("kv_lens", "page_table", "requests", "masks"):
            require(getattr(incident, key) is None, key, "with steps, it belongs in each step")
    steps = []
    for index, batch in enumerate(incident.batches):
        with within(f"steps[{index}]."):
            alike = (batch.page_table is not None) == incident.has_table
            require(alike, "page_table", "give one in every step, or in none")
            left_out = (key for key in Batch.__struct_fields__ if getattr(batch, key) is None)
            whole = replace(batch, **{key: getattr(incident, key) for key in left_out})
            steps.append(_step(whole, _rows(whole), incident.padding))
    # Steps whose graphs have the same rows and tokens replay one graph, which must fit them all.
    buckets = sorted((step.bucket for step in steps if step.bucket), key=lambda b: b.max_q_len)
    graphs = {(each.rows, each.tokens): each for each in buckets}
    return tuple(
        replace(step, bucket=step.bucket and graphs[step.bucket.rows, step.bucket.tokens])
        for step in steps
    )


def _rows(batch: Batch) -> tuple[Row, ...]:
    require(batch.kv_lens is not None, "kv_lens", "this key is missing")
    kv_lens, q_lens = batch.kv_lens or (), 1 if batch.q_lens is None else batch.q_lens
    count = len(kv_lens)
    in_range("kv_lens", count, 1, MAX_ROWS, "rows")
    columns: dict[str, Sequence[Any]] = {
        "q_lens": (q_lens,) * count if isinstance(q_lens, int) else q_lens,
        "requests": range(count) if batch.requests is None else batch.requests,
        "page_table": ((),) * count if batch.page_table is None else batch.page_table,
        "masks": ((),) * count if batch.masks is None else batch.masks,
    }
    for key, column in columns.items():
        require(len(column) == count, key, f"it has {len(column)} rows, but kv_lens has {count}")
    rows: list[Row] = []
    for kv_len, q_len, request, pages, mask in zip(kv_lens, *columns.values(), strict=True):
        in_range(f"kv_lens[{len(rows)}]", kv_len, 0, MAX_CONTEXT)
        in_range(f"q_lens[{len(rows)}]", q_len, 0, MAX_STEP_TOKENS)
        live = request if request != _PADDING_REQUEST and q_len and kv_len else None
        cause = "a padding row has no mask; give it []"
        require(live is not None or not mask, f"masks[{len(rows)}]", cause)
        row = Row(request=live, q_len=q_len, kv_len=kv_len, pages=(pages,), mask=mask or None)
        rows.append(row)
    require(not all(row.is_padding for row in rows), "kv_lens", "every row is padding")
    return tuple(rows)


def _step(batch: Batch, rows: tuple[Row, ...], padding: str) -> Step:
    height = batch.graph_rows
    if height is None and batch.graph_tokens is not None:
        height = len(rows)
    if not height:
        return Step(rows=rows)
    cause = f"{height} is fewer than the {len(rows)} rows of kv_lens"
    require(height >= len(rows), "graph_rows", cause)
    in_range("graph_rows", height, len(rows), MAX_ROWS)
    # A graph of equal query lengths, as for decode or verify, pads with rows of that length.
    q_lens = {row.q_len for row in rows}
    usual = rows[0].q_len if len(q_lens) == 1 else 1
    q_len, kv_len = {"dummy_page": (usual, usual), "no_context": (usual, 0)}.get(padding, (0, 0))
    rows += (Row(request=None, q_len=q_len, kv_len=kv_len, pages=((),)),) * (height - len(rows))
    in_range("q_lens", query_tokens(rows), 1, MAX_STEP_TOKENS, "query tokens")
    tokens = query_tokens(rows) if batch.graph_tokens is None else batch.graph_tokens
    in_range("graph_tokens", tokens, query_tokens(rows), MAX_STEP_TOKENS)
    longest = max(ceil_div(tokens, height), *q_lens)
    return Step(rows=rows, bucket=Bucket(rows=height, tokens=tokens, max_q_len=longest))


def _in_own_words(message: str, incident: Incident) -> str:
    field, _, cause = message.partition(": ")
    if field != "steps" or incident.steps is None:
        matches = ((re.fullmatch(pattern, field), own) for pattern, own in _OWN_NAMES.items())
        field = next((match.expand(own) for match, own in matches if match), field)
    if cause.endswith("this step writes it"):
        cause += "; if they are padding rows, give them -1 in requests"
    return f"{field if incident.steps else field.removeprefix('steps[0].')}: {cause}"
