"""A backend that kills its CUDA context, to time a shrink in which each failure costs a process.

pagefuzz fuzz --backend benchmarks/crashing.py:Crashing --seed 1 --time 5 --regressions crashes
"""

from torch import Tensor

from pagefuzz import Layer
from pagefuzz.backends.flash_attn.fa3 import FlashAttention3


class Crashing(FlashAttention3):
    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.batch.rows
        if len(rows) >= 3 and layer.group > 1 and max(row.kv_len for row in rows) > 300:
            # An index out of range trips an assertion on the device.
            q.index_select(0, self.batch.q_indptr + len(q))
        return super().attend(layer, q, out)
