"""Faults that need a deep model."""

from collections import defaultdict
from collections.abc import Hashable

from engine import Engine, Sequence
from kernel import Block

from pagefuzz import Layer


class SlidingFlagsHave64Bits(Engine):
    """One 64-bit word says which layers slide, and the shift that reads it wraps.

    From the 65th layer on, a layer slides if the one 64 before it does. That is wrong when the
    pattern of sliding and full layers does not repeat after 64.
    """

    def window(self, layer: Layer) -> int | None:
        window = self.layers[self.depth[layer.id] % 64].window
        return window and (layer.window or window)


class CachesBoundInNameOrder(Engine):
    """Like layers get their caches in the order of their names, which are padded to two digits.

    With more than 100 layers, "100" sorts before "11", and layers use one another's caches.
    """

    def setup(self) -> None:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for layer in self.layers:
            k, v = self.cache[layer.id]
            alike[layer.pool, k.dtype, k.shape, v.shape].append(layer.id)
        bound = {}
        for ids in alike.values():
            by_name = sorted(ids, key=lambda each: f"{self.depth[each]:02}")
            bound.update(zip(ids, (self.cache[each] for each in by_name), strict=True))
        self.cache = bound


class SplitCountersRunOut(Engine):
    """There are 80 sets of counters for finished splits, cleared once a step and taken in turn.

    A deeper layer finds its set already full, and merges a split decode row after its first split.
    """

    def group_of(self, layer: Layer) -> Hashable:
        return super().group_of(layer), self.depth[layer.id] >= 80

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        blocks = super().split(layer, sequence, splits)
        return blocks[:1] if self.depth[layer.id] >= 80 else blocks
