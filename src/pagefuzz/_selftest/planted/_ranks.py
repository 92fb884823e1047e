"""Contexts that are dealt out over ranks, a token at a time."""

import math
from dataclasses import replace

from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import fault, patch


@fault("correct-context-parallel")
class Ranks(Base):
    """Attends to each rank's keys apart, and merges the answers in float32."""

    supports = replace(Base.supports, context_parallel=True)

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        size = row.layer.cp_size or 1
        return [keys[rank::size] for rank in range(size)]


@patch(Ranks.splits, ["missed_keys"], kv_len=3)
def rank_lengths_round_down(self: Ranks, row: KernelRow, keys: Tensor) -> list[Tensor]:
    """Gives every rank the same length, so the last, partial round of tokens is lost."""
    size = row.layer.cp_size or 1
    return Ranks.splits(self, row, keys[: max(size, len(keys) // size * size)])


@patch(Ranks.merge, ["wrong_merge"])
def empty_rank_has_lse_0(self: Ranks, row: KernelRow, states: list[State]) -> State:
    """A rank that holds none of a short row leaves zeros as its output and its LSE."""
    empty = self.empty_state(row)
    idle = (row.layer.cp_size or 1) - len(states)
    return merged(states + [State(empty.out, empty.lse.new_zeros(empty.lse.shape))] * idle)


@patch(Ranks.merge, ["wrong_merge", "wrong_scale"], kv_len=2)
def ranks_merged_in_base_2(self: Ranks, row: KernelRow, states: list[State]) -> State:
    """Weighs the ranks by `exp2` of an LSE that is a natural log."""
    out = merged([State(each.out, each.lse * math.log(2)) for each in states]).out
    return State(out, merged(states).lse)
