"""The recipes' keys and values. Changing a number here changes what stored fixtures mean.

A vector is one row of a magnitude table times one row of a sign table, picked by an integer hash
of (seed, layer, token, head). Every entry is exact in the model's dtype, so no device rounds it.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz._data.tokens import NAN, Ints
from pagefuzz._data.upload import upload
from pagefuzz.oracle._quantization import quantized, widened, with_token_scales
from pagefuzz.scenario import Data, Layer
from pagefuzz.scenario._geometry import cache_owner, cache_scales, ceil_div, scales_by_head
from pagefuzz.scenario._types import EVEN_QUERIES

Hashes: TypeAlias = NDArray[np.uint64]

TABLE_ROWS, _TABLE_CHANNELS = 2048, 256
KEYS, VALUES, QUERIES, AIM = range(4)
DECOY_VALUE_SIZE = 4.0
SPIKE_NOISE = 2.0**-10
_GAMMA, _LAST_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(31)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


def mix(words: Hashes) -> Hashes:
    """The SplitMix64 finaliser."""
    words = words + _GAMMA
    for shift, factor in _ROUNDS:
        words ^= words >> shift
        words *= factor
    words ^= words >> _LAST_SHIFT
    return words


@cache
def _random_bits(channels: int) -> NDArray[np.int32]:
    cells = np.add.outer(np.arange(TABLE_ROWS) << 16, np.arange(channels))
    return (mix(cells.astype(np.uint64)) >> np.uint64(1)).astype(np.int32)


@cache
def _widest_tables(channels: int) -> Tensor:
    """Magnitudes and signs. Narrower tables are the first channels of these."""
    bits = _random_bits(channels)
    # Magnitudes near 1 give every key about the same norm, so any of them can be aimed at.
    magnitudes = (32 + (bits & 63)) / 64 * (1 - (bits >> 6 & 2))
    signs = 1 - (bits >> 8 & 2)
    return torch.from_numpy(np.array([magnitudes, signs], dtype=np.float32))


@cache
def _widest_on(recipe: int, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    tables = _widest_tables(channels)
    if recipe == 2:
        # Recipe 1's are exact in bfloat16, which hides a detour through a narrower dtype.
        tables, low_bits = tables.clone(), _random_bits(channels) >> 16 & 0xFFFF
        tables[0].view(torch.int32).bitwise_or_(torch.from_numpy(low_bits))
    return tables.to(dtype).to(device)


@lru_cache(maxsize=32)
def table(recipe: int, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The rows of magnitudes, and then those of signs."""
    widest = ceil_div(channels, _TABLE_CHANNELS) * _TABLE_CHANNELS
    return _widest_on(recipe, widest, dtype, device)[..., :channels].flatten(0, 1).contiguous()


def warm_up() -> None:
    """Called before workers fork, so that each inherits the common tables."""
    _widest_tables(_TABLE_CHANNELS)


class Vectors:
    """The keys and values of one layer, for any token."""

    is_fused = False

    def __init__(
        self,
        data: Data,
        layer: Layer,
        dtype: torch.dtype,
        device: torch.device,
        owner: Layer | None = None,
    ) -> None:
        """`owner` is the layer whose cache this one reads."""
        self.data, self.layer, self.dtype, self.device = data, layer, dtype, device
        self.cache_dtype: torch.dtype = getattr(torch, layer.cache_dtype or "", dtype)
        # Of K and of V: a number, or `[kv_heads, 1]`.
        self.scales: Sequence[float | Tensor] = cache_scales(layer)
        if layer.head_scales:
            pairs = np.array(scales_by_head(layer), dtype=np.float32)
            self.scales = upload(pairs, device).split_with_sizes([1, 1], 1)
        of_stream = [cache_owner(layer), cache_owner(layer), layer.id, layer.id]
        seeds = [data.seed << 24 | id << 2 | stream for stream, id in enumerate(of_stream)]
        self.salts = mix(np.array(seeds, dtype=np.uint64))
        # Channel 0 shifts every logit alike. The product is split so that fp16 holds both halves.
        self.anchor = 0.0
        if data.logit_shift:
            exponent = math.frexp(abs(data.logit_shift) / (owner or layer).scale)[1] // 2
            self.anchor = 2.0 ** min(14, max(0, exponent))

    def pair(self, tokens: Ints) -> tuple[Tensor, Tensor]:
        """Keys `[tokens, kv_heads, head_dim]` and values `[tokens, kv_heads, value_dim]`."""
        layer = self.layer
        keys = self.keys(tokens[:, None, None]).squeeze(2)
        if not layer.latent or self.data.queries in EVEN_QUERIES:
            values = self._as_cached(self._own_values(tokens), self.scales[1])
            if layer.latent:
                # No query aims at these keys, so they can be the values that the data asks for.
                keys[..., 1 : layer.value_dim] = values[..., 1:]
                if layer.token_scales:
                    # Channel 0 is the key's own, and shares a scale with them.
                    keys = with_token_scales(keys, layer.token_scales)
        if layer.latent:
            values = keys[..., : layer.value_dim]
        if (is_nan := tokens == NAN).any():
            where = upload(np.flatnonzero(is_nan), self.device)
            for half in (keys, values):
                half.index_fill_(0, where, torch.nan)
        return keys, values

    def keys(self, tokens: Ints | Tensor) -> Tensor:
        """`[n, kv_heads, m, head_dim]`, for `[n, kv_heads, m]` tokens or `[n, 1, m]`."""
        keys = self._lookup(KEYS, tokens, self.layer.kv_heads, self.layer.head_dim)
        if self.data.queries == "comb":
            keys.sign_()
        if self.anchor:
            keys[..., 0] = self.anchor
        # A comb and a shift need all keys to be of one size.
        is_even = self.data.queries == "comb" or bool(self.anchor)
        scale = self.scales[0]
        scale = scale[:, None] if isinstance(scale, Tensor) else scale
        return self._as_cached(keys, scale, spread=not is_even)

    def stored(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values as the cache holds them."""
        dtype = self.cache_dtype
        return quantized(k, dtype, self.scales[0]), quantized(v, dtype, self.scales[1])

    def _as_cached(self, vectors: Tensor, scale: float | Tensor, spread: bool = True) -> Tensor:
        """Moves them to where 8 bits hold them, so that no cache write meets a tie in rounding."""
        if self.layer.token_scales:
            return with_token_scales(vectors, self.layer.token_scales, spread)
        if not self.layer.cache_dtype:
            return vectors
        stored = quantized(vectors, self.cache_dtype, scale)
        return widened(stored).float().mul_(scale).to(self.dtype)

    def _own_values(self, tokens: Ints) -> Tensor:
        """Decoys are larger, so that reading one shows clearly."""
        channels = self.layer.value_dim
        hashes = self._hash(VALUES, tokens[:, None], np.arange(self.layer.kv_heads))
        values = self._picked(hashes, channels)
        if self.data.values == "spiky":
            # With flat weights, each output channel then counts the tokens that were seen.
            spikes = upload((hashes[..., None] >> 24) % channels, self.device)
            values.mul_(SPIKE_NOISE).scatter_(-1, spikes, 1.0)
        if self.data.value_scale != 1 or (tokens < 0).any():
            sizes = np.where(tokens < 0, DECOY_VALUE_SIZE, 1.0) * self.data.value_scale
            values *= upload(sizes[:, None, None], self.device).to(self.dtype)
        return values

    def plain_queries(self, tokens: Ints) -> Tensor:
        heads, channels = self.layer.q_heads, self.layer.head_dim
        return self._lookup(QUERIES, tokens[:, None, None], heads, channels).squeeze(2)

    def aim_hashes(self, identities: Ints) -> Ints:
        """Random bits for (identity, query head, one of two targets)."""
        lanes = np.arange(2 * self.layer.q_heads).reshape(-1, 2)
        return self._hash(AIM, identities[:, None, None], lanes)

    def _hash(self, stream: int, tokens: Ints, heads: Ints) -> Ints:
        of_tokens = mix(tokens.view(np.uint64) ^ self.salts[stream])
        hashes = mix(of_tokens + heads.view(np.uint64))
        hashes >>= np.uint64(1)
        return hashes.view(np.int64)

    def _lookup(self, stream: int, tokens: Ints | Tensor, heads: int, channels: int) -> Tensor:
        hashes = self._hash(stream, np.asarray(tokens), np.arange(heads)[:, None])
        return self._picked(hashes, channels)

    def _picked(self, hashes: Ints, channels: int) -> Tensor:
        low = hashes.astype(np.int32).ravel()
        rows = np.array([low, low >> 12]) & TABLE_ROWS - 1
        rows[1] += TABLE_ROWS
        factors = table(self.data.recipe, channels, self.dtype, self.device).index_select(
            0, upload(rows.ravel(), self.device)
        )
        return torch.mul(*factors.view(2, *hashes.shape, channels))
