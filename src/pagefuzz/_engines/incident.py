"""An engine's batches as an incident, which replays on any backend."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from pagefuzz._engines.protocol import Batch
from pagefuzz._store.incident import Incident
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div

Table = dict[str, Any]
_COLUMNS = ("requests", "q_lens", "kv_lens", "page_table")


def incident_of(
    batches: Sequence[Batch],
    layer: Layer,
    dtype: str,
    pool: int,
    page_size: int,
    backend: str | None,
) -> Table:
    """For one layer. Requests become numbers, so that it holds nothing of their users'."""
    numbers: dict[Any, int] = {}
    steps: list[Table] = []
    for batch in batches:
        kv_lens, table = batch.kv_lens.tolist()[: len(batch.names)], batch.tables[pool]
        requests = [numbers.setdefault(name, len(numbers)) for name in batch.names]
        step: Table = {"requests": requests, "q_lens": list(batch.q_lens), "kv_lens": kv_lens}
        if table is not None:
            rows = zip(table.tolist(), kv_lens, strict=False)
            step["page_table"] = [pages[: ceil_div(length, page_size)] for pages, length in rows]
        if batch.graph:
            step["graph_rows"], step["graph_tokens"] = batch.graph
        steps += _in_turn(step, page_size) if table is not None else [step]
    own = msgspec.to_builtins(layer).items()
    keys = {key: value for key, value in own if key in Incident.__struct_fields__}
    keys |= {"backend": backend} if backend else {}
    return keys | {"dtype": dtype, "page_size": page_size, "padding": "no_queries", "steps": steps}


def _in_turn(step: Table, page_size: int) -> Iterator[Table]:
    """An engine may let a row read what another writes in the same step, and a scenario may not."""
    rows = list(zip(*(step[column] for column in _COLUMNS), strict=True))
    # By page, the turn after that of its writer, which starts earlier in the context than a reader.
    ready, turns = dict[int, int](), dict[int, int]()
    for request, q_len, kv_len, pages in sorted(rows, key=lambda row: row[2] - row[1]):
        old = (kv_len - q_len) // page_size
        turns[request] = max((ready.get(page, 0) for page in pages[:old]), default=0)
        ready |= dict.fromkeys(pages[old:], turns[request] + 1)
    if not any(turns.values()):
        yield step
        return
    for turn in sorted(set(turns.values())):
        chosen = [row for row in rows if turns[row[0]] == turn]
        yield dict(zip(_COLUMNS, map(list, zip(*chosen, strict=True)), strict=True))
