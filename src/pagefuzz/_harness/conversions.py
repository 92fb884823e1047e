"""What a write did wrong, if the right token is in its slot but not as the cache should hold it.

`found` and `due` are the slot's K or V, `[kv_heads, dim]`.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from pagefuzz.scenario import Layer

# Unrelated vectors of 8 channels come this close about once in a thousand times.
_SAME_DIRECTION = 0.9


def misconverted(layer: Layer, found: Tensor, due: Tensor) -> str | None:
    if layer.token_scales:
        return _with_token_scales(layer.token_scales, found.float(), due.float())
    if due.itemsize > 1:
        return None
    apart = (found.view(torch.uint8).int() - due.view(torch.uint8).int()).abs()
    in_range = due.float().abs() < torch.finfo(due.dtype).max
    found, due = found.float(), due.float()
    if not in_range.all() and not apart[in_range].any() and not found.isfinite().all():
        return "did not saturate a number past the FP8 range"
    top = float(found.abs().max())
    if 0 < top < due.abs().max() and torch.equal(found, due.clamp(-top, top)):
        return f"clamped its FP8 numbers at {top:g}"
    return "did not round to the nearest FP8 number" if apart.max() == 1 else None


def _with_token_scales(kind: str, found: Tensor, due: Tensor) -> str | None:
    found_top, top = (each.abs().amax(-1, keepdim=True) for each in (found, due))
    if not (cosine_similarity(found, due, eps=0) > _SAME_DIRECTION).all():
        return None
    # A scale that is too large leaves the largest number in place, and moves the grid.
    step = top / 126 if kind == "int8" else due.abs() / 7
    is_near = (found - due).abs() <= step + top * 2**-17
    if torch.equal(found_top, top) and is_near.all():
        return f"did not round to the nearest {kind} number, or took too large a scale"
    return "stored the token with a wrong scale"


def misrotated(layer: Layer, found: Tensor, due: Tensor) -> bool:
    """Quarter turns only move channels and change their signs."""
    sizes = (each.float().abs().sort().values for each in (found, due))
    return bool(layer.rotary) and torch.equal(*sizes)
