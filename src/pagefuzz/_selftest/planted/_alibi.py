"""The wrong ALiBi slope, or the wrong distances."""

from torch import Tensor

from pagefuzz._selftest.planted._base import KernelRow
from pagefuzz._selftest.planted._catalog import fault
from pagefuzz._selftest.planted._extended import Extended


@fault("alibi-slope-by-kv-head", ["option_ignored"], kv_len=2)
class AlibiSlopeByKvHead(Extended):
    """Decode treats a group as the queries of one head, and looks its slope up by KV head."""

    def slopes(self, row: KernelRow) -> Tensor:
        slopes, heads = super().slopes(row), row.arange(0, row.layer.q_heads)
        return slopes[heads // row.layer.group] if row.args.max_q_len == 1 else slopes


@fault("alibi-from-chunk-start", ["option_ignored"], q_len=17, kv_len=18)
class AlibiFromChunkStart(Extended):
    """Prefill of over 16 queries counts their ALiBi positions from the start of the chunk."""

    def distances(self, row: KernelRow, keys: Tensor) -> Tensor:
        return super().distances(row._replace(kv_len=row.q_len) if row.q_len > 16 else row, keys)
