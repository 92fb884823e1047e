"""A scenario in a few lines, with its steps as a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pagefuzz._verdict import Failure
from pagefuzz.scenario import Data, Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._features import Feature, features_of
from pagefuzz.scenario._geometry import mask_kind
from pagefuzz.scenario._types import EVICTED

_MOST_RUNS = 8
_MOST_ROWS = 12
_MOST_MASK_CHARACTERS = 30
_FLAGS = ("nan_free_pages", "nan_tails", "fused_qkv", "shared_buffers", "long_capture", "overlap")


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def page_list(pages: Sequence[int]) -> str:
    """Such as `evicted*2 7-9 3`."""
    runs = []
    for _, group in groupby(enumerate(pages), lambda e: None if e[1] == EVICTED else e[1] - e[0]):
        run = [page for _, page in group]
        if run[0] == EVICTED:
            runs.append(f"evicted*{len(run)}")
        else:
            runs += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS - 2 : -1] = ["..."]
    return " ".join(runs) or "-"


def describe_layer(layer: Layer, pools: int) -> str:
    if not layer.kv_heads:
        return f"layer {layer.id}: no cache"
    parts = [
        f"{layer.q_heads} q / {layer.kv_heads} kv heads",
        f"head size {layer.head_dim}" + f"/{layer.v_head_dim}" * bool(layer.v_head_dim),
        layer.scale != layer.head_dim**-0.5 and f"scale {layer.scale:.4g}",
        *(_describe_feature(feature, layer) for feature in features_of(layer)),
        (layer.k_scale, layer.v_scale) != (1, 1)
        and f"K scale {layer.k_scale:g}, V scale {layer.v_scale:g}"
        + " (both unused)" * (not layer.cache_dtype),
        pools > 1 and f"pool {layer.pool}",
    ]
    return f"layer {layer.id}: {', '.join(str(part) for part in parts if part)}"


def _describe_feature(feature: Feature, layer: Layer) -> str:
    name, value = feature.label.removeprefix("a "), getattr(layer, feature.field)
    if feature.field == "shares_cache":
        return f"reads the cache of layer {value}"
    if feature.field == "cache_dtype":
        return f"{value} cache"
    return f"{name} {value:.7g}" if feature.fact_is_number else name


def describe_mask(mask: tuple[str, ...]) -> str:
    """Its lines, if they fit in a table."""
    if len(lines := " ".join(mask)) <= _MOST_MASK_CHARACTERS:
        return lines
    return f"{mask_kind(mask)}, {len(mask)} by {len(mask[0])}"


def describe_pool(index: int, pool: Pool) -> str:
    blocks = f", {pool.pages_per_block} to a block" * (pool.pages_per_block > 1)
    storage = f", {pool.storage}" * (pool.storage != "separate")
    return f"pool {index}: {pool.pages} pages of {pool.page_size}{blocks}, {pool.layout}{storage}"


def describe_setting(scenario: Scenario) -> list[str]:
    options = [
        scenario.dtype,
        *(flag for flag in _FLAGS if getattr(scenario, flag)),
        *(f"{name} {value}" for name, value in scenario.knobs.items()),
        *([f"filler {scenario.filler}"] * (scenario.filler != "free")),
        *([f"spare_context {scenario.spare_context}"] * bool(scenario.spare_context)),
        *(
            f"{name} {getattr(scenario.data, name):g}"
            for name in ("gain", "logit_shift", "value_scale")
            if getattr(scenario.data, name) != getattr(Data(), name)
        ),
    ]
    return [
        ", ".join(options),
        *(describe_layer(layer, len(scenario.pools)) for layer in scenario.layers),
        *(describe_pool(index, pool) for index, pool in enumerate(scenario.pools)),
    ]


def describe_mode(step: Step) -> str:
    bucket = step.bucket
    return f"graph({bucket.rows}, {bucket.tokens}, {bucket.max_q_len})" if bucket else "eager"


def describe_history(scenario: Scenario, failure: Failure | None = None) -> list[str]:
    rows: list[Sequence[object]] = [
        ("step", "run as", "row", "request", "q_len", "kv_len", "pages", "mask", "")
    ]
    for number, step in enumerate(scenario.steps):
        marked = failure.row if failure and failure.step == number else None
        for place, cells in enumerate(_row_cells(step, marked)):
            rows.append((*((number, describe_mode(step)) if place == 0 else ("", "")), *cells))
    if not any(row.mask for step in scenario.steps for row in step.rows):
        rows = [(*cells[:-2], cells[-1]) for cells in rows]
    return [*describe_setting(scenario), *table(rows)]


def _row_cells(step: Step, marked: int | None) -> Iterator[Sequence[object]]:
    def cells(index: int, row: Row) -> Sequence[object]:
        request = "padding" if row.is_padding else row.request
        pages = " | ".join(map(page_list, row.pages))
        mask = describe_mask(row.mask) if row.mask else "-"
        return index, request, row.q_len, row.kv_len, pages, mask, "<- wrong" * (index == marked)

    def is_shown(entry: tuple[int, Row]) -> bool:
        return len(step.rows) <= _MOST_ROWS or entry[0] in (0, 1, 2, marked, len(step.rows) - 1)

    for shown, group in groupby(enumerate(step.rows), is_shown):
        yield from (cells(*entry) for entry in group) if shown else [("...", *[""] * 6)]
