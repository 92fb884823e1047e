"""Where a step's tensors live: one flat buffer, with canaries between the tensors.

A few copies refresh a whole step in place, and one comparison shows what the backend changed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._harness.buffers import FLOAT_CANARY, INT_CANARY, UNWRITTEN_BITS, aligned, carve
from pagefuzz.scenario import Layer, Scenario
from pagefuzz.scenario._geometry import cached_layers, ceil_div

_GUARD = 512
_REALS = ("weights", "logits")


class Shape(NamedTuple):
    rows: int
    tokens: int
    table_widths: tuple[int, ...]
    mask_width: int = 0
    logit_width: int = 0

    @staticmethod
    def covering(shapes: Sequence["Shape"]) -> "Shape":
        rows, tokens, widths, *others = zip(*shapes, strict=True)
        widest = tuple(map(max, zip(*widths, strict=True)))
        return Shape(max(rows), max(tokens), widest, *map(max, others))


class LayerTensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor


@dataclass(frozen=True)
class Frame:
    """A step's tensors, as views of `memory`, which holds `ints` and then `floats`."""

    layout: "FrameLayout"
    shape: Shape
    memory: Tensor

    @staticmethod
    def empty(layout: "FrameLayout", shape: Shape, device: torch.device) -> "Frame":
        words = layout.int_size // 2 + layout.float_size * layout.dtype.itemsize // 8
        return Frame(layout, shape, torch.empty(words, dtype=torch.int64, device=device))

    @cached_property
    def ints(self) -> Tensor:
        return carve(self.memory, 0, self.layout.int_size, torch.int32)

    @cached_property
    def floats(self) -> Tensor:
        layout = self.layout
        return carve(self.memory, 4 * layout.int_size, layout.float_size, layout.dtype)

    @cached_property
    def metadata(self) -> dict[str, Tensor]:
        sizes = self.layout.int_shapes(self.shape).items()
        return {name: self.layout.view(self.ints, self.shape, name, size) for name, size in sizes}

    @cached_property
    def layers(self) -> dict[int, LayerTensors]:
        return {
            layer: LayerTensors(*(self._view(*place) for place in places))
            for layer, places in self.layout.places.items()
        }

    def fill(self, ints: Tensor, qkv: list[Tensor]) -> None:
        inputs = [each for tensors in self.layers.values() for each in tensors[:3]]
        self.ints.copy_(ints)
        self.floats.fill_(FLOAT_CANARY)
        torch._foreach_copy_(inputs, qkv)
        torch._foreach_copy_(self._outs, self._blanks)

    def take_outs(self, copies: list[Tensor]) -> None:
        """Leaves each `out` as it was given, so that any other change shows."""
        torch._foreach_copy_([each.view(torch.int16) for each in copies], self._outs)
        torch._foreach_copy_(self._outs, self._blanks)

    @cached_property
    def _outs(self) -> list[Tensor]:
        """As integers: on CUDA, `_foreach_copy_` goes through float32, which drops a NaN's bits."""
        return [tensors.out.view(torch.int16) for tensors in self.layers.values()]

    @cached_property
    def _blanks(self) -> list[Tensor]:
        most = max(out.numel() for out in self._outs)
        blank = self._outs[0].new_full((most,), UNWRITTEN_BITS)
        return [blank.as_strided(out.shape, out.stride()) for out in self._outs]

    def _view(self, heads: int, dim: int, token_stride: int, offset: int) -> Tensor:
        shape = (self.shape.tokens, heads, dim)
        return self.floats.as_strided(shape, (token_stride, dim, 1), offset)


class FrameLayout:
    """Offsets for steps up to `capacity`. Smaller steps are prefixes at the same addresses."""

    def __init__(self, scenario: Scenario, capacity: Shape) -> None:
        self.scenario = scenario
        self.dtype: torch.dtype = getattr(torch, scenario.dtype)
        self.int_offsets, self.int_size = _offsets(self.int_shapes(capacity))
        offsets, self.float_size = _offsets(self._float_shapes(capacity))
        self.places = {each.id: self._places(each, offsets) for each in cached_layers(scenario)}

    def packed(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """The buffer of a frame whose metadata has these values."""
        ints = np.full(self.int_size, INT_CANARY, dtype=np.int32)
        for name, value in values.items():
            flat, rest = value.ravel(), ints[self.int_offsets[name] :]
            (rest if flat.dtype.kind == "i" else rest.view(flat.dtype))[: len(flat)] = flat
        return ints

    def view(self, ints: Tensor, shape: Shape, name: str, size: tuple[int, ...]) -> Tensor:
        """One tensor of the metadata in such a buffer."""
        view = ints.as_strided(size, (*size[1:], 1), ints.storage_offset() + self.int_offsets[name])
        if name.startswith("masks"):
            tokens, width = shape.tokens, shape.mask_width
            return view.view(torch.bool)[: tokens * width].view(tokens, width)
        return view.view(torch.float32) if name.startswith(_REALS) else view

    def _places(self, layer: Layer, offsets: dict[str, int]) -> list[tuple[int, int, int, int]]:
        """(heads, dim, token stride, offset) of q, k, v and out."""
        heads = [
            (layer.q_heads, layer.head_dim),
            (layer.kv_heads, layer.head_dim),
            (layer.kv_heads, layer.value_dim),
            (layer.q_heads, layer.value_dim),
        ]
        widths = [count * dim for count, dim in heads]
        if self.scenario.fused_qkv:
            starts = list(accumulate(widths[:2], initial=offsets[f"qkv{layer.id}"]))
            widths[:3] = [sum(widths[:3])] * 3
        else:
            starts = [offsets[f"{name}{layer.id}"] for name in "qkv"]
        starts.append(offsets[f"out{layer.id}"])
        return [
            (*each, width, start) for each, width, start in zip(heads, widths, starts, strict=True)
        ]

    def int_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "q_indptr": (shape.rows + 1,),
            "kv_lens": (shape.rows,),
        }
        for index, width in enumerate(shape.table_widths):
            span = self.scenario.pools[index].pages_per_block
            shapes[f"page_tables[{index}]"] = (shape.rows, width)
            shapes[f"block_tables[{index}]"] = (shape.rows, width // span)
            shapes[f"slots[{index}]"] = (shape.tokens,)
        for layer in cached_layers(self.scenario) if shape.mask_width else ():
            shapes[f"masks[{layer.id}]"] = (ceil_div(shape.tokens * shape.mask_width, 4),)
        for layer in (each for each in cached_layers(self.scenario) if each.topk):
            shapes[f"selected[{layer.id}]"] = (shape.tokens, layer.topk or 0)
            if layer.indexer:
                shapes["token_rows"] = shapes["lengths"] = (shape.tokens,)
                shapes[f"weights[{layer.id}]"] = (shape.tokens, layer.q_heads)
                shapes[f"logits[{layer.id}]"] = (shape.tokens, shape.logit_width)
        return shapes

    def _float_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        widths: dict[str, int] = {}
        for layer in cached_layers(self.scenario):
            qkv = {
                "q": layer.q_heads * layer.head_dim,
                "k": layer.kv_heads * layer.head_dim,
                "v": layer.kv_heads * layer.value_dim,
            }
            parts = {"qkv": sum(qkv.values())} if self.scenario.fused_qkv else qkv
            parts["out"] = layer.q_heads * layer.value_dim
            widths |= {f"{name}{layer.id}": width for name, width in parts.items()}
        return {name: (shape.tokens, width) for name, width in widths.items()}


def _offsets(shapes: dict[str, tuple[int, ...]]) -> tuple[dict[str, int], int]:
    offsets, end = {}, _GUARD
    for name, shape in shapes.items():
        offsets[name] = end
        end = aligned(end + math.prod(shape)) + _GUARD
    return offsets, end
