"""Fits the weights with which parts of the context were merged."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.key_search import nearest, prefix_sums, suffix_sums
from pagefuzz._diagnosis.row import SOME_BITS, FailedRow
from pagefuzz._diagnosis.scales import fitted_scale
from pagefuzz._diagnosis.variant import Floats
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._geometry import ceil_div

_MOST_SPLITS = 16


def wrong_merge(row: FailedRow) -> Diagnosis | None:
    """The output is a weighted sum of the right answers for a few parts of the context."""
    text = np.isfinite(row.out[row.wrong]).all() and _wrong_weights(row)
    return row.diagnosis("wrong_merge", text) if text and not row.fit(fitted_scale(row)) else None


def _wrong_weights(row: FailedRow) -> str | None:
    samples = [_Splits(row, sample) for sample in row.wrong[:4]]
    first, end = int(row.first[0]), int(row.last[0]) + 1

    def fits(cuts: Ints) -> bool:
        return all(each.fits(cuts) for each in samples)

    def is_conclusive(cuts: Ints) -> bool:
        return any(each.is_conclusive(cuts) for each in samples)

    whole = np.arange(0)
    if fits(whole):
        if is_conclusive(whole) or (end - first == 1 and not row.layer.sinks):
            return f"returned {samples[0].shares(whole)[0][0]:.3g} times the right answer"
        return None
    if (size := row.layer.cp_size) and size < len(row.channels) // 2:
        ranks, by_rank = np.arange(size), [_Splits(row, each, size) for each in row.wrong[:4]]
        if all(x.fits(ranks) for x in by_rank) and any(x.is_conclusive(ranks) for x in by_rank):
            return f"merged its {size} ranks with the wrong weights"
    cuts = [cut for cut in samples[0].likely_cuts() if fits(np.array([cut]))]
    if cuts:
        if not is_conclusive(np.array(cuts[:1])):
            return None
        beside = (np.array([cuts[0] + side]) for side in (-1, 1))
        if len(cuts) > 1 or any(map(fits, beside)):
            return "merged two parts of its context with the wrong weights"
        parts = [range(a, b) for a, b in pairwise((first, *cuts, end))]
        ranges = (f"{part[0]} to {part[-1]}" if len(part) > 1 else f"{part[0]}" for part in parts)
        text = "merged positions {} and {} with the wrong weights".format(*ranges)
        # One key with a wrong logit gives the very same output.
        has_lone_key = any(len(part) == 1 for part in parts)
        return f"{text}, or used a wrong logit for one key" if has_lone_key else text
    if any(fits(each) and is_conclusive(each) for each in _even_cuts(row)):
        return "merged several parts of its context with the wrong weights"
    return None


def _even_cuts(row: FailedRow) -> Iterator[Ints]:
    """Where a split-KV kernel may start each split but the first."""
    kv_len, most = row.kv_len, min(_MOST_SPLITS, len(row.channels) // 3)
    for start in sorted({0, row.first_key}):
        length = kv_len - start
        sizes = set(row.tiles)
        for splits in range(2, most + 1):
            roundings = (1, row.call.pool.page_size, 16, 64)
            sizes |= {ceil_div(length, splits * tile) * tile for tile in roundings}
            sizes.add(max(1, length // splits))
        for size in sorted(sizes, reverse=True):
            cuts = np.arange(start + size, kv_len, size)
            cuts = cuts[cuts > row.first_key]
            if 0 < len(cuts) < most:
                yield cuts


class _Splits:
    """One sample's output as a weighted sum of the answers for runs of its keys."""

    def __init__(self, row: FailedRow, sample: int, ranks: int | None = None) -> None:
        """With `ranks`, a key goes by its rank and not its position, so a run is one rank's."""
        self.row, self.sample = row, sample
        self.keys = np.flatnonzero(row.visible[sample])
        self.out, (_, bound) = row.out[sample, row.channels], row.answer(row.correct, sample)
        weights, values, _ = row.correct.softmax(sample, row.channels)
        if ranks:
            order = np.argsort(self.keys % ranks, kind="stable")
            self.keys, weights, values = self.keys[order] % ranks, weights[order], values[order]
        self.weights = weights.clip(min=1e-130)
        self.terms = self.weights[:, None] * values
        self.sizes = np.abs(self.terms)
        self.precision = float(np.median(bound[:-1] / self.sizes.sum(0)))
        self.floor = bound[:-1].min() / 64

    def _starts(self, cuts: Ints) -> Ints:
        starts = np.searchsorted(self.keys, cuts)
        return np.union1d([0], starts[starts < len(self.keys)])

    def shares(self, cuts: Ints) -> tuple[Floats, Floats, Floats]:
        """(each part's weight over its right weight, the bound, the error as a share of it)."""
        starts = self._starts(cuts)
        parts = np.add.reduceat(self.terms, starts)
        mass = np.add.reduceat(self.weights, starts)
        shares = np.linalg.lstsq((parts / mass[:, None]).T, self.out, rcond=None)[0].clip(0) / mass
        bound = self.precision * shares @ np.add.reduceat(self.sizes, starts) + self.floor
        return shares, bound, np.abs(shares @ parts - self.out) / bound

    def fits(self, cuts: Ints) -> bool:
        return self.row.is_close(self.shares(cuts)[2], self.sample)

    def is_conclusive(self, cuts: Ints) -> bool:
        """Parts of one key each would fit any wrong logits, so lighter keys must show too."""
        shares, bound, _ = self.shares(cuts)
        parts = shares[:, None] * np.add.reduceat(self.terms, self._starts(cuts))
        if len(parts) > 1 and (np.abs(parts) > bound).any(1).sum() < 2:
            return False  # the other parts may have been missed altogether
        light = np.zeros_like(self.out)
        for share, (start, end) in zip(shares, pairwise([*self._starts(cuts), None]), strict=True):
            heaviest = self.weights[start:end].argmax()
            light += share * np.delete(self.terms[start:end], heaviest, axis=0).sum(0)
        return bool((np.abs(light) > 2**SOME_BITS * bound).any())

    def likely_cuts(self) -> list[int]:
        """The positions at which two parts, with the best weights, come nearest to the output."""
        if len(self.terms) < 2:
            return []
        sides = (prefix_sums(self.terms)[1:-1], suffix_sums(self.terms)[1:-1])
        left, right = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides)
        a, b, cosine = left @ self.out, right @ self.out, (left * right).sum(1)
        explained = (a * a + b * b - 2 * a * b * cosine) / (1 - cosine * cosine)
        residual = np.nan_to_num(self.out @ self.out - explained, nan=np.inf).clip(0)
        return [int(self.keys[index + 1]) for index in nearest(residual)]
