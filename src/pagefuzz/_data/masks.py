"""What each query of a step sees, once its row's mask and its layer's window are combined."""

import numpy as np
from numpy.typing import NDArray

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
    visible = np.ones((row.q_len, row.kv_len), dtype=np.bool_)
    if row.mask:
        lines = np.frombuffer("".join(row.mask).encode(), np.uint8).reshape(row.q_len, -1)
        visible[:, -lines.shape[1] :] = lines == ord("1")
        # A new token follows the earlier ones that it sees: in a tree, this is its depth.
        positions[context:] = context + np.tril(visible[:, context:], -1).sum(1)
    elif layer.causal:
        visible[:, context:] = np.tri(row.q_len, dtype=np.bool_)
    if layer.window:
        visible &= positions > positions[context:, None] - layer.window
    return visible
