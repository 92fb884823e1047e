"""Likely lengths and sizes: those at which kernels change paths."""

from bisect import bisect
from collections.abc import Collection, Sequence
from random import Random

from pagefuzz.scenario._supports import admits

TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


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
