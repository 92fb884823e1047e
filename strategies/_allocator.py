"""A reference-counted block allocator, and the ways its blocks are laid out in a pool."""

from collections import Counter
from collections.abc import Iterable
from random import Random

from pagefuzz.scenario._types import EVICTED

ORDERS = ("in_order", "scattered", "scattered", "reversed", "nearly_contiguous")


class Allocator:
    """Numbers blocks 0, 1, 2... as first needed, and hands a freed one out again first."""

    def __init__(self) -> None:
        self.blocks = 0
        self._free: list[int] = []
        # How many hold a block besides its first holder.
        self._sharers: Counter[int] = Counter()

    def take(self, count: int) -> list[int]:
        reused = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - len(reused) :]
        first, self.blocks = self.blocks, self.blocks + count - len(reused)
        return [*reused, *range(first, self.blocks)]

    def share(self, blocks: list[int]) -> list[int]:
        self._sharers.update(blocks)
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._sharers.get(block):
                self._sharers[block] -= 1
            elif block != EVICTED:
                self._free.append(block)


def place(rng: Random, used: int, total: int) -> tuple[list[int], int]:
    """Where each of `used` blocks lies in a pool of `total`, and where the scratch block does."""
    scratch = rng.choice((0, 0, total - 1))
    free = range(1, total) if scratch == 0 else range(total - 1)
    # In a large pool, live pages are at the far end.
    run = list(free[-used:] if total > 2 * used + 8 or rng.random() < 0.5 else free[:used])
    match rng.choice(ORDERS):
        case "scattered":
            run = rng.sample(free, used)
        case "reversed":
            run.reverse()
        case "nearly_contiguous" if used > 1:
            for _ in range(rng.choice((1, 1, 1 + used // 8))):
                at = rng.randrange(used - 1)
                run[at], run[at + 1] = run[at + 1], run[at]
    return run, scratch
