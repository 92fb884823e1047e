"""What an adapter is given, and what it must provide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from pagefuzz.scenario import Bucket, Layer, Pool, Row

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Result: TypeAlias = "Tensor | tuple[Tensor, Tensor | None] | None"
# The methods of a class adapter, and their arguments. Only `write` is optional.
METHODS = {
    "plan": ("batch",),
    "attend": ("layer", "q", "out"),
    "write": ("layer", "k", "v"),
    "__init__": ("model", "cache", "limits"),
}


class Unsupported(Exception):
    """Raise it, with the reason, to refuse a scenario. Refusals are counted and shown."""


class KVCache(NamedTuple):
    """One layer's cache, as `[pages, page_size, kv_heads, dim]` views that may be strided."""

    k: Tensor
    v: Tensor


@dataclass(frozen=True, kw_only=True)
class Model:
    dtype: torch.dtype
    device: torch.device
    layers: tuple[Layer, ...]
    pools: tuple[Pool, ...]
    knobs: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on every batch of the scenario, for sizing buffers."""

    max_rows: int
    max_tokens: int
    max_kv_len: int
    buckets: tuple[Bucket, ...]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step. Tensors are int32, on the device, and keep their addresses within a bucket.

    `rows` is the same batch on the host. Tuples of tensors have one entry a pool.
    """

    rows: tuple[Row, ...]
    bucket: Bucket | None
    max_q_len: int
    max_kv_len: int
    q_indptr: Tensor
    kv_lens: Tensor
    page_tables: tuple[Tensor, ...]
    block_tables: tuple[Tensor, ...]
    slots: tuple[Tensor, ...]
    # Empty, or for each layer id a bool `[tokens, max_kv_len]`: all that each query sees.
    masks: Mapping[int, Tensor] = field(default_factory=dict)


class Adapter(Protocol):
    """May also have `write(layer, k, v)`; without it, pagefuzz appends to the cache."""

    def plan(self, batch: Batch) -> None: ...

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Result: ...


class AdapterFactory(Protocol):
    def __call__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> Adapter: ...


class AdapterMistake(Exception):
    """The adapter does not follow the protocol, so nothing can be said about its kernel."""
