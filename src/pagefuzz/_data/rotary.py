"""Recipe 1's rotary tables. Changing a number here changes what stored fixtures mean.

Every angle is a whole number of quarter turns, so no kernel rounds a rotation. A backend is given
queries and keys that are turned back, and its cache and its answers are judged as any other's.
"""

from typing import Any

import torch
from torch import Tensor

_PRIME = 2**31 - 1
# A table for each of 128 layers would take as much memory as their caches.
_BASES = 5


def table_key(layer: Any) -> tuple[int, int]:
    """How many channels turn, and by which set of angles. Local layers often have their own."""
    return int(layer.head_dim // (4 if layer.rotary == "partial" else 2) * 2), layer.id % _BASES


def cos_sin(layer: Any, positions: Tensor) -> Tensor:
    """`[positions, dim]`: each pair's cosine, then each pair's sine."""
    dim, base = table_key(layer)
    pairs = torch.arange(dim // 2, device=positions.device)
    bits = positions[:, None] * (104_729 + 611_953 * base + 7919 * pairs) % _PRIME
    turns = bits * bits % _PRIME * (bits + pairs) % _PRIME % 4
    return torch.cat([(1 - turns) * (1 - turns % 2), (2 - turns) * (turns % 2)], 1).float()


def turned_back(layer: Any, vectors: Tensor, positions: Tensor) -> Tensor:
    """What the layer's rotation turns into these `[tokens, heads, head_dim]`."""
    dim, _ = table_key(layer)
    cos, sin = cos_sin(layer, positions)[:, None].to(vectors.dtype).tensor_split(2, -1)
    first, second = slice(dim // 2), slice(dim // 2, dim)
    if layer.rotary == "interleaved":
        first, second = slice(0, dim, 2), slice(1, dim, 2)
    x, y, turned = vectors[..., first], vectors[..., second], vectors.clone()
    turned[..., first], turned[..., second] = x * cos + y * sin, y * cos - x * sin
    return turned
