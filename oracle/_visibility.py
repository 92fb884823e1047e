"""Which keys a query sees. Positions are integer tensors or NumPy arrays that broadcast.

Repro scripts are cut from these functions, so each feature is one `if`.
"""

from typing import Any, TypeVar

from numpy.typing import NDArray
from torch import Tensor

from pagefuzz.scenario import Layer

Positions = TypeVar("Positions", Tensor, NDArray[Any])


def key_range(layer: Layer, q: Positions, kv_len: Positions | int) -> tuple[Positions, Positions]:
    """The first and the last key that the query at `q` sees. Neither falls as `q` rises."""
    first, last = 0 * q, 0 * q + kv_len - 1
    if layer.causal:
        last = q
    if layer.window_right is not None:
        last = last.clip(max=q + layer.window_right)
    if layer.window:
        first = first.clip(min=q + 1 - layer.window)
    if layer.chunk:
        start = q // layer.chunk * layer.chunk
        first, last = first.clip(min=start), last.clip(max=start + layer.chunk - 1)
    return first, last


def visible(layer: Layer, q: Positions, k: Positions, kv_len: Positions | int) -> Positions:
    """Whether the query at `q` sees the key at `k`. A mask or a selection replaces this rule."""
    first, last = key_range(layer, q, kv_len)
    return (first <= k) & (k <= last)
