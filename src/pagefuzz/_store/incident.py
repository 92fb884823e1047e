"""An incident: a batch as a person writes it down. Keys and defaults never change meaning."""

from typing import TYPE_CHECKING, Any, Literal, get_type_hints

import msgspec

from pagefuzz._settings import DTYPE_NAMES
from pagefuzz._store.decoding import convert
from pagefuzz.scenario._features import FEATURES, OPTIONS
from pagefuzz.scenario._types import DType, Filler, Layer, Layout, PaddingKind, Record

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

    @property
    def batches(self) -> tuple[Batch, ...]:
        return self.steps or (self,)

    @property
    def has_table(self) -> bool:
        return self.batches[0].page_table is not None


def parse_incident(table: dict[str, Any]) -> Incident:
    for key, names in (("dtype", DTYPE_NAMES), ("cache_dtype", _CACHE_DTYPE_NAMES)):
        if isinstance(given := table.get(key), str):
            name = given.lower().removeprefix("torch.")
            table = table | {key: names.get(name, name)}
    return convert(table, Incident, _SYNONYMS)
