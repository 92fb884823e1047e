"""Cascade attention: rows that share a prefix attend to it in one pass, and merge by LSE."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from pagefuzz import Layer
from pagefuzz._selftest.planted._base import Base, KernelArgs, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import fault, patch


@fault("correct-cascade")
class Cascade(Base):
    """Attends to a shared prefix once for all its rows, and rounds that output before the merge."""

    def kernel(self, args: KernelArgs) -> None:
        # By row: the length of its prefix, and its attention over that.
        self.prefixes: dict[int, tuple[int, State]] = {}
        by_first_page = defaultdict(list)
        for row in self.rows(args) if self.cascades(args.layer) else ():
            if row.q_len and not self.is_padding(row):
                by_first_page[int(row.pages[0])].append(row)
        for group in by_first_page.values():
            if len(group) > 1 and (length := self.shared_keys(group)):
                self.attend_to_prefix(group, length)
        super().kernel(args)

    def cascades(self, layer: Layer) -> bool:
        return not layer.window

    def shared_keys(self, group: list[KernelRow]) -> int:
        """In whole pages that end before any row's first query, so that they need no mask."""
        size = group[0].page_size
        count = min(row.kv_len - row.q_len for row in group) // size
        tables = torch.stack([row.pages[:count] for row in group])
        return size * int((tables == tables[0]).all(0).cumprod(0).sum())

    def attend_to_prefix(self, group: list[KernelRow], length: int) -> None:
        first, q_lens = group[0], [row.q_len for row in group]
        unmasked = msgspec.structs.replace(first.layer, causal=False, window=None)
        args = replace(first.args, layer=unmasked)
        together = first._replace(args=args, q_len=sum(q_lens), kv_len=length)
        q = torch.cat([self.queries(row) for row in group], 1)
        out, lse = self.prefix_state(together, q)
        outs, lses = out.to(self.model.dtype).float().split(q_lens, 1), lse.split(q_lens, 1)
        for row, *state in zip(group, outs, lses, strict=True):
            self.prefixes[row.number] = (length, State(*state))

    def prefix_state(self, together: KernelRow, q: Tensor) -> State:
        return self.attend_keys(together, q, together.arange(0, together.kv_len))

    def keys(self, row: KernelRow) -> Tensor:
        keys = super().keys(row)
        return keys[keys >= self.prefixes[row.number][0]] if row.number in self.prefixes else keys

    def merge(self, row: KernelRow, states: list[State]) -> State:
        prefix = [self.prefixes[row.number][1]] if row.number in self.prefixes else []
        return merged([*prefix, *states])


@patch(Cascade.cascades, ["saw_masked_keys", "option_ignored"], rows=2, kv_len=2)
def cascade_prefix_has_no_window(self: Cascade, layer: Layer) -> bool:
    """Cascades in layers with a window too, where the pass over the prefix sees all of it."""
    # Where every layer of the pool has a window, the prefix may have been evicted.
    return any(each.pool == layer.pool and not each.window for each in self.layers)


@patch(Cascade.prefix_state, ["counted_twice"], rows=2, kv_len=2)
def cascade_sink_at_both_levels(self: Cascade, together: KernelRow, q: Tensor) -> State:
    """Adds the sink in the pass over the prefix, and again at the end."""
    return self.add_sinks(together, Cascade.prefix_state(self, together, q))
