"""Every budget on the size of a scenario, and the lengths at which kernels change paths."""

from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from random import Random

from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._supports import admits

TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


@dataclass(frozen=True)
class Budget:
    """Limits in tensor elements, which bound both time and memory."""

    work: int  # of a whole scenario
    row: int  # of one row's keys
    pool: int  # of all caches
    context: int
    huge_pools: bool = False


BUDGETS = {
    "cpu": Budget(work=2**23, row=2**23, pool=2**24, context=2**17 + 2),
    "cuda": Budget(work=2**27, row=2**24, pool=2**28, context=2**17 + 2),
}
# Bytes in the larger of K and V: enough to overflow int32 offsets.
HUGE_POOL_BYTES = 2**32
MOST_MASKED_QUERIES = 300
MOST_MASK_DIGITS = 2**17
LONGEST_WINDOW = 9000
MOST_LIKELY_HEADS = 128


@dataclass(frozen=True)
class Profile:
    """One way to spend the budget. The lower ends of `rows` and `kv_len` are only likely."""

    rows: tuple[int, int]
    kv_len: tuple[int, int]
    q_len: int
    steps: int
    layers: int
    kv_heads: int
    work_share: float = 1.0
    # Most layers are the cheapest of this many draws, which leaves the budget to rows and lengths.
    cheapest_of: int = 1
    prefills: bool = False


TINY = Profile(
    rows=(1, 4), kv_len=(1, 70), q_len=9, steps=4, layers=4, kv_heads=8, work_share=1 / 8
)
SMALL = Profile((1, 9), (1, 700), q_len=135, steps=4, layers=3, kv_heads=8, work_share=1 / 4)
HISTORY = Profile(
    (2, 7), (1, 600), 20, steps=12, layers=2, kv_heads=2, work_share=1 / 4, cheapest_of=3
)
PROMPT = Profile((1, 2), (30, 700), q_len=300, steps=2, layers=1, kv_heads=8, prefills=True)
MEDIUM = Profile((2, 40), (30, 5000), q_len=140, steps=3, layers=2, kv_heads=4, cheapest_of=2)
LONG = Profile((1, 3), (1000, 2**18), q_len=20, steps=2, layers=1, kv_heads=2)
LONGEST = Profile(
    (1, 2), (2**16, 2**18), q_len=8, steps=1, layers=1, kv_heads=2, work_share=4, cheapest_of=5
)
# A chunk of a long prompt: enough queries to look at every key.
LATE_PREFILL = Profile(
    (1, 1),
    (4000, 2**16),
    48,
    steps=1,
    layers=1,
    kv_heads=1,
    work_share=3,
    cheapest_of=2,
    prefills=True,
)
MANY_QUERIES = Profile(
    (1, 3),
    (60, 6000),
    4200,
    steps=2,
    layers=1,
    kv_heads=2,
    work_share=4,
    cheapest_of=4,
    prefills=True,
)
MANY_ROWS = Profile((15, 400), (1, 130), q_len=5, steps=3, layers=1, kv_heads=2, cheapest_of=4)
MOST_ROWS = Profile((600, 2200), (1, 20), q_len=2, steps=1, layers=1, kv_heads=2, cheapest_of=6)

# Many small scenarios and a steady share of large ones. They shrink towards the first.
_SHARES = {
    **{TINY: 5, SMALL: 5, HISTORY: 4, PROMPT: 2, MEDIUM: 1},
    **{LONG: 2, LATE_PREFILL: 2, LONGEST: 1, MANY_QUERIES: 2, MANY_ROWS: 2, MOST_ROWS: 1},
}
PROFILES = tuple(profile for profile, share in _SHARES.items() for _ in range(share))


class Limits:
    """What the batches of one scenario may be, given its layers and its largest block."""

    def __init__(
        self,
        supports: Supports,
        budget: Budget,
        profile: Profile,
        layers: Sequence[Layer],
        block: int,
    ) -> None:
        self._key_cost = sum(layer.kv_heads * layer.head_dim for layer in layers)
        self._logit_cost = sum(layer.q_heads * (1 + layer.head_dim / 32) for layer in layers)
        cap = supports.max_pool_tokens
        # However small the profile, contexts reach a third page.
        wanted = max(profile.kv_len[1], 2 * block + 2)
        caps = (budget.context, budget.row // self._key_cost, supports.max_kv_len)
        self.kv_len = min(filter(None, (wanted, *caps, cap and max(1, cap // 3))))
        self.usual_kv_len = max(min(profile.kv_len[0], self.kv_len), block // 16)
        self.q_len = min(profile.q_len, supports.max_q_len or profile.q_len, self.kv_len)
        pool_tokens = min(budget.pool // (4 * self._key_cost), cap or budget.pool)
        # Each row takes a block at least.
        rows = max(2, pool_tokens // block // 2)
        self.rows = min(profile.rows[1], rows, supports.max_rows or rows)
        self.usual_rows = min(profile.rows[0], self.rows)
        self.work = min(budget.work * profile.work_share, pool_tokens * self._key_cost * 4)

    def work_per_key(self, q_len: int) -> float:
        return self._key_cost + q_len * self._logit_cost

    def keys_for(self, work: float, q_len: int) -> int:
        return min(self.kv_len, int(work / self.work_per_key(q_len)))

    def queries_for(self, work: float, kv_len: int) -> int:
        return int((work / kv_len - self._key_cost) / self._logit_cost)

    def prefill_for(self, work: float) -> int:
        return max(1, min(self.q_len, int((work / self._logit_cost) ** 0.5)))


def spread(rng: Random, low: int, high: int) -> int:
    """Each doubling of the range is equally likely."""
    low = min(low, high)
    return min(high, int(low * ((high + 1) / low) ** rng.random()))


def near_edge(rng: Random, low: int, high: int, units: Sequence[int] = ()) -> int:
    """Mostly within one of a multiple of a tile or of one of `units`."""
    length = spread(rng, low, high)
    manner = rng.random()
    if manner < 0.3 and (own := [unit for unit in units if unit <= high + 1]):
        unit = rng.choice(own)
    elif manner < 0.7 and (tiles := TILES[: bisect(TILES, min(2 * length, high + 1))]):
        unit = rng.choice(tiles[-4:])
    else:
        return length
    edge = max(1, round(length / unit)) * unit + rng.choice((-1, 0, 1, 1, 2))
    return edge if 1 <= edge <= high else length


def usual(allowed: Collection[int] | None, common: Sequence[int]) -> list[int]:
    """The common sizes that are allowed, and the smallest few allowed if they are not common."""
    declared = allowed[:4] if isinstance(allowed, range) else allowed or ()
    chosen = [size for size in common if admits(allowed, size)]
    return chosen + [size for size in declared if size not in chosen]


def likely_size(
    rng: Random, allowed: Collection[int] | None, common: Sequence[int], top: int
) -> int:
    """A common size, or now and then any allowed size up to `top`."""
    if rng.random() < 0.08 and admits(allowed, size := rng.randint(1, top)):
        return size
    return rng.choice(usual(allowed, common))


def valid_sizes(allowed: Collection[int] | None, top: int) -> Sequence[int]:
    """In rising order. A range, which may have no practical end, is cut at `top`."""
    if allowed is None:
        return range(1, top + 1)
    if isinstance(allowed, range):
        return allowed[: max(4, bisect(allowed, top))]
    return tuple(allowed)
