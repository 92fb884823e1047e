"""Options that are accepted, and lost or misapplied on one path."""

from dataclasses import replace

import msgspec
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State
from pagefuzz._selftest.planted._catalog import FOREIGN, patch
from pagefuzz._selftest.planted._extended import Extended


@patch(Base.layer_to_run, ["wrong_scale"])
def scale_lost_in_decode_graph(self: Base, layer: Layer) -> Layer:
    """Decode graphs use the default scale."""
    is_lost = self.batch.bucket and self.batch.max_q_len == 1
    return msgspec.structs.replace(layer, scale=layer.head_dim**-0.5) if is_lost else layer


@patch(Base.cap, ["option_ignored"], kv_len=2)
def softcap_lost_with_window(self: Base, row: KernelRow, logits: Tensor) -> Tensor:
    """The path for a context that has outgrown its window has no soft cap."""
    return logits if row.first_key else Base.cap(self, row, logits)


@patch(Base.add_sinks, ["option_ignored"], rows=2, q_len=2)
def sinks_lost_in_mixed_batch(self: Base, row: KernelRow, state: State) -> State:
    """Decode rows that share a batch with a prefill get no sinks."""
    mixed = row.q_len == 1 and row.args.q_indptr.diff().max() > 1
    return state if mixed else Base.add_sinks(self, row, state)


@patch(Base.attend_row, ["option_ignored", "saw_masked_keys", *FOREIGN], kv_len=4097)
def window_lost_in_long_decode(self: Base, row: KernelRow) -> State:
    """Past 4096 keys, decode switches to a kernel that takes no window."""
    if row.q_len == 1 and row.kv_len > 4096:
        layer = msgspec.structs.replace(row.layer, window=None)
        row = row._replace(args=replace(row.args, layer=layer))
    return Base.attend_row(self, row)


@patch(Base.kernel)
def softcap_scales_q_in_place(self: Base, args: KernelArgs) -> None:
    """With a soft cap, prefill leaves the caller's queries divided by it."""
    Base.kernel(self, args)
    if args.layer.softcap and args.max_q_len > 1:
        args.q.div_(args.layer.softcap)


@patch(Extended.slopes, ["option_ignored"], kv_len=2)
def alibi_slope_by_kv_head(self: Extended, row: KernelRow) -> Tensor:
    """Decode treats a group as the queries of one head, and looks its slope up by KV head."""
    slopes, heads = Extended.slopes(self, row), row.arange(0, row.layer.q_heads)
    return slopes[heads // row.layer.group] if row.args.max_q_len == 1 else slopes


@patch(Extended.distances, ["option_ignored"], q_len=17, kv_len=18)
def alibi_from_chunk_start(self: Extended, row: KernelRow, keys: Tensor) -> Tensor:
    """Prefill of over 16 queries counts their ALiBi positions from the start of the chunk."""
    return Extended.distances(self, row._replace(kv_len=row.q_len) if row.q_len > 16 else row, keys)
