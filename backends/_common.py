"""Conversions that the adapters of several libraries need."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from pagefuzz import Layer, Model
from pagefuzz.scenario import Bucket
from pagefuzz.scenario._geometry import scales_by_head


def attention_layers(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.kv_heads]


def host_ints(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def offsets(lengths: Iterable[int]) -> Tensor:
    return host_ints(accumulate(lengths, initial=0))


def window_left(layer: Layer) -> int:
    """Keys to the left of the query, or -1 for no window."""
    return layer.window - 1 if layer.window else -1


def window_size(layer: Layer) -> tuple[int, int]:
    """As FlashAttention takes it."""
    return window_left(layer), -1 if layer.window_right is None else layer.window_right


def head_scales(model: Model) -> dict[int, Tensor]:
    """By the id of each FP8 layer, float32 `[2, kv_heads]`: the scales of K and of V."""
    return {
        layer.id: torch.tensor(scales_by_head(layer), device=model.device).T.contiguous()
        for layer in attention_layers(model)
        if layer.cache_dtype
    }


def to_fp8(tokens: Tensor, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    """For a library whose append takes tokens that are already in the cache's dtype."""
    largest = torch.finfo(dtype).max
    return (tokens.float() / scale).clamp_(-largest, largest).to(dtype)


def per_head(
    model: Model, field: Literal["sinks", "alibi"], dtype: torch.dtype = torch.float32
) -> dict[int, Tensor]:
    """By layer id, for the layers that have it."""
    return {
        layer.id: torch.tensor(values, dtype=dtype, device=model.device)
        for layer in attention_layers(model)
        if (values := getattr(layer, field))
    }


class GraphBuffers:
    """Uploads metadata. For a CUDA graph it goes to a static buffer, whose address is captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: dict[object, Tensor] = {}

    def upload(
        self, name: object, bucket: Bucket | None, values: Tensor, capacity: int = 0
    ) -> Tensor:
        """Give a `capacity` if the length of `values` can change between replays."""
        if not bucket:
            return values.to(self.device, non_blocking=True)
        if (name, bucket) not in self.buffers:
            shape = (capacity or len(values), *values.shape[1:])
            self.buffers[name, bucket] = values.new_zeros(shape, device=self.device)
        self.buffers[name, bucket][: len(values)].copy_(values, non_blocking=True)
        return self.buffers[name, bucket]
