"""Faults that need a model with many layers."""

from collections.abc import Hashable

from engine import Engine, Sequence
from kernel import Block

from pagefuzz import Layer


class SlidingLayersIn64Bits(Engine):
    """Which layers slide is a 64-bit mask, and a shift by more than 63 wraps.

    A sliding layer past the 64th sees its whole context, unless the layer 64 before it slides too.
    """

    def window(self, layer: Layer) -> int | None:
        return layer.window if self.layers[self.depth[layer.id] % 64].window else None


class SplitCountersResetFor80Layers(Engine):
    """Each layer counts its finished splits, and a step resets only the first 80 counters.

    From the second step that splits a decode, deeper layers merge once a row's first split is in.
    """

    def setup(self) -> None:
        self.dirty: set[Hashable] = set()

    def group_of(self, layer: Layer) -> Hashable:
        return super().group_of(layer), self.depth[layer.id] >= 80

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        blocks = super().schedule_decodes(layer, decodes)
        if self.depth[layer.id] < 80 or len(blocks) == len(decodes):
            return blocks
        if self.group_of(layer) in self.dirty:
            return list({block.line: block for block in reversed(blocks)}.values())
        self.dirty.add(self.group_of(layer))
        return blocks


class ScalesSortedByName(Engine):
    """FP8 scales are loaded in the order of the layers' names, whose numbers have two digits.

    Layer 100 sorts before layer 11, so a model that deep gives layers one another's scales.
    """

    def setup(self) -> None:
        layers = [layer for layer in self.layers if layer.cache_dtype]
        named = sorted(layers, key=lambda layer: f"layers.{layer.id:02d}.attn")
        self.sources = {layer.id: source for layer, source in zip(layers, named, strict=True)}

    def scales(self, layer: Layer) -> tuple[float, float]:
        return super().scales(self.sources.get(layer.id, layer))
