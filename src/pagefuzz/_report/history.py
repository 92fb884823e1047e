"""A scenario in a few lines, with its steps as a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from pagefuzz._report.folding import folded, left_out
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Data, Layer, Pool, Row, Scenario
from pagefuzz.scenario._features import Feature, features_of
from pagefuzz.scenario._geometry import layer_by_id, mask_kind
from pagefuzz.scenario._types import EVICTED

_MOST_STEPS, _MOST_ROWS, _MOST_LAYERS, _MOST_POOLS, _MOST_RUNS = 10, 12, 8, 4, 8
_MOST_MASK_CHARACTERS, _MOST_ENTRIES = 30, 16
_COLUMNS = ("step", "run as", "row", "request", "q_len", "kv_len", "pages", "mask", "")
_FLAGS = (
    *("nan_free_pages", "nan_tails", "off_grid"),
    *("fused_qkv", "shared_buffers", "long_capture", "overlap"),
)


def _in_runs(ids: Sequence[int], hole: str = "evicted", most: int = _MOST_RUNS) -> str:
    """Such as `evicted*2 7-9 3`."""
    runs = []
    for _, group in groupby(enumerate(ids), lambda e: None if e[1] == EVICTED else e[1] - e[0]):
        run = [id for _, id in group]
        if run[0] == EVICTED:
            runs.append(f"{hole}*{len(run)}")
        else:
            runs += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    if len(runs) > most:
        runs[most - 2 : -1] = ["..."]
    return " ".join(runs) or "-"


def _describe_layer(layer: Layer, pools: int) -> str:
    if not layer.kv_heads:
        return f"layer {layer.id}: no cache"
    parts = [
        f"{layer.q_heads} q / {layer.kv_heads} kv heads",
        f"head size {layer.head_dim}" + f"/{layer.v_head_dim}" * bool(layer.v_head_dim),
        layer.scale != layer.head_dim**-0.5 and f"scale {layer.scale:.4g}",
        *(_describe_feature(feature, layer) for feature in features_of(layer)),
        (layer.k_scale, layer.v_scale) != (1, 1)
        and f"K scale {layer.k_scale:g}, V scale {layer.v_scale:g}"
        + " (both unused)" * bool(layer.head_scales or not layer.cache_dtype),
        pools > 1 and f"pool {layer.pool}",
    ]
    return f"layer {layer.id}: {', '.join(str(part) for part in parts if part)}"


def _describe_feature(feature: Feature, layer: Layer) -> str:
    name, value = feature.label.removeprefix("a "), getattr(layer, feature.field)
    if feature.field == "shares_cache":
        return f"reads the cache of layer {value}"
    if feature.field == "cache_dtype":
        return f"{value} cache"
    if feature.field == "head_scales":
        pairs = " ".join(f"{k:g}/{v:g}" for k, v in value[:4])
        return f"K/V scales by head {pairs}" + " ..." * (len(value) > 4)
    if feature.field == "token_scales":
        return f"{value} cache with token scales"
    if feature.field == "rotary":
        return f"{value} {name}"
    if feature.field == "cp_size":
        return f"dealt out over {value} ranks, whose slots take turns in a page"
    return f"{name} {value:.7g}" if feature.limits and not feature.per_head else name


def _describe_mask(row: Row) -> str:
    """Its lines, if they fit in a table."""
    mask, spans = row.mask or (), row.spans
    if 0 < len(spans) <= 2:
        return ", ".join(f"span {each[0]} to {each[-1]}" for each in spans)
    if len(lines := " ".join(mask)) <= _MOST_MASK_CHARACTERS:
        return lines
    return f"{mask_kind(row)}, {len(mask)} by {len(mask[0])}"


def _describe_pool(index: int, pool: Pool) -> str:
    blocks = f", {pool.pages_per_block} to a block" * (pool.pages_per_block > 1)
    storage = f", {pool.storage}" * (pool.storage != "separate")
    return f"pool {index}: {pool.pages} pages of {pool.page_size}{blocks}, {pool.layout}{storage}"


def failing_pool(scenario: Scenario, failure: Failure) -> int | None:
    return None if failure.layer is None else layer_by_id(scenario, failure.layer).pool


def describe_setting(scenario: Scenario, failure: Failure) -> Iterator[str]:
    options = [
        scenario.dtype,
        *(flag for flag in _FLAGS if getattr(scenario, flag)),
        *(f"{name} {value}" for name, value in scenario.knobs.items()),
        *([f"filler {scenario.filler}"] * (scenario.filler != "free")),
        *([f"spare_context {scenario.spare_context}"] * bool(scenario.spare_context)),
        *(
            f"{name} {getattr(scenario.data, name):g}"
            for name in ("gain", "logit_shift", "value_scale", "recipe")
            if getattr(scenario.data, name) != getattr(Data(), name)
        ),
    ]
    yield ", ".join(options)
    layers, pools = scenario.layers, scenario.pools
    failing = next((i for i, layer in enumerate(layers) if layer.id == failure.layer), None)
    for i in folded(len(layers), _MOST_LAYERS, failing):
        yield _describe_layer(layers[i], len(pools)) if isinstance(i, int) else left_out(i, "layer")
    for i in folded(len(pools), _MOST_POOLS, failing_pool(scenario, failure)):
        yield _describe_pool(i, pools[i]) if isinstance(i, int) else left_out(i, "pool")
    if failure.selected:
        entries = _in_runs(failure.selected, "none", _MOST_ENTRIES)
        yield f"selection of row {failure.row}, position {failure.position}: {entries}"


def describe_history(scenario: Scenario, failure: Failure) -> list[str]:
    lines = [_COLUMNS, *_lines(scenario, failure)]
    columns = list(zip(*(line for line in lines if isinstance(line, tuple)), strict=True))
    # A column is left out if it has nothing to say, as the masks' mostly has not.
    used = [i for i, cells in enumerate(columns) if set(cells[1:]) != {"-"}]
    widths = [max(len(str(cell)) for cell in cells) for cells in columns]

    def aligned(line: tuple[object, ...]) -> str:
        return "  ".join(str(line[i]).ljust(widths[i]) for i in used).rstrip()

    table = (line if isinstance(line, str) else aligned(line) for line in lines)
    return [*describe_setting(scenario, failure), *table]


def _lines(scenario: Scenario, failure: Failure) -> Iterator[tuple[object, ...] | str]:
    """The cells of each row that is shown, and a note for each stretch that is not."""
    pools = list(folded(len(scenario.pools), _MOST_POOLS, failing_pool(scenario, failure)))
    for number in folded(len(scenario.steps), _MOST_STEPS, failure.step):
        if isinstance(number, range):
            yield left_out(number, "step")
            continue
        rows, bucket = scenario.steps[number].rows, scenario.steps[number].bucket
        mode = f"graph({bucket.rows}, {bucket.tokens}, {bucket.max_q_len})" if bucket else "eager"
        for index in folded(len(rows), _MOST_ROWS, failure.row):
            if isinstance(index, range):
                yield "      " + left_out(index, "row")
                continue
            row = rows[index]
            tables = (_in_runs(row.pages[i]) if isinstance(i, int) else "..." for i in pools)
            yield (
                *((number, mode) if index == 0 else ("", "")),
                *(index, "padding" if row.is_padding else row.request, row.q_len, row.kv_len),
                " | ".join(tables),
                _describe_mask(row) if row.mask else "-",
                "<- wrong" * ((number, index) == (failure.step, failure.row)),
            )
