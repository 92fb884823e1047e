"""A wrong LSE, or parts that are merged wrongly by theirs."""

import math
from functools import reduce

import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import fault


@fault("split-lse-in-base-2", ["lse_base_2"], kv_len=513)
class SplitLseInBase2(Base):
    """The kernel that merges splits of 512 returns its LSE in base 2."""

    split = 512

    def merge(self, row: KernelRow, states: list[State]) -> State:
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


@fault("empty-row-lse", ["misplaced_lse"], rows=2)
class EmptyRowLse(Base):
    """A row without queries stores an LSE of minus infinity, on the next row's first token."""

    def kernel(self, args: KernelArgs) -> None:
        super().kernel(args)
        for row in self.rows(args):
            if not row.q_len:
                args.lse[row.start : row.start + 1] = -torch.inf


@fault("square-lse-transposed", ["misplaced_lse"])
class SquareLseTransposed(Base):
    """Tells the LSE's layout from its shape, which fails with as many tokens as heads."""

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        by_head = super().attend(layer, q, out)[1].T
        return out, by_head if by_head.shape == q.shape[:2] else by_head.T


@fault("partial-lse-in-bfloat16", ["wrong_merge"], kv_len=1025)
class PartialLseInBfloat16(Base):
    """Weights splits of 1024 by LSEs that were rounded to bfloat16."""

    split = 1024

    def merge(self, row: KernelRow, states: list[State]) -> State:
        rounded = [State(out, lse.bfloat16().float()) for out, lse in states]
        return State(merged(rounded).out, merged(states).lse)
