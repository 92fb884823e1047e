"""Recipe 1's selections for sparse layers. Changing a number here changes what fixtures mean.

An indexer's choice is arbitrary, so any will do. Each query takes every a-th position, modulo the
number that it may see, and lists them in another such order. With a prime, neither repeats.
"""

import numpy as np
from numpy.typing import NDArray

from pagefuzz._data.rows import Rows
from pagefuzz._data.tokens import Ints, token_ids
from pagefuzz._data.vectors import mix
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer

# Above any context, and so coprime with its length. With 1, positions or entries are in a run.
_STRIDES = np.array([1, 1_048_583, 1_299_709, 15_485_863])


def selected(layer: Layer, requests: Ints, positions: Ints, kv_lens: Ints) -> NDArray[np.int32]:
    """`[queries, topk]`: the positions that each query sees, and -1 for none."""
    assert layer.topk
    width, entries = layer.topk, np.arange(layer.topk)
    identities = token_ids(requests, positions).view(np.uint64)
    bits = (mix(mix(identities) + np.uint64(layer.id)) >> np.uint64(1)).view(np.int64)[:, None]
    keys, draw = key_range(layer, positions, kv_lens)[1][:, None] + 1, bits >> 16
    # Most queries fill their list, as far as their context allows.
    count = np.minimum(keys, width)
    count = np.where(bits & 7, count, 1 + draw % count)
    first = np.where(bits >> 3 & 1, positions[:, None] + 1 - count, draw >> 20)
    first = np.where(bits >> 4 & 3, first, 0) % keys
    order = _STRIDES[bits >> 6 & 3]
    ranks = (entries * order + (order > 1) * (draw >> 10)) % width
    chosen = (first + ranks * _STRIDES[bits >> 8 & 3]) % keys
    return np.where(ranks < count, chosen, -1).astype(np.int32)


def selected_by(rows: Rows, layer: Layer, tokens: slice) -> NDArray[np.int32]:
    """For a history's tokens. Padding selects nothing."""
    of_token, positions = rows.of_token[tokens], rows.positions[tokens]
    lists, is_live = np.full((len(of_token), layer.topk or 0), -1, np.int32), of_token >= 0
    live = of_token[is_live]
    lists[is_live] = selected(layer, rows.requests[live], positions[is_live], rows.kv_lens[live])
    return lists
