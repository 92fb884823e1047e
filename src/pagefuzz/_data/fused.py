# mypy: disable-error-code="untyped-decorator"
"""The recipes' hashes and aims again, as Triton kernels. Tests hold the bits equal."""

from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefuzz._data.queries import PLAIN_HEAD, SINGLE_TARGET, TILES, Aims, strength
from pagefuzz._data.rows import offsets
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.tokens import DECOY_PERIOD, Ints, token_ids
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import (
    AIM,
    DECOY_VALUE_SIZE,
    SPIKE_NOISE,
    TABLE_ROWS,
    VALUES,
    Vectors,
    table,
)
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario._geometry import ceil_div

_VECTORS, _CHANNELS, _TARGETS = map(tl.constexpr, (16, 64, 128))
_TABLE_ROWS, _SPIKE_NOISE = map(tl.constexpr, (TABLE_ROWS, SPIKE_NOISE))
_DECOY_PERIOD, _TILE_COUNT = map(tl.constexpr, (DECOY_PERIOD, len(TILES)))
_PLAIN_HEAD, _SINGLE_TARGET = map(tl.constexpr, (PLAIN_HEAD, SINGLE_TARGET))
_LOGS = WeakKeyDictionary[Timeline, tuple[Tensor, list[int]]]()


class FusedVectors(Vectors):
    is_fused = True

    def _lookup(self, stream: int, tokens: Ints | Tensor, heads: int, channels: int) -> Tensor:
        tokens = tokens if isinstance(tokens, Tensor) else upload(tokens, self.device)
        count, own_heads, each = tokens.shape
        out = torch.empty((count, heads, each, channels), dtype=self.dtype, device=self.device)
        is_values, total = stream == VALUES, count * heads * each
        sizes = _value_sizes(self.data.value_scale, self.dtype) if is_values else (1.0, 1.0)
        if total:
            _vectors[(ceil_div(total, _VECTORS.value),)](
                *(out, table(self.data.recipe, channels, self.dtype, self.device), tokens),
                *(int(self.salts.view(np.int64)[stream]), total, heads, own_heads, each, channels),
                *(int(is_values and self.data.values == "spiky"), *sizes),
            )
        return out

    def _own_values(self, tokens: Ints) -> Tensor:
        heads, channels = self.layer.kv_heads, self.layer.value_dim
        return self._lookup(VALUES, tokens[:, None, None], heads, channels).squeeze(2)


def aims(vectors: Vectors, timeline: Timeline, rows: Ints, positions: Ints) -> Aims:
    layer, columns, pool = vectors.layer, timeline.rows, timeline.pool
    kv_len = columns.kv_lens[rows]
    first, last = key_range(layer, positions, kv_len)
    identities = token_ids(columns.requests[rows], kv_len - 1 - positions)
    factors = strength(layer, last - first + 1).astype(np.float32).view(np.int32)
    asked = upload(np.array([identities, rows, first, last, factors]), vectors.device)
    targets = asked.new_empty(len(rows), layer.q_heads, 2)
    weights = asked.new_empty(2, len(rows), layer.q_heads, 1, dtype=torch.float32)
    if timeline not in _LOGS:
        _LOGS[timeline] = _on_device(timeline, vectors.device)
    log, starts = _LOGS[timeline]
    if total := targets.numel():
        _aims[(ceil_div(total, _TARGETS.value),)](
            *(targets, weights, asked, log, *starts, int(vectors.salts.view(np.int64)[AIM])),
            *(total, layer.q_heads, pool.page_size, pool.pages_per_block),
            *(len(timeline.part_sizes), int(timeline.pages[0])),
            *(len(timeline.sorted_keys).bit_length(), int(timeline.scenario.nan_free_pages)),
        )
    return Aims(targets, *weights.unbind())


@cache
def _value_sizes(scale: float, dtype: torch.dtype) -> list[float]:
    """Of a token and of a decoy, as the model's dtype holds them."""
    sizes = torch.tensor([scale, scale * DECOY_VALUE_SIZE], dtype=torch.float64)
    return sizes.to(dtype).tolist()


def _on_device(timeline: Timeline, device: torch.device) -> tuple[Tensor, list[int]]:
    """All that `tokens_at` and `pages_at` read, end to end, and where each later part starts."""
    rows = timeline.rows
    by_row = [rows.kv_lens, rows.q_lens, rows.mask_widths, rows.steps, rows.index_in_step]
    by_row += [timeline.widths[rows.steps], timeline.counts, timeline.first_entry[:-1]]
    parts = [np.array(by_row).T.ravel(), timeline.entries, timeline.fillers]
    parts += [timeline.sorted_keys, timeline.sorted_tokens]
    return upload(np.concatenate(parts), device), offsets([*map(len, parts)])[1:-1].tolist()


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words += 0x9E3779B97F4A7C15
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return words ^ (words >> 31)


@triton.jit
def _hash(salt: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    of_token = _mix((token ^ salt).to(tl.uint64, bitcast=True))
    return (_mix(of_token + head.to(tl.uint64)) >> 1).to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=range(11))
def _vectors(
    out: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    salt: tl.int64,
    total: tl.int32,
    heads: tl.int32,
    own_heads: tl.int32,
    each: tl.int32,
    channels: tl.int32,
    is_spiky: tl.int32,
    size: tl.float32,
    decoy_size: tl.float32,
) -> None:
    index = tl.program_id(0) * _VECTORS + tl.arange(0, _VECTORS)[:, None]
    index = tl.minimum(index, total - 1)
    head = index // each % heads
    token = tl.load(
        tokens + (index // (each * heads) * own_heads + head % own_heads) * each + index % each
    )
    hashes = _hash(salt, token, head)
    magnitudes = factors + (hashes & (_TABLE_ROWS - 1)) * channels
    signs = factors + ((hashes >> 12 & (_TABLE_ROWS - 1)) + _TABLE_ROWS) * channels
    spike, sizes = (hashes >> 24) % channels, tl.where(token < 0, decoy_size, size)
    for start in range(0, channels, _CHANNELS):
        channel = start + tl.arange(0, _CHANNELS)[None, :]
        exists = channel < channels
        values = tl.load(magnitudes + channel, exists).to(tl.float32)
        values *= tl.load(signs + channel, exists).to(tl.float32)
        if is_spiky:
            values = tl.where(channel == spike, 1.0, values * _SPIKE_NOISE)
        tl.store(out + index.to(tl.int64) * channels + channel, values * sizes, exists)


@triton.jit
def _target(
    bits: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    kv_len: tl.tensor,
    q_len: tl.tensor,
    page_size: tl.tensor,
    span: tl.tensor,
) -> tl.tensor:
    kind, side, pick, draw = bits & 15, bits >> 4 & 1, bits >> 5 & 1023, bits >> 16 & (2**32 - 1)
    anywhere = first + draw % (last - first + 1)
    which = pick % (3 + _TILE_COUNT)
    unit = tl.where(which < 2, page_size, tl.where(which == 2, page_size * span, 2 << which))
    unit = tl.where(unit > last, page_size, unit)
    splits, rounding = 2 + pick % 7, tl.where(pick >> 8 == 1, page_size, 1)
    rounding = tl.where(pick >> 8 < 2, rounding, 16 << (pick >> 8))
    split = (kv_len + splits * rounding - 1) // (splits * rounding) * rounding

    seen = tl.where(kind < 2, last, tl.where(kind == 2, first, anywhere))
    seen = tl.where(kind == 3, last - 1 - pick % 3, seen)
    seen = tl.where(kind == 4, kv_len - q_len - side, seen)
    seen = tl.where((kind == 5) | (kind == 6), last // unit * unit - side, seen)
    seen = tl.where(kind == 7, (first // unit + 1) * unit - side, seen)
    seen = tl.where(kind == 8, anywhere // unit * unit - side, seen)
    seen = tl.where(kind == 9, split * (1 + draw % (splits - 1)) - side, seen)
    hidden = tl.where((side > 0) & (first > 0), draw % tl.maximum(first, 1), last + 1 + draw % 64)
    hidden = tl.where(kind == 12, last + 1, hidden)
    hidden = tl.where(kind == 13, tl.where(first > 0, first - 1, kv_len), hidden)
    hidden = tl.where(kind == 14, kv_len + side * (draw % (2 * page_size)), hidden)
    return tl.where(kind < 12, tl.minimum(tl.maximum(seen, first), last), hidden)


@triton.jit(do_not_specialize=range(17))
def _aims(
    targets: tl.tensor,
    weights: tl.tensor,
    asked: tl.tensor,
    log: tl.tensor,
    entries: tl.int64,
    fillers: tl.int64,
    keys: tl.int64,
    written: tl.int64,
    salt: tl.int64,
    total: tl.int32,
    heads: tl.int32,
    page_size: tl.int32,
    span: tl.int32,
    parts: tl.int32,
    first_page: tl.int32,
    halvings: tl.int32,
    has_nan_junk: tl.int32,
) -> None:
    index = tl.minimum(tl.program_id(0) * _TARGETS + tl.arange(0, _TARGETS), total - 1)
    lane, query, count = index % (2 * heads), asked + index // (2 * heads), total // (2 * heads)
    identity, row = tl.load(query), log + 8 * tl.load(query + count)
    first, last, kv_len = tl.load(query + 2 * count), tl.load(query + 3 * count), tl.load(row)
    style = _hash(salt, identity, lane // 2 * 2) >> 56 & 7
    bits = _hash(salt, identity, tl.where(style == _SINGLE_TARGET, lane // 2 * 2, lane))
    position = _target(bits, first, last, kv_len, tl.load(row + 1), page_size, span)
    covered = tl.load(row + 2)
    spread = kv_len - 1 - (bits >> 24) % tl.maximum(covered, 1)
    position = tl.where((covered > 0) & (bits >> 15 & 1 > 0), spread, position)

    place = tl.minimum(position // page_size, tl.load(row + 5) - 1)
    page = tl.load(log + entries + tl.load(row + 7) + place, place < tl.load(row + 6), -1)
    filler = tl.load(log + fillers + (tl.load(row + 4) + place) % (keys - fillers))
    slot = tl.maximum(tl.where(page < 0, filler, page), first_page) * page_size
    slot += position % page_size
    # Bisects for the slot's last write up to this step.
    wanted, at = slot * parts + 2 * tl.load(row + 3) + 1, tl.full((_TARGETS,), -1, tl.int64)
    for halving in range(halvings):
        ahead = at + (1 << (halvings - 1 - halving))
        exists = ahead < written - keys
        at = tl.where(exists & (tl.load(log + keys + ahead, exists) <= wanted), ahead, at)
    was_written = (at >= 0) & (tl.load(log + keys + at) >= slot * parts)
    junk = tl.where(has_nan_junk > 0, (slot * 0 + 1) << 63, -1 - slot % _DECOY_PERIOD)
    tl.store(targets + index, tl.where(was_written, tl.load(log + written + at), junk))

    factor = tl.load(query + 4 * count).to(tl.int32).to(tl.float32, bitcast=True)
    tl.store(weights + index // 2, tl.where(style > _PLAIN_HEAD, factor, 0.0))
    tl.store(weights + (total + index) // 2, tl.where(style == _PLAIN_HEAD, 1.0, 0.0))
