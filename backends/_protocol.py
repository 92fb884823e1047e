"""What an adapter is given, and what it must provide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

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


class DoesNotFit(Exception):
    """An engine says that one of its backends cannot run on this machine, so it is skipped."""


class CacheStorage(Protocol):
    """One layer's cache, in any form. Both methods use the cache's dtype, and keep every bit."""

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Puts `k[i]` and `v[i]`, each `[kv_heads, dim]`, in slot `slots[i]` of page `pages[i]`."""

    def read(self) -> tuple[Tensor, Tensor]:
        """K and V of every slot, each `[pages, page_size, kv_heads, dim]`."""


class KVCache(NamedTuple):
    """The default `CacheStorage`: `[pages, page_size, kv_heads, dim]` views that may be strided."""

    k: Tensor
    v: Tensor

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.k.index_put_((pages, slots), k)
        self.v.index_put_((pages, slots), v)

    def read(self) -> tuple[Tensor, Tensor]:
        return self


@dataclass(frozen=True, kw_only=True)
class Model:
    dtype: torch.dtype
    device: torch.device
    layers: tuple[Layer, ...]
    pools: tuple[Pool, ...]
    knobs: Mapping[str, int]
    # For the id of each rotary layer, float32 `[max_kv_len, rotary_dim]`: cosines, then sines.
    cos_sin: Mapping[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on every batch of the scenario, for sizing buffers."""

    max_rows: int
    max_tokens: int
    max_kv_len: int
    buckets: tuple[Bucket, ...]
    # Of the rows' masks, as `Supports.masks` names them.
    mask_kinds: tuple[str, ...] = ()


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
    # For each sparse layer's id, `[tokens, topk]`: the positions that each query sees, and -1.
    selected: Mapping[int, Tensor] = field(default_factory=dict)
    # A graph of `bucket` is about to be captured on this batch, whose rows are all padding.
    is_capture: bool = False
    # Ids of the requests that the batch planned before lacked, and of those that only it had.
    # One that sits out a step leaves, and arrives again.
    arrived: tuple[int, ...] = ()
    left: tuple[int, ...] = ()


class Adapter(Protocol):
    """May also have `write(layer, k, v)`; without it, pagefuzz appends to the cache.

    With a static or class method `allocate_caches(model)`, it owns its caches. That returns a
    `CacheStorage` for the id of each layer that has KV heads and shares no other's cache.
    """

    def plan(self, batch: Batch) -> None: ...

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Result: ...


class AdapterFactory(Protocol):
    def __call__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> Adapter: ...


class AdapterMistake(Exception):
    """The adapter does not follow the protocol, so nothing can be said about its kernel."""
