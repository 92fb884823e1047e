"""Searches for the keys that were attended to. They only propose: `FailedRow.fit` decides.

If the kernel's output o is an average of values v with weights w, then Σ w·(v - o) = 0. Each key
adds its own term to that sum, so ranges and pages are tried with prefix sums of the terms.
"""

from collections.abc import Iterator

import numpy as np

from pagefuzz._data.tokens import DECOY_PERIOD, Ints
from pagefuzz._diagnosis.masks import shifted
from pagefuzz._diagnosis.row import FailedRow, evenly
from pagefuzz._diagnosis.tables import reading
from pagefuzz._diagnosis.variant import KV, Floats, Guess, Read
from pagefuzz.oracle._visibility import key_range

_MOST_EDGES, _MOST_PAIRS, _MOST_ELEMENTS = 600, 2**19, 2**22
_MOST_SCATTERED_KEYS, _MOST_REPEATS = 16, 1024


def searched_keys(row: FailedRow) -> Iterator[Guess]:
    if not np.isfinite(row.out[0]).all():
        return
    pool = _pool_sample(row)
    if row.out[0, row.channels].any():
        search = _Search(row)
        yield from search.single_keys()
        yield from search.edges()
        yield from search.ranges()
        yield from search.foreign_pages(pool)
        yield from search.foreign_slots(pool)
    if len(row.keys) * len(row.channels) <= _MOST_ELEMENTS:
        yield from _scattered_keys(row, pool)


def prefix_sums(rows: Floats) -> Floats:
    """Entry i is the sum of `rows[:i]`."""
    return np.concatenate([np.zeros_like(rows[:1]), rows.cumsum(0)])


def suffix_sums(rows: Floats) -> Floats:
    """Entry i is the sum of `rows[i:]`. Subtracting from a total would lose the light keys."""
    return prefix_sums(rows[::-1])[::-1]


def nearest(distances: Floats, most: int = 4) -> list[int]:
    """Flat indices of the least, and of the first and last that are nearly as small."""
    flat = distances.ravel()
    least = np.argpartition(flat, min(most, len(flat)) - 1)[:most]
    least = least[np.argsort(flat[least], kind="stable")]
    close = np.flatnonzero(flat <= 2 * flat[least[0]])
    return list(dict.fromkeys([*least.tolist(), *close[:1].tolist(), *close[-1:].tolist()]))


def _terms(row: FailedRow, kv: KV, sample: int) -> Floats:
    """`[keys + 1, channels + 1]`: w·(v - o), then w. The last row is the sink's."""
    correct, out = row.correct, row.out[sample, row.channels]
    peak = correct.logits(row.kv, sample)[row.visible[sample] > 0].max()
    logits = np.append(correct.logits(kv, sample), correct.head_of(sample).sinks or -np.inf)
    terms = np.zeros((len(logits), len(out) + 1))
    terms[:-1, :-1] = kv.values(int(correct.v_heads[sample]), row.channels)
    terms[:, :-1] = (terms[:, :-1] - out) / np.abs(out).max()
    terms[:, -1] = 1
    terms *= np.exp((logits - peak).clip(-300, 300))[:, None]
    terms[np.isnan(terms)] = 0
    return terms


def _distance(sums: Floats) -> Floats:
    squares: Floats = np.square(sums[..., :-1] / sums[..., -1:]).sum(-1)
    return np.nan_to_num(squares, nan=np.inf)


def _pair_distance(left: Floats, right: Floats) -> Floats:
    """`_distance` of every sum of one row of each."""
    a, b = left[:, :-1], right[:, :-1]
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) + 2 * a @ b.T
    shares: Floats = squares / np.square(left[:, -1:] + right[:, -1])
    return np.nan_to_num(shares, nan=np.inf)


class _Search:
    def __init__(self, row: FailedRow) -> None:
        self.row, self.low, self.high = row, int(row.first[0]), int(row.last[0])
        usable = np.asarray(np.isfinite(row.out).all(1) & row.out[:, row.channels].any(1))
        samples = [s for s in row.wrong if usable[s]][: 4 if len(row.keys) < 2**14 else 1]
        every = [_terms(row, row.kv, sample) for sample in samples]
        self.terms, self.sink = every[0][:-1], every[0][-1]
        # For each sample: its visible keys' terms, and their sums before and from each position.
        self.seen = [t[:-1] * row.visible[s][:, None] for s, t in zip(samples, every, strict=True)]
        self.before = [prefix_sums(seen) + t[-1] for seen, t in zip(self.seen, every, strict=True)]
        self.after = [suffix_sums(seen) for seen in self.seen]
        self.total = self.before[0][-1]

    def _repeated(self, start: int, end: int, times: int) -> Guess:
        counts = self.row.visible.copy()
        counts[:, start:end] *= times
        return self.row.counting(counts)

    def single_keys(self) -> Iterator[Guess]:
        """One key was dropped, repeated or added."""
        outside = np.where(self.row.visible[0] > 0, 0, np.inf)
        for times in (0, 2):
            parts = zip(self.before, self.seen, self.after, strict=True)
            sums = (before[:-1] + times * seen + after[1:] for before, seen, after in parts)
            for key in nearest(sum(map(_distance, sums), outside)):
                yield self._repeated(key, key + 1, times)
        for key in nearest(_distance(self.total + self.terms)):
            counts = self.row.visible.copy()
            counts[:, key] = 1
            yield self.row.counting(counts)

    def edges(self) -> Iterator[Guess]:
        """One edge moved anywhere, or both slid. Other queries may follow in several ways."""
        row, low, high, sink = self.row, self.low, self.high, self.sink
        first, last, kv_len = row.first, row.last, row.kv_len
        terms = self.terms * ~row.holes[0, :, None]
        for end in low + np.array(nearest(_distance(terms[low:].cumsum(0) + sink))):
            moved = last + end - high
            for edge in (moved, np.minimum(moved, kv_len - 1), end, np.minimum(last, end)):
                yield row.seeing(first, edge)
            if end >= kv_len:
                yield row.counting(row.visible + row.between(kv_len, end))
        if high + 1 < kv_len < len(terms):
            for index in nearest(_distance(self.total + terms[kv_len:].cumsum(0))):
                yield row.counting(row.visible + row.between(kv_len, kv_len + index))
        for start in nearest(_distance(suffix_sums(terms[: high + 1])[:-1] + sink)):
            yield row.seeing(start, last)
            yield row.seeing(np.maximum(first, start), last)
            yield row.seeing(row.positions - row.positions[0] + start, last)
        starts, _ = key_range(row.layer, row.keys - high + row.positions[0], kv_len)
        if starts.any():
            sums = prefix_sums(terms)
            for end in nearest(_distance(sums[1:] - sums.take(starts, 0, mode="clip") + sink)):
                yield shifted(row, end - high, end - high)
                yield row.counting(row.seen_at_length(kv_len + end - high))

    def ranges(self) -> Iterator[Guess]:
        """Keys before one edge and keys from another on: a gap between them, or an overlap."""
        everywhere = edges = np.arange(self.low, self.high + 2)
        if (length := len(everywhere) - 1) >= _MOST_EDGES:
            heavy = np.argsort(-self.seen[0][:, -1])[:16]
            tile = min((tile for tile in self.row.tiles if length // tile < 300), default=length)
            likely = [heavy, heavy + 1, np.arange(0, self.high + 1, tile), evenly(everywhere, 200)]
            edges = np.unique(np.concatenate(likely).clip(self.low, self.high + 1))

        def distances(ends: Ints, starts: Ints) -> Floats:
            pairs = zip(self.before, self.after, strict=True)
            return np.asarray(sum(_pair_distance(a[ends], b[starts]) for a, b in pairs))

        pairs = [edges[list(divmod(i, len(edges)))] for i in nearest(distances(edges, edges))]
        if len(edges) < len(everywhere):
            end = everywhere[distances(everywhere, pairs[0][1:]).argmin()]
            start = everywhere[distances(np.array([end]), everywhere).argmin()]
            pairs.insert(1, np.array([end, start]))
        for end, start in pairs:
            yield self._repeated(min(end, start), max(end, start), 0 if end < start else 2)

    def foreign_pages(self, pool: KV) -> Iterator[Guess]:
        """One entry of the table named another page."""
        row, size = self.row, self.row.call.pool.page_size
        others = _terms(row, pool, 0)[:-1].reshape(-1, size, len(row.channels) + 1)
        first, last = self.low // size, self.high // size
        for entries in (np.arange(first + 1, last), np.array([first]), np.array([last])):
            if not 0 < len(entries) * len(others) <= _MOST_PAIRS:
                continue
            taken = row.visible[0, entries[0] * size : (entries[0] + 1) * size]
            rest = self.before[0][entries * size] + self.after[0][(entries + 1) * size]
            for index in nearest(_pair_distance(rest, (others * taken[:, None]).sum(1))):
                entry, other = divmod(index, len(others))
                pages = row.pages.copy()
                pages[entries[entry]] = pool.slots[other * size] // size
                yield from reading(row, row.call.slots_of(pages, row.keys), row.visible)

    def foreign_slots(self, pool: KV) -> Iterator[Guess]:
        """One more slot, or one in place of the first, the last or the heaviest key."""
        row, others = self.row, _terms(self.row, pool, 0)[:-1]
        for key in dict.fromkeys([None, self.low, self.high, int(self.seen[0][:, -1].argmax())]):
            counts, added, rest = row.visible.copy(), np.ones_like(row.visible[:, :1]), self.total
            if key is not None:
                rest = self.before[0][key] + self.after[0][key + 1]
                counts[:, key], added = 0, row.visible[:, key, None]
            for index in nearest(_distance(rest + others), 2):
                yield Guess(row.correct.counting(counts, Read(pool.take([index]), added)))


def _pool_sample(row: FailedRow) -> KV:
    """The whole pool if it is small; otherwise the pages that a fault is likeliest to reach."""
    call, own = row.call, row.pages[::-1]
    size, total = call.pool.page_size, call.pool.pages
    most = max(1, min(_MOST_ELEMENTS // call.slot_elements, 4 * DECOY_PERIOD) // size)
    likely = ([0, -1], call.timeline.pages[:most], own + 1, own - 1, np.arange(min(total, most)))
    pages, firsts = np.unique(np.concatenate(likely) % total, return_index=True)
    pages = np.sort(pages[np.argsort(firsts)][:most])
    slots = (pages[:, None] * size + np.arange(size)).ravel()
    return KV(slots, *call.vectors_in(slots))


def _scattered_keys(row: FailedRow, pool: KV) -> Iterator[Guess]:
    """Writes the output as a sum of a few values, beside the right answer or alone."""
    correct, kv_len, channels, head = row.correct, row.kv_len, row.channels, row.correct.v_heads[0]
    pool = pool.take(np.flatnonzero(~np.isin(pool.slots, row.kv.slots[:kv_len])).tolist())
    values = np.vstack([row.kv.values(head, channels)[:kv_len], pool.values(head, channels)])
    values = np.nan_to_num(values)
    logits = np.concatenate([correct.logits(row.kv, 0)[:kv_len], correct.logits(pool, 0)])
    directions = np.nan_to_num(values / np.linalg.norm(values, axis=1, keepdims=True))
    exact, bound = row.answer(correct, 0)

    def guess(keys: list[int], changes: Floats, keeps_the_rest: bool) -> Guess:
        # Other queries of the row make the same mistakes, where they can.
        counts, foreign = row.visible * keeps_the_rest, {}
        for key, change in zip(keys, changes.astype(np.int16), strict=True):
            if key < kv_len:
                can_see = row.visible[:, key] if row.visible[0, key] else 1
                counts[:, key] = (counts[0, key] + change) * can_see
            elif change:
                foreign[key - kv_len] = change
        added = np.tile(list(foreign.values()), (len(counts), 1)).clip(0)
        others = [Read(pool.take(list(foreign)), added)] if foreign else []
        return Guess(correct.counting(counts.clip(0), *others))

    for base in (exact[None, :-1], values[:0]):
        keys, shares = _matching_pursuit(row.out[0, channels], base, values, directions, bound[:-1])
        if not keys or shares.max() <= 0:
            continue
        # A key's share of the output, over its weight, is how often it was counted.
        times = shares[len(base) :] * np.exp(logits[keys].max() - logits[keys])
        if len(base):
            times *= np.exp(exact[-1] - logits[keys].max()) / shares[0]
        else:
            times /= times[shares.argmax()]
            times /= min(1, times[shares > shares.max() / 20].min())
        changes = np.nan_to_num(times).clip(-1, _MOST_REPEATS).round()
        yield guess(keys, changes, bool(len(base)))
        # If another slot holds much the same, it fits too, and then neither is named.
        for index, key in enumerate(keys):
            likeness = directions @ directions[key] - np.abs(logits - logits[key]).clip(max=1)
            likeness[keys] = -1
            if np.nanmax(likeness) > 0.99:
                swapped = [*keys[:index], int(np.nanargmax(likeness)), *keys[index + 1 :]]
                yield guess(swapped, changes, bool(len(base)))


def _matching_pursuit(
    out: Floats, base: Floats, values: Floats, directions: Floats, bound: Floats
) -> tuple[list[int], Floats]:
    """The keys, and the coefficients of `base` and their values. No keys if a few do not do."""
    keys: list[int] = []
    for _ in range(min(_MOST_SCATTERED_KEYS, len(out) // 3) + 1):
        basis = np.concatenate([base, values[keys]])
        shares = np.linalg.lstsq(basis.T, out, rcond=None)[0]
        residual = out - shares @ basis
        if np.linalg.norm(residual) <= np.linalg.norm(bound) / 3:
            return keys, shares
        keys.append(int(np.abs(directions @ residual).argmax()))
    return [], shares
