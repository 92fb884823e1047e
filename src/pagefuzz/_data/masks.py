"""What each query of a step sees, once its row's mask and its layer's rule are combined."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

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


def row_mask(row: Row, layer: Layer) -> NDArray[np.bool_]:
    """`[q_len, kv_len]`"""
    context, positions = row.kv_len - row.q_len, np.arange(row.kv_len)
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
