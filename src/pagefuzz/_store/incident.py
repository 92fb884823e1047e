"""An incident: a batch as a person writes it down. Keys and defaults never change meaning."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_type_hints

import msgspec

from pagefuzz._errors import in_range, require
from pagefuzz._settings import DTYPE_NAMES
from pagefuzz._store.decoding import convert
from pagefuzz.scenario._features import FEATURES, MAX_CONTEXT, OPTIONS
from pagefuzz.scenario._types import DType, Filler, Layer, Layout, PaddingKind, Record, Row
from pagefuzz.scenario._validate import MAX_ROWS, MAX_STEP_TOKENS, MAX_STEPS

PADDING_REQUEST = -1
# Each is a key, and sets that field in every layer. The other features also choose the layers.
LAYER_FEATURES = tuple(
    each for each in FEATURES if not each.per_row and each.field not in ("latent", "shares_cache")
)

# What flash-attn, FlashInfer, vLLM and Transformers call the same things.
_SYNONYMS = {
    name: key
    for key, names in {
        "kv_lens": "seq_lens seqlens cache_seqlens seqused_k context_lens lengths",
        "q_lens": "query_lens seqlens_q extend_lens",
        "page_table": "block_table block_tables pages",
        "page_size": "block_size",
        "pool_pages": "num_blocks num_pages",
        "q_heads": "heads num_heads num_qo_heads num_attention_heads",
        "kv_heads": "num_kv_heads num_key_value_heads",
        "head_dim": "head_size",
        "scale": "sm_scale softmax_scale",
        "cache_dtype": "kv_cache_dtype kv_data_type",
        "k_scale": "k_descale",
        "v_scale": "v_descale",
        "latent": "mla absorbed",
        "masks": "mask custom_mask tree_mask attn_mask",
        "layout": "kv_layout",
        "graph_rows": "graph cuda_graph",
        "note": "comment description",
    }.items()
    for name in names.split()
} | {name: option.field for option in OPTIONS for name in option.arguments[0]}
_CACHE_DTYPE_NAMES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "e5m2"), "float8_e5m2"),
    "auto": None,
}


class Batch(Record, frozen=True, kw_only=True):
    kv_lens: tuple[int, ...] | None = None
    q_lens: tuple[int, ...] | int | None = None
    page_table: tuple[tuple[int, ...], ...] | None = None
    requests: tuple[int, ...] | None = None
    masks: tuple[tuple[str, ...], ...] | None = None
    graph_rows: int | None = None
    graph_tokens: int | None = None


def _with_feature_keys() -> type:
    """A key that is left out is None. One with a number for each head may be `true` or `false`."""
    types = get_type_hints(Layer)
    keys = [
        (each.field, types[each.field] | (bool if each.per_head else None) | None, None)
        for each in LAYER_FEATURES
    ]
    return msgspec.defstruct("FeatureKeys", keys, bases=(Batch,), frozen=True, kw_only=True)


if TYPE_CHECKING:
    _FeatureKeys = Batch
else:
    _FeatureKeys = _with_feature_keys()


class Incident(_FeatureKeys, frozen=True, kw_only=True):
    format: Literal[1] = 1
    note: str = ""
    backend: str | None = None
    page_size: int
    model: str | None = None
    layers: tuple[int, ...] | None = None
    q_heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    dtype: DType | None = None
    scale: float | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    latent: bool = False
    shared_cache: bool = False
    layout: Layout = "NHD"
    pool_pages: int | None = None
    filler: Filler | None = None
    padding: PaddingKind = "dummy_page"
    knobs: dict[str, int] = {}  # noqa: RUF012
    seed: int = 0
    steps: tuple[Batch, ...] | None = None


class CheckedBatch(NamedTuple):
    """With its defaults filled in. `prefix` leads its fields' names."""

    prefix: str
    # A row's one list of pages is its whole row of the page table, or empty if none is given.
    rows: tuple[Row, ...]
    has_table: bool
    graph_rows: int
    graph_tokens: int | None


def parse_incident(table: dict[str, Any]) -> Incident:
    for key, names in (("dtype", DTYPE_NAMES), ("cache_dtype", _CACHE_DTYPE_NAMES)):
        if isinstance(given := table.get(key), str):
            name = given.lower().removeprefix("torch.")
            table = table | {key: names.get(name, name)}
    return convert(table, Incident, _SYNONYMS)


def batches_of(incident: Incident) -> list[CheckedBatch]:
    if incident.steps is None:
        return [_checked(incident, incident, "")]
    for key in ("kv_lens", "page_table", "requests", "masks"):
        require(getattr(incident, key) is None, key, "with steps, it belongs in each step")
    in_range("steps", len(incident.steps), 1, MAX_STEPS, "steps")
    batches = [_checked(step, incident, f"steps[{i}].") for i, step in enumerate(incident.steps)]
    for batch in batches:
        alike = batch.has_table == batches[0].has_table
        require(alike, f"{batch.prefix}page_table", "give one in every step, or in none")
    return batches


def _checked(batch: Batch, incident: Incident, prefix: str) -> CheckedBatch:
    def inherited(key: str, default: Any) -> Any:
        given = (getattr(each, key) for each in (batch, incident))
        return next((value for value in given if value is not None), default)

    require(batch.kv_lens is not None, f"{prefix}kv_lens", "this key is missing")
    kv_lens, q_lens = batch.kv_lens or (), inherited("q_lens", 1)
    count = len(kv_lens)
    in_range(f"{prefix}kv_lens", count, 1, MAX_ROWS, "rows")
    columns: dict[str, Sequence[Any]] = {
        "q_lens": (q_lens,) * count if isinstance(q_lens, int) else q_lens,
        "requests": range(count) if batch.requests is None else batch.requests,
        "page_table": ((),) * count if batch.page_table is None else batch.page_table,
        "masks": ((),) * count if batch.masks is None else batch.masks,
    }
    for key, column in columns.items():
        cause = f"it has {len(column)} rows, but kv_lens has {count}"
        require(len(column) == count, prefix + key, cause)
    rows: list[Row] = []
    for kv_len, q_len, request, pages, mask in zip(kv_lens, *columns.values(), strict=True):
        in_range(f"{prefix}kv_lens[{len(rows)}]", kv_len, 0, MAX_CONTEXT)
        in_range(f"{prefix}q_lens[{len(rows)}]", q_len, 0, MAX_STEP_TOKENS)
        live = request if request != PADDING_REQUEST and q_len and kv_len else None
        cause = "a padding row has no mask; give it []"
        require(live is not None or not mask, f"{prefix}masks[{len(rows)}]", cause)
        rows.append(
            Row(request=live, q_len=q_len, kv_len=kv_len, pages=(pages,), mask=mask or None)
        )
    require(not all(row.is_padding for row in rows), f"{prefix}kv_lens", "every row is padding")

    graph_rows, graph_tokens = inherited("graph_rows", None), inherited("graph_tokens", None)
    if graph_rows is None:
        graph_rows = 0 if graph_tokens is None else count
    if graph_rows:
        cause = f"{graph_rows} is fewer than the {count} rows of kv_lens"
        require(graph_rows >= count, f"{prefix}graph_rows", cause)
        in_range(f"{prefix}graph_rows", graph_rows, count, MAX_ROWS)
    return CheckedBatch(prefix, tuple(rows), batch.page_table is not None, graph_rows, graph_tokens)
