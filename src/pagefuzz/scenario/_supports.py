"""What a backend takes. What it takes and gets wrong belongs in the ledger instead."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeGuard, get_args

from pagefuzz.scenario._features import BY_FIELD, FEATURES, LAYER_OPTIONS, MAX_CONTEXT, features_of
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._geometry import (
    buffer_tokens,
    cached_layers,
    context_limit,
    mask_kinds,
    padding_kinds,
    query_tokens,
    rank_page_size,
)
from pagefuzz.scenario._indexer import INDEXER_FIELDS, STAGES
from pagefuzz.scenario._logits import largest_logit
from pagefuzz.scenario._types import (
    SERVED_DTYPES,
    CacheDType,
    DType,
    Layer,
    Layout,
    PaddingKind,
    Scenario,
    Step,
    Storage,
)
from pagefuzz.scenario._validate import MAX_HEAD_DIM, MAX_HEADS

JUNK_LEVELS = ("nan_free_pages", "nan_tails", "negative_entries")
COMPILE_AXES = (
    *("dtype", "head_dim", "page_size", "group", "shapes"),
    *(feature.compile_axis for feature in FEATURES if feature.compile_axis),
)
_LARGEST = {
    "head_dims": MAX_HEAD_DIM,
    **dict.fromkeys(("q_heads", "kv_heads", "groups"), MAX_HEADS),
    "page_sizes": MAX_CONTEXT,
    "topks": 2**14,
}
_CHOICES = {
    "devices": ("cpu", "cuda"),
    "dtypes": get_args(DType),
    **{feature.switch: feature.kinds for feature in FEATURES if feature.kinds},
    "cache_dtypes": get_args(CacheDType),
    "token_scales": tuple(FORMATS),
    "layouts": get_args(Layout),
    "storages": get_args(Storage),
    "padding": get_args(PaddingKind),
    "tolerates": JUNK_LEVELS,
    "indexer": STAGES,
    "compiles_on": COMPILE_AXES,
}
_LAYER_LIMITS = (
    *("dtypes", "head_dims", "head_dim_pairs", "latent_dims", "cache_dtypes"),
    *("q_heads", "kv_heads", "groups"),
)
_NEVER_EMPTY = ("devices", "dtypes", "layouts", "storages")
# Below this no query can single out one key, so a search would see little.
_LEAST_MAX_LOGIT = 10


@dataclass(frozen=True, kw_only=True)
class Supports:
    """Sizes are collections or ranges, and `None` means any. See docs/reference/adapters.md."""

    devices: Collection[str] = _CHOICES["devices"]
    dtypes: Collection[object] = SERVED_DTYPES
    head_dims: Collection[int] | None = None
    head_dim_pairs: Collection[tuple[int, int]] = ()
    latent_dims: Collection[tuple[int, int]] = ()
    cache_dtypes: Collection[object] = ()
    head_scales: bool = False
    token_scales: Collection[object] = ()
    q_heads: Collection[int] | None = None
    kv_heads: Collection[int] | None = None
    groups: Collection[int] | None = None
    page_sizes: Collection[int] | None = None
    layouts: Collection[str] = _CHOICES["layouts"]
    storages: Collection[str] = _CHOICES["storages"]
    strided_q: bool = True
    max_q_len: int | None = None
    uniform_q_len: bool = False
    max_kv_len: int | None = None
    max_rows: int | None = None
    max_pool_tokens: int | None = None
    max_logit: float | None = None
    padding: Collection[str] = _CHOICES["padding"]
    padding_tokens: bool = True
    scratch_page: bool = False
    clears_tail: bool = False
    graphs: bool = False
    window: bool = False
    chunk: bool = False
    non_causal: bool = False
    window_right: bool = False
    sparse: bool = False
    softcap: bool = False
    sinks: bool = False
    alibi: bool = False
    masks: Collection[str] = ()
    shared_cache: bool = False
    context_parallel: bool = False
    rotary: Collection[str] = ()
    indexer: Collection[str] = ()
    topks: Collection[int] | None = None
    limits_with: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    tolerates: Collection[str] = ()
    knobs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    compiles_on: Collection[str] = ()
    logit_error: float = 0.0
    tanh_error: float = 0.0
    rounded_sum: bool = False
    roundings: int = 4
    fp8_queries: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            object.__setattr__(self, name, _names(name, getattr(self, name), choices))
        for name in ("head_dim_pairs", "latent_dims"):
            object.__setattr__(self, name, _pairs(name, getattr(self, name)))
        if any(v >= k for k, v in self.latent_dims):
            raise ValueError("latent_dims must list (QK, V) sizes with V the smaller")
        for name, largest in _LARGEST.items():
            sizes = getattr(self, name)
            if (
                name == "head_dims"
                and sizes in ((), [])
                and (self.head_dim_pairs or self.latent_dims)
            ):
                object.__setattr__(self, name, ())
            elif sizes is not None:
                object.__setattr__(self, name, _sizes(name, sizes, largest))
        for name in ("max_q_len", "max_kv_len", "max_rows", "max_pool_tokens"):
            limit = getattr(self, name)
            if limit is not None and not (type(limit) is int and limit > 0):
                raise ValueError(f"{name} must be a positive integer or None, not {limit!r}")
        if not next(head_counts(self), None):
            raise ValueError(
                "no layer meets q_heads, kv_heads and groups: q_heads is kv_heads times the group, "
                f"at most {MAX_HEADS}, and a latent cache has one KV head"
            )
        logit = self.max_logit
        if logit is not None and not (isinstance(logit, int | float) and logit >= _LEAST_MAX_LOGIT):
            raise ValueError(
                f"max_logit must be None or at least {_LEAST_MAX_LOGIT}, not {logit!r}"
            )
        for name in ("logit_error", "tanh_error"):
            error = getattr(self, name)
            if not (isinstance(error, int | float) and 0 <= error <= 2**-7):
                raise ValueError(f"{name} must be between 0 and 2**-7, bfloat16's epsilon")
        if type(self.roundings) is not int or not 4 <= self.roundings <= 8:
            raise ValueError(f"roundings must be an integer from 4 to 8, not {self.roundings!r}")
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(switch := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {switch!r}")
        for feature in FEATURES:
            # A list of kinds may be narrowed to nothing, which leaves what needs it undrawn.
            for other in (BY_FIELD[x].switch for x in feature.needs if not BY_FIELD[x].kinds):
                if getattr(self, feature.switch) and not getattr(self, other):
                    raise ValueError(f"{feature.switch}=True needs {other}=True")
        features = {each.field for each in FEATURES if getattr(self, each.switch)}
        if self.indexer and (features, self.kv_heads) != ({*INDEXER_FIELDS}, (1,)):
            raise ValueError("an indexer has one KV head, selections, token scales and no more")
        if self.topks and not self.indexer:
            raise ValueError("topks is only for a pagefuzz.Indexer")
        if not isinstance(self.knobs, Mapping) or not all(type(k) is str for k in self.knobs):
            raise ValueError(f"knobs must map names to lists of integers, not {self.knobs!r}")
        for name, values in self.knobs.items():
            if not _lists_integers(values):
                raise ValueError(f"knobs[{name!r}] must list integers, not {values!r}")
        object.__setattr__(self, "knobs", {name: tuple(v) for name, v in self.knobs.items()})
        limits = self._with_feature.values()
        if not set(get_args(DType)).intersection(*(each.dtypes for each in limits)):
            raise ValueError("limits_with must leave a dtype that all its features take")

    @cached_property
    def _with_feature(self) -> dict[str, "Supports"]:
        """By the switch of a feature: what else a layer with it must keep within."""
        switches, narrower = [*(each.switch for each in LAYER_OPTIONS), "cache_dtypes"], {}
        given = self.limits_with
        if not (isinstance(given, Mapping) and all(isinstance(e, Mapping) for e in given.values())):
            raise ValueError("limits_with must be as in {'sinks': {'dtypes': ['bfloat16']}}")
        for switch, limits in given.items():
            if switch not in switches:
                choices = ", ".join(switches)
                raise ValueError(f"limits_with has {switch!r}; the choices are {choices}")
            for name in sorted(limits.keys() - ({*_LAYER_LIMITS, *switches} - {switch})):
                raise ValueError(f"limits_with[{switch!r}] has {name!r}, which it cannot limit")
            wider: dict[str, Any] = {"dtypes": get_args(DType), "limits_with": {}}
            narrower[switch] = replace(self, **wider | dict(limits))
        return narrower


def _pairs(name: str, given: object) -> tuple[tuple[int, ...], ...]:
    pairs = []
    for pair in _as_collection(name, given):
        if not (_lists_integers(pair) and [0 < d <= MAX_HEAD_DIM for d in pair] == [True] * 2):
            raise ValueError(f"{name} must list (QK, V) sizes, and has {pair!r}")
        pairs.append(tuple(pair))
    return tuple(pairs)


def _lists_integers(given: object) -> TypeGuard[Collection[int]]:
    return isinstance(given, Collection) and {type(value) for value in given} in ({int}, {bool})


def _as_collection(name: str, given: object) -> Collection[object]:
    if isinstance(given, Collection) and not isinstance(given, str):
        return given
    if callable(given) or isinstance(given, Iterator):
        kind = "a function" if callable(given) else "an iterator"
        raise ValueError(f"{name} must be a list, tuple, set or range, not {kind}")
    return (given,)


def _names(name: str, given: object, choices: Sequence[str]) -> tuple[str, ...]:
    names = {str(value).removeprefix("torch.") for value in _as_collection(name, given)}
    if unknown := names - set(choices):
        raise ValueError(f"{name} has {min(unknown)!r}; the choices are {', '.join(choices)}")
    if not names and name in _NEVER_EMPTY:
        raise ValueError(f"{name} is empty")
    return tuple(choice for choice in choices if choice in names)


def _sizes(name: str, given: object, largest: int) -> Sequence[int]:
    """Leaves out sizes that no scenario can hold."""
    # A range may be too long to go through, and its ends say enough.
    ends = (*given[:1], *given[-1:]) if isinstance(given, range) else None
    values = ends or _as_collection(name, given)
    sizes = [size for size in values if type(size) is int and size > 0]
    if not sizes or len(sizes) != len(values):
        raise ValueError(f"{name} must hold positive integers, not {given!r}")
    if min(sizes) > largest:
        raise ValueError(f"{name} has no size within pagefuzz's limit, {largest}")
    if isinstance(given, range):
        return range(min(sizes), min(max(sizes), largest) + 1, abs(given.step))
    return tuple(sorted({size for size in sizes if size <= largest}))


def admits(sizes: Collection[int] | None, size: int) -> bool:
    return sizes is None or size in sizes


def head_counts(supports: Supports) -> Iterator[tuple[int, int]]:
    """Each (kv_heads, group) that the backend takes, smallest first."""
    only_latent = supports.head_dims == () and not supports.head_dim_pairs
    for kv_heads in supports.kv_heads or range(1, MAX_HEADS + 1):
        for group in (
            range(1, MAX_HEADS // kv_heads + 1) if kv_heads == 1 or not only_latent else ()
        ):
            if admits(supports.groups, group) and admits(supports.q_heads, kv_heads * group):
                yield kv_heads, group


def refusal(supports: Supports, scenario: Scenario) -> str | None:
    """The first thing in the scenario that the backend does not take."""
    return next((what for what, taken in _demands(supports, scenario) if not taken), None)


def layer_refusal(supports: Supports, layers: Iterable[Layer]) -> str | None:
    demands = (
        each for layer in layers if layer.kv_heads for each in _layer_demands(supports, layer)
    )
    return next((what for what, taken in demands if not taken), None)


def _within(limit: int | None, size: int) -> bool:
    return limit is None or size <= limit


def _demands(supports: Supports, scenario: Scenario) -> Iterator[tuple[str, bool]]:
    yield f"dtype {scenario.dtype}", scenario.dtype in supports.dtypes
    yield "strided queries", supports.strided_q or not scenario.fused_qkv
    junk = (scenario.nan_free_pages, scenario.nan_tails, scenario.filler == "negative")
    for level, present in zip(JUNK_LEVELS, junk, strict=True):
        yield level, level in supports.tolerates or not present
    limit = context_limit(scenario)
    yield f"a context of {limit}", _within(supports.max_kv_len, limit)
    for name, value in scenario.knobs.items():
        yield f"{name} = {value}", value in supports.knobs.get(name, (value,))
    for pool in scenario.pools:
        tokens = pool.pages * pool.page_size
        yield f"layout {pool.layout}", pool.layout in supports.layouts
        yield f"{pool.storage} storage", pool.storage in supports.storages
        yield f"a pool of {tokens} tokens", _within(supports.max_pool_tokens, tokens)
    for layer in cached_layers(scenario):
        size = rank_page_size(layer, scenario.pools[layer.pool])
        yield f"page size {size}", admits(supports.page_sizes, size)
        yield from _layer_demands(supports, layer)
        for label, narrower in _limits_on(supports, layer):
            yield f"{label} with dtype {scenario.dtype}", scenario.dtype in narrower.dtypes
    for step in scenario.steps:
        yield from _step_demands(supports, step)
    if supports.max_logit is not None:
        largest = largest_logit(scenario)
        yield f"logits of up to {largest:,.0f}", largest <= supports.max_logit


def _layer_demands(supports: Supports, layer: Layer) -> Iterator[tuple[str, bool]]:
    yield "an indexer" if layer.indexer else "attention", layer.indexer == bool(supports.indexer)
    pair = (layer.head_dim, layer.value_dim)
    if layer.latent:
        yield f"a latent cache of {pair[0]}/{pair[1]}", pair in supports.latent_dims
    elif layer.value_dim == layer.head_dim:
        yield f"head size {layer.head_dim}", admits(supports.head_dims, layer.head_dim)
    else:
        yield f"head sizes {pair[0]}/{pair[1]}", pair in supports.head_dim_pairs
    yield f"a group of {layer.group}", admits(supports.groups, layer.group)
    yield f"{layer.q_heads} query heads", admits(supports.q_heads, layer.q_heads)
    yield f"{layer.kv_heads} KV heads", admits(supports.kv_heads, layer.kv_heads)
    yield f"a {layer.cache_dtype} cache", layer.cache_dtype in (None, *supports.cache_dtypes)
    if kind := layer.token_scales:
        yield f"a cache of {kind} with token scales", kind in supports.token_scales
    yield f"a top {layer.topk}", not layer.topk or admits(supports.topks, layer.topk)
    if layer.rotary:
        yield f"{layer.rotary} rotary embeddings", layer.rotary in supports.rotary
    for feature in features_of(layer):
        yield feature.label, bool(getattr(supports, feature.switch))
    for label, narrower in _limits_on(supports, layer):
        for what, is_taken in _layer_demands(narrower, layer):
            yield f"{label} with {what}", is_taken


def _limits_on(supports: Supports, layer: Layer) -> Iterator[tuple[str, Supports]]:
    for feature in features_of(layer) if supports.limits_with and layer.kv_heads else ():
        if narrower := supports._with_feature.get(feature.switch):
            yield feature.label, narrower


def dtypes_with(supports: Supports, layers: Iterable[Layer]) -> list[object]:
    """Those that the backend takes with these layers' features."""
    limits = [narrower for layer in layers for _, narrower in _limits_on(supports, layer)]
    return [dtype for dtype in supports.dtypes if all(dtype in each.dtypes for each in limits)]


def _step_demands(supports: Supports, step: Step) -> Iterator[tuple[str, bool]]:
    q_lens = {row.q_len for row in step.rows}
    if step.bucket:
        q_lens.add(step.bucket.max_q_len)
    yield "graphs", supports.graphs or not step.bucket
    yield f"{len(step.rows)} rows", _within(supports.max_rows, len(step.rows))
    yield f"{max(q_lens)} queries in a row", _within(supports.max_q_len, max(q_lens))
    yield "unlike query lengths", not supports.uniform_q_len or len(q_lens) == 1
    padded = buffer_tokens(step) > query_tokens(step.rows)
    yield "padding tokens", supports.padding_tokens or not padded
    for kind in sorted({kind for row in step.rows for kind in padding_kinds(row)}):
        yield f"{kind} padding", kind in supports.padding
    if "custom" not in supports.masks:
        for kind_of_mask in mask_kinds([step]):
            yield f"{kind_of_mask} masks", kind_of_mask in supports.masks
