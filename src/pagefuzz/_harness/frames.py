"""Where a step's tensors live: two flat buffers, with canaries between the tensors.

One copy refreshes a whole step in place, and one comparison shows what the backend changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import cached_layers, ceil_div

# Finite, since memory that a row does not own is; and a valid page id, length and offset.
FLOAT_CANARY = 777.0
INT_CANARY = 1
# A NaN in fp16 and bf16 that no arithmetic produces, so an unwritten output is told from a leak.
UNWRITTEN_BITS = 0x7FD5
_ALIGNMENT = 128
_GUARD = 512


def aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


class Shape(NamedTuple):
    rows: int
    tokens: int
    table_widths: tuple[int, ...]
    mask_width: int = 0

    @staticmethod
    def covering(shapes: Sequence["Shape"]) -> "Shape":
        rows, tokens, widths, mask_widths = zip(*shapes, strict=True)
        widest = tuple(map(max, zip(*widths, strict=True)))
        return Shape(max(rows), max(tokens), widest, max(mask_widths))


class LayerTensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor


@dataclass(frozen=True)
class Frame:
    """A step's tensors, as views of `ints` and `floats`."""

    ints: Tensor
    floats: Tensor
    metadata: dict[str, Tensor]
    layers: dict[int, LayerTensors]


class FrameLayout:
    """Offsets for steps up to `capacity`. Smaller steps are prefixes at the same addresses."""

    def __init__(self, scenario: Scenario, capacity: Shape) -> None:
        self.scenario = scenario
        self._int_offsets, self._int_size = _offsets(self._int_shapes(capacity))
        self._float_offsets, self._float_size = _offsets(self._float_shapes(capacity))

    def allocate(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        return (
            torch.full((self._int_size,), INT_CANARY, dtype=torch.int32, device=device),
            torch.full((self._float_size,), FLOAT_CANARY, dtype=dtype, device=device),
        )

    def frame(self, ints: Tensor, floats: Tensor, shape: Shape) -> Frame:
        parts = _views(floats, self._float_shapes(shape), self._float_offsets)
        layers = {}
        for layer in cached_layers(self.scenario):
            heads = [
                (layer.q_heads, layer.head_dim),
                (layer.kv_heads, layer.head_dim),
                (layer.kv_heads, layer.value_dim),
                (layer.q_heads, layer.value_dim),
            ]
            if self.scenario.fused_qkv:
                flat = parts[f"qkv{layer.id}"].split([count * dim for count, dim in heads[:3]], 1)
            else:
                flat = [parts[f"{name}{layer.id}"] for name in "qkv"]
            tensors = zip([*flat, parts[f"out{layer.id}"]], heads, strict=True)
            layers[layer.id] = LayerTensors(*(t.view(shape.tokens, *last) for t, last in tensors))
        return Frame(ints, floats, self.metadata(ints, shape), layers)

    def metadata(self, ints: Tensor, shape: Shape) -> dict[str, Tensor]:
        views = _views(ints, self._int_shapes(shape), self._int_offsets)
        for name in [name for name in views if name.startswith("masks")]:
            flags = views[name].view(torch.bool)[: shape.tokens * shape.mask_width]
            views[name] = flags.view(shape.tokens, shape.mask_width)
        return views

    def _int_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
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
        end = aligned(end + torch.Size(shape).numel()) + _GUARD
    return offsets, end


def _views(
    buffer: Tensor, shapes: dict[str, tuple[int, ...]], offsets: dict[str, int]
) -> dict[str, Tensor]:
    return {
        name: buffer.as_strided(shape, (*shape[1:], 1), offsets[name])
        for name, shape in shapes.items()
    }
