"""Takes what `attend` returned, and names the mistake if it is not what the protocol asks for."""

import torch
from torch import Tensor

from pagefuzz.backends._protocol import AdapterMistake


def accept_result(result: object, out: Tensor) -> Tensor | None:
    """Leaves the output in `out`, and returns a copy of the LSE if there is one."""
    if result is None:
        return None
    answer, lse = (
        result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    )
    answer = _checked("out", answer, out, "[tokens, q_heads, dim]", out.shape, (out.dtype,))
    if answer is not out:
        out.copy_(answer)
    if lse is None:
        return None
    wide = (torch.float32, torch.float64)
    return _checked("lse", lse, out, "[tokens, q_heads]", out.shape[:2], wide).clone()


def _checked(
    name: str,
    value: object,
    out: Tensor,
    axes: str,
    shape: torch.Size,
    dtypes: tuple[torch.dtype, ...],
) -> Tensor:
    if not isinstance(value, Tensor):
        raise AdapterMistake(
            f"{name} is a {type(value).__name__}, not a tensor; return out, or (out, lse)"
        )
    if value.shape != shape:
        swapped = value.ndim > 1 and value.transpose(0, 1).shape == shape
        raise AdapterMistake(
            f"{name} has shape {list(value.shape)}, not {axes} = {list(shape)}"
            + ("; its first two axes look swapped" if swapped else "")
        )
    if value.dtype not in dtypes:
        raise AdapterMistake(f"{name} has dtype {value.dtype}, not {dtypes[0]}")
    if value.device != out.device:
        raise AdapterMistake(f"{name} is on {value.device}, but the inputs are on {out.device}")
    return value
