"""What each query of a step sees, once its row's mask and its layer's rule are combined."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pagefuzz._data.selections import selected
from pagefuzz._data.tokens import Ints
from pagefuzz.oracle._visibility import visible
from pagefuzz.scenario import Layer, Row, Step
from pagefuzz.scenario._geometry import buffer_tokens


def step_mask(step: Step, layer: Layer, width: int) -> NDArray[np.bool_]:
    """`[tokens, width]`. Padding tokens, and keys past a row's end, are all False."""
    mask, token = np.zeros((buffer_tokens(step), width), dtype=np.bool_), 0
    for row in step.rows:
        if row.kv_len and row.q_len:
            mask[token : token + row.q_len, : row.kv_len] = row_mask(row, layer)
        token += row.q_len
    return mask


def selection_mask(row: Row, layer: Layer, positions: Ints) -> NDArray[np.bool_]:
    """`[positions, kv_len]`"""
    requests, kv_lens = (np.full_like(positions, each or 0) for each in (row.request, row.kv_len))
    # The spare column takes the entries of -1.
    mask = np.zeros((len(positions), row.kv_len + 1), dtype=np.bool_)
    np.put_along_axis(mask, selected(layer, requests, positions, kv_lens), True, 1)
    return mask[:, :-1]


def row_mask(row: Row, layer: Layer) -> NDArray[np.bool_]:
    """`[q_len, kv_len]`"""
    context, positions = row.kv_len - row.q_len, np.arange(row.kv_len)
    if layer.topk:
        return selection_mask(row, layer, positions[context:])
    if not row.mask:
        return visible(layer, positions[context:, None], positions, row.kv_len)
    mask = np.ones((row.q_len, row.kv_len), dtype=np.bool_)
    lines = np.frombuffer("".join(row.mask).encode(), np.uint8).reshape(row.q_len, -1)
    mask[:, -lines.shape[1] :] = lines == ord("1")
    # A new token follows the earlier ones that it sees: in a tree, this is its depth.
    positions[context:] = context + np.tril(mask[:, context:], -1).sum(1)
    # The row's mask stands in for the causal rule only.
    layer = replace(layer, causal=False)
    mask &= visible(layer, positions[context:, None], positions, row.kv_len)
    return mask
