"""Faults that need a deep model."""

from collections import Counter

import torch
from engine import Engine
from torch import Tensor

from pagefuzz import Batch, Layer


class WindowFlagsIn32Bits(Engine):
    """Which layers slide is kept in a 32-bit mask, and the shift that reads it wraps.

    Shows in a sliding layer past the 32nd whose bit belongs to a full layer, as when five sliding
    layers alternate with a full one, once a context outgrows the window.
    """

    def window(self, layer: Layer) -> int | None:
        return layer.window if self.layers[self.depth[layer.id] % 32].window else None


class ScaleTableOf64(Engine):
    """FP8 scales sit in a table of 64 layers, and the index is clamped to it.

    Shows in an FP8 layer past the 64th whose scales differ from that layer's.
    """

    def scales(self, layer: Layer) -> tuple[float, float]:
        entry = self.layers[min(self.depth[layer.id], 63)]
        return super().scales(entry if layer.cache_dtype else layer)


class SemaphoresRunOut(Engine):
    """Each layer takes a semaphore for each decode row and KV head, of 8,192 zeroed once a step.

    Past those, a split row's merge never fires and its output is zero. Shows when layers times
    decode rows times KV heads passes 8,192 in a batch small enough to split: 80 layers of 8 KV
    heads, with 13 to 16 rows of more than 256 keys.
    """

    def setup(self) -> None:
        self.unmerged = torch.zeros(len(self.layers), self.limits.max_tokens, dtype=torch.bool)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self.unmerged.zero_()
        decodes = [each for each in self.sequences if each.q_len and each.is_decode]
        taken = 0
        for depth, layer in enumerate(self.layers):
            if taken + len(decodes) * layer.kv_heads > 8192:
                splits = Counter(block.line for block in self.schedule_decodes(layer, decodes))
                for each in decodes[max(0, 8192 - taken) // layer.kv_heads :]:
                    self.unmerged[depth, each.token : each.token + each.q_len] = (
                        splits[each.line] > 1
                    )
            taken += len(decodes) * layer.kv_heads

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().attend(layer, q, out)
        return out.masked_fill_(self.unmerged[self.depth[layer.id], : len(q), None, None], 0), lse
