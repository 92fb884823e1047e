"""Faults that need a deep model."""

from collections.abc import Hashable

from engine import Engine, Sequence
from kernel import Block

from pagefuzz import Layer


class LayerBitmask(Engine):
    """Which layers slide is kept in a 32-bit mask, and the shift that tests it wraps."""

    def window(self, layer: Layer) -> int | None:
        return layer.window if self.layers[self.depth[layer.id] % 32].window else None


class ScaleTable(Engine):
    """The table of FP8 scales has 64 entries, and deeper layers are given the last."""

    def scales(self, layer: Layer) -> tuple[float, float]:
        entry = self.layers[min(self.depth[layer.id], 63)]
        return super().scales(entry if layer.cache_dtype else layer)


class LayerCounters(Engine):
    """Each layer takes a counter a decode row from 4,096, and rows left without one do not run."""

    def group_of(self, layer: Layer) -> Hashable:
        return layer.id

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        left = 4096 - self.depth[layer.id] * len(decodes)
        return super().schedule_decodes(layer, decodes[:left]) if left > 0 else []
