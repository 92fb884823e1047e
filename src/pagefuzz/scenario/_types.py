"""The scenario format. Defaults are part of it: fixtures leave out fields that have theirs."""

from itertools import groupby
from typing import Literal

import msgspec

DType = Literal["float16", "bfloat16", "float32"]
CacheDType = Literal["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
ScaledFormat = Literal[
    "int8",
    "float8_e4m3fn",
    "int4",
    "int8_block32",
    "int8_block64",
    "int8_block128",
    "fp8_block32",
    "fp8_block64",
    "fp8_block128",
    "fp8_ds_mla",
]
StageCheck = Literal["logits", "topk", "slots"]
Layout = Literal["NHD", "HND"]
Storage = Literal["separate", "interleaved", "padded", "fused"]
Filler = Literal["free", "scratch", "negative"]
PaddingKind = Literal["no_context", "no_queries", "dummy_page"]
RotaryKind = Literal["neox", "interleaved", "partial"]
MaskKind = Literal["tree", "span", "custom"]
OptInCheck = Literal["repeat", "batch-invariance", "invalid"]
Flaw = Literal[
    "int64_table",
    "int64_lengths",
    "int64_offsets",
    "strided_table",
    "strided_lengths",
    "narrow_table",
    "short_max_q_len",
    "short_max_kv_len",
]

# What GPUs serve models in. A backend takes float32 only if it says so.
SERVED_DTYPES: tuple[DType, ...] = ("float16", "bfloat16")
# Likewise for float8_e4m3fnuz, which only some AMD GPUs use.
OCP_FP8: tuple[CacheDType, ...] = ("float8_e4m3fn", "float8_e5m2")
# Likewise for token scales other than one for a whole head of 8 bits.
WHOLE_HEAD_FORMATS: tuple[ScaledFormat, ...] = ("int8", "float8_e4m3fn")
EVICTED = -1
NO_SCALE = 1.0


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Stored data: immutable, and a misspelt key is an error."""


class Layer(Record, frozen=True, kw_only=True):
    """One attention layer. With `kv_heads == 0` it has no cache and is never run."""

    id: int
    q_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    pool: int = 0
    v_head_dim: int | None = None
    window: int | None = None
    chunk: int | None = None
    causal: bool = True
    window_right: int | None = None
    # Sparse attention: each query sees at most this many keys, which the batch lists.
    topk: int | None = None
    softcap: float | None = None
    sinks: tuple[float, ...] | None = None
    alibi: tuple[float, ...] | None = None
    # An FP8 cache holds K / k_scale and V / v_scale. Any other ignores the scales.
    cache_dtype: CacheDType | None = None
    k_scale: float = NO_SCALE
    v_scale: float = NO_SCALE
    # In place of those two, a (K, V) pair for each KV head. A shorter list repeats.
    head_scales: tuple[tuple[float, float], ...] | None = None
    # The cache has this format, which keeps scales beside each token.
    token_scales: ScaledFormat | None = None
    # Context parallelism: of so many ranks, `p % cp_size` holds position `p`.
    cp_size: int | None = None
    # The backend rotates queries and new keys itself, and pairs their channels in this way.
    rotary: RotaryKind | None = None
    # It selects the `topk` keys for sparse attention, and attends to none.
    indexer: bool = False
    # V is the first channels of K, as in absorbed MLA.
    latent: bool = False
    # The id of the earlier layer whose cache it reads. It then writes nothing.
    shares_cache: int | None = None

    def __post_init__(self) -> None:
        # Equal layers must encode alike, and msgspec omits a default only if it is that object.
        for name in ("k_scale", "v_scale"):
            if getattr(self, name) == NO_SCALE:
                msgspec.structs.force_setattr(self, name, NO_SCALE)

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads


class Pool(Record, frozen=True, kw_only=True):
    """The pages that some layers share ids for. No request owns the scratch page."""

    page_size: int
    pages: int
    scratch_page: int = 0
    layout: Layout = "NHD"
    storage: Storage = "separate"
    pages_per_block: int = 1


class Row(Record, frozen=True, kw_only=True, gc=False):
    """The last `q_len` of a request's `kv_len` tokens, with its page ids in each pool."""

    request: int | None
    q_len: int
    kv_len: int
    pages: tuple[tuple[int, ...], ...]
    # A line of 0 and 1 a query, over the row's last keys, in place of the causal rule.
    mask: tuple[str, ...] | None = None

    @property
    def is_padding(self) -> bool:
        return self.request is None

    @property
    def spans(self) -> tuple[range, ...]:
        """The positions of new tokens that see each other, if the mask is otherwise causal."""
        spans, context, start = [], self.kv_len - self.q_len, 0
        for line, alike in groupby(self.mask or ()):
            end = start + len(list(alike))
            if line != ("1" * end).ljust(self.q_len, "0"):
                return ()
            if end - start > 1:
                spans.append(range(context + start, context + end))
            start = end
        return tuple(spans)


class Bucket(Record, frozen=True, kw_only=True):
    """The shape that a graph was captured for."""

    rows: int
    tokens: int
    max_q_len: int


class Step(Record, frozen=True, kw_only=True):
    """One batch: a replay of its bucket's graph, or eager if it has none."""

    rows: tuple[Row, ...]
    bucket: Bucket | None = None


# These give all the keys that they weigh the same weight.
EVEN_QUERIES = ("flat", "comb")


class Data(Record, frozen=True, kw_only=True, omit_defaults=False):
    """How tensors are derived. A recipe's values never change; a new recipe gets a new number."""

    # 2 is as 1, but its vectors use every bit of the dtype.
    recipe: Literal[1, 2] = 1
    seed: int = 0
    queries: Literal["aimed", "plain", "flat", "comb"] = "aimed"
    values: Literal["dense", "spiky"] = "dense"
    gain: float = 1.0
    logit_shift: float = 0.0
    value_scale: float = 1.0


class Scenario(Record, frozen=True, kw_only=True):
    """A model, its pools and the batches that it serves, in order."""

    dtype: DType
    layers: tuple[Layer, ...]
    pools: tuple[Pool, ...]
    steps: tuple[Step, ...]
    data: Data = Data()
    knobs: dict[str, int] = {}
    spare_context: int = 0
    filler: Filler = "free"
    nan_free_pages: bool = False
    nan_tails: bool = False
    # New tokens for a quantized cache must be rounded or saturated to give what it should hold.
    off_grid: bool = False
    fused_qkv: bool = False
    shared_buffers: bool = False
    long_capture: bool = False
    overlap: bool = False
    # Made in a second run, once the history has been answered rightly.
    opt_in: OptInCheck | None = None
    # What the check `invalid` makes wrong in every step's metadata.
    flaw: Flaw | None = None

    @property
    def is_indexer(self) -> bool:
        return any(layer.indexer for layer in self.layers if layer.kv_heads)
