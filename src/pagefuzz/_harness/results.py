"""Takes what `attend` returned, and names the mistake if it is not what the protocol asks for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pagefuzz.backends._protocol import AdapterMistake
from pagefuzz.scenario import Layer


def accept_result(result: object, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Copies of the output, unless that is `out`, and of the LSE. The next call may reuse both."""
    if result is None:
        return None, None
    answer, lse = (
        result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    )
    answer = checked("out", answer, out, "[tokens, q_heads, dim]", out.shape, (out.dtype,))
    is_out = answer.data_ptr() == out.data_ptr() and answer.is_contiguous()
    if lse is not None:
        wide = (torch.float32, torch.float64)
        lse = checked("lse", lse, out, "[tokens, q_heads]", out.shape[:2], wide).clone()
    return None if is_out else answer.clone(memory_format=torch.contiguous_format), lse


def accept_stages(
    results: Any, layer: Layer, q: Tensor, max_kv_len: int
) -> Iterator[tuple[tuple[int, str], Tensor]]:
    """What an indexer's stages returned. Logits may have spare columns."""
    for stage, value in results.items():
        axes, width, dtypes = "[tokens, k]", layer.topk or 0, (torch.int32, torch.int64)
        if stage == "logits":
            axes, width, dtypes = (
                "[tokens, max_kv_len]",
                max_kv_len,
                (torch.float32, torch.bfloat16),
            )
            value = value[:, :width] if isinstance(value, Tensor) and value.ndim == 2 else value
        value = checked(f"what `{stage}` gave", value, q, axes, torch.Size([len(q), width]), dtypes)
        yield (layer.id, stage), value.float() if stage == "logits" else value.long()


def checked(
    name: str,
    value: object,
    out: Tensor,
    axes: str,
    shape: torch.Size,
    dtypes: tuple[torch.dtype, ...],
) -> Tensor:
    if not isinstance(value, Tensor):
        advice = "; return out, or (out, lse)" * (name in ("out", "lse"))
        raise AdapterMistake(f"{name} is a {type(value).__name__}, not a tensor{advice}")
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
