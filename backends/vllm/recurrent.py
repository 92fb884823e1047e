"""A hybrid model's recurrent layers, whose state shares vLLM's blocks with attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pagefuzz.backends._blocks import EngineCache, put

# NaN in every dtype that a cache can have.
STATE_BYTE = 0xFF


class Cache(EngineCache):
    """pagefuzz sees a block that holds state as it was before, but for what a step changed."""

    # The blocks that hold state throughout, which lie between attention's.
    state: Tensor | None = None
    # The ids of those that hold it for one step, and what they held before.
    loan: tuple[Tensor, Tensor] | None = None

    def share(self, view: Tensor, blocks: int, parts: int) -> None:
        """The scenario's blocks have even ids, and each is `parts` of vLLM's."""
        self.blocks = view.view(torch.uint8).unflatten(0, (blocks * parts, -1))
        self.state = self.blocks.unflatten(0, (-1, 2, parts))[:, 1].fill_(STATE_BYTE)

    def lend(self, ids: Sequence[int]) -> None:
        self.take_back(STATE_BYTE)
        if ids:
            places = torch.tensor(ids).to(self.blocks.device, non_blocking=True)
            self.loan = places, self.blocks[places]
            put(self.blocks, (places,), self.blocks.new_full((), STATE_BYTE))

    def take_back(self, due: int) -> None:
        """A byte that is not `due` stays, and so shows as damage to the cache."""
        if self.loan:
            (places, before), self.loan = self.loan, None
            now = self.blocks[places]
            put(self.blocks, (places,), torch.where(now == due, before, now))

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.take_back(STATE_BYTE)
        super().load(pages, slots, k, v)

    def read(self) -> tuple[Tensor, Tensor]:
        self.take_back(STATE_BYTE)
        if self.state is not None and (self.state != STATE_BYTE).any():
            raise RuntimeError("a block that holds a recurrent layer's state was written to")
        return super().read()


class Turnover:
    """Takes each new block of one group from a recurrent layer, and gives it each freed one."""

    def __init__(self, caches: Sequence[Cache], block_size: int, zeroer: Any) -> None:
        self.caches, self.block_size, self.zeroer = caches, block_size, zeroer
        self.held: set[int] = set()

    def step(self, tables: Sequence[list[int]], contexts: Sequence[int]) -> None:
        """`contexts` has each row's tokens from before this step."""
        firsts = (-(-context // self.block_size) for context in contexts)
        new = [
            block for table, first in zip(tables, firsts, strict=True) for block in table[first:]
        ]
        for cache in self.caches:
            cache.lend(new)
        self.zeroer.zero_block_ids(new)
        # Evicted entries are negative.
        before, self.held = self.held, {block for table in tables for block in table if block > 0}
        for cache in self.caches:
            cache.take_back(0)
            cache.lend(sorted(before - self.held))
