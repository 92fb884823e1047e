"""Contexts that are split wrongly, parts that are merged wrongly, and a wrong LSE."""

import math
from functools import reduce

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, Pair, State, merged
from pagefuzz._selftest.planted._catalog import fault, patch


@patch(Base.merge, ["lse_base_2"], kv_len=513, split=512)
def split_lse_in_base_2(self: Base, row: KernelRow, states: list[State]) -> State:
    """The kernel that merges splits of 512 returns its LSE in base 2."""
    out, lse = merged(states)
    return State(out, lse / math.log(2) if len(states) > 1 else lse)


@fault("two-empty-sides", ["wrong_merge"], q_len=65, kv_len=65)
class TwoEmptySides(Base):
    """Merges tiles of 32 in pairs, and gets NaN where a query's window misses the first two."""

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return [keys[:32], keys[32:64], keys[64:]]

    def merge(self, row: KernelRow, states: list[State]) -> State:
        def pair(one: State, other: State) -> State:
            share = torch.sigmoid(one.lse - other.lse)[..., None]
            return State(other.out.lerp(one.out, share), one.lse.logaddexp(other.lse))

        return reduce(pair, states)


@patch(Base.kernel, ["misplaced_lse"], rows=2)
def empty_row_lse(self: Base, args: KernelArgs) -> None:
    """A row without queries stores an LSE of minus infinity, on the next row's first token."""
    Base.kernel(self, args)
    for row in self.rows(args):
        if not row.q_len:
            args.lse[row.start : row.start + 1] = -torch.inf


@patch(Base.attend, ["misplaced_lse"])
def square_lse_transposed(self: Base, layer: Layer, q: Tensor, out: Tensor) -> Pair:
    """Tells the LSE's layout from its shape, which fails with as many tokens as heads."""
    by_head = Base.attend(self, layer, q, out)[1].T
    return out, by_head if by_head.shape == q.shape[:2] else by_head.T


@patch(Base.merge, ["wrong_merge"], kv_len=1025, split=1024)
def partial_lse_in_bfloat16(self: Base, row: KernelRow, states: list[State]) -> State:
    """Weights splits of 1024 by LSEs that were rounded to bfloat16."""
    rounded = [State(out, lse.bfloat16().float()) for out, lse in states]
    return State(merged(rounded).out, merged(states).lse)


@patch(Base.splits, ["missed_keys"], kv_len=4097)
def lost_remainder(self: Base, row: KernelRow, keys: Tensor) -> list[Tensor]:
    """Past 4096 keys it makes 4 equal splits, and loses what is left over."""
    return list(keys.split(len(keys) // 4))[:4] if len(keys) > 4096 else [keys]


@patch(Base.softmax, ["wrong_merge"], q_len=2, kv_len=257, split=256)
def hidden_split_weighs_1(self: Base, row: KernelRow, logits: Tensor, v: Tensor) -> State:
    """A split of 256 that the mask hides wholly from a query reports an LSE of 0."""
    out, lse = Base.softmax(self, row, logits, v)
    return State(out, lse.nan_to_num(neginf=0))


@patch(Base.merge, ["wrong_merge", "missed_keys", "counted_twice"], kv_len=8193, split=1024)
def ninth_split_stride_0(self: Base, row: KernelRow, states: list[State]) -> State:
    """Splits of 1024 past the eighth store their output over the eighth's."""
    return merged(states[:7] + [State(states[-1].out, lse) for _, lse in states[7:]])


@patch(Base.splits, ["counted_twice"], kv_len=16385)
def splits_overlap_by_one(self: Base, row: KernelRow, keys: Tensor) -> list[Tensor]:
    """Each split of 16384 also takes the first key of the next."""
    return [keys[start : start + 16385] for start in range(0, len(keys), 16384)]


@patch(Base.splits, ["missed_keys"], kv_len=3002)
def uneven_split_edge(self: Base, row: KernelRow, keys: Tensor) -> list[Tensor]:
    """Past 3000 keys it makes 3 splits, and rounding leaves a key between the first two."""
    count = len(keys)
    if count <= 3000:
        return [keys]
    return [keys[: count // 3], keys[round(count / 3) : 2 * count // 3], keys[2 * count // 3 :]]


@patch(Base.merge, ["counted_twice", "wrong_merge"], kv_len=513, split=512)
def sink_in_every_split(self: Base, row: KernelRow, states: list[State]) -> State:
    """Each split of 512 adds the sink to its own sum."""
    return merged([states[0], *(self.add_sinks(row, state) for state in states[1:])])
