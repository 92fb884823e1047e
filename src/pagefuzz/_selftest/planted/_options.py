"""Options that are accepted, and lost on one path."""

from dataclasses import replace

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State
from pagefuzz._selftest.planted._catalog import FOREIGN, fault


@fault("scale-lost-in-decode-graph", ["wrong_scale"])
class ScaleLostInDecodeGraph(Base):
    """Decode graphs use the default scale."""

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        if self.batch.bucket and self.batch.max_q_len == 1:
            layer = msgspec.structs.replace(layer, scale=layer.head_dim**-0.5)
        return super().prepare(layer, q, out)


@fault("softcap-lost-with-window", ["option_ignored"], kv_len=2)
class SoftcapLostWithWindow(Base):
    """The path for a context that has outgrown its window has no soft cap."""

    def cap(self, row: KernelRow, logits: Tensor) -> Tensor:
        return logits if row.first_key else super().cap(row, logits)


@fault("sinks-lost-in-mixed-batch", ["option_ignored"], rows=2, q_len=2)
class SinksLostInMixedBatch(Base):
    """Decode rows that share a batch with a prefill get no sinks."""

    def add_sinks(self, row: KernelRow, state: State) -> State:
        mixed = row.q_len == 1 and row.args.q_indptr.diff().max() > 1
        return state if mixed else super().add_sinks(row, state)


@fault("window-lost-in-long-decode", ["option_ignored", "saw_masked_keys", *FOREIGN], kv_len=4097)
class WindowLostInLongDecode(Base):
    """Past 4096 keys, decode switches to a kernel that takes no window."""

    def attend_row(self, row: KernelRow) -> State:
        if row.q_len == 1 and row.kv_len > 4096:
            layer = msgspec.structs.replace(row.layer, window=None)
            row = row._replace(args=replace(row.args, layer=layer))
        return super().attend_row(row)


@fault("softcap-scales-q-in-place")
class SoftcapScalesQInPlace(Base):
    """With a soft cap, prefill leaves the caller's queries divided by it."""

    def kernel(self, args: KernelArgs) -> None:
        super().kernel(args)
        if args.layer.softcap and args.max_q_len > 1:
            args.q.div_(args.layer.softcap)
