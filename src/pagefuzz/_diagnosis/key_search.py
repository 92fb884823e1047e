"""Searches for the keys that were attended to. They only propose: `FailedRow.fit` decides.

If the kernel's output o is an average of values v with weights w, then Σ w·(v - o) = 0. Each key
adds its own term to that sum, so ranges and pages are tried with prefix sums of the terms.
"""

from collections.abc import Iterator

import numpy as np

from pagefuzz._data.tokens import DECOY_PERIOD, Ints
from pagefuzz._diagnosis.masks import shifted
from pagefuzz._diagnosis.row import FailedRow, evenly_spaced
from pagefuzz._diagnosis.tables import reading
from pagefuzz._diagnosis.variant import KV, Floats, Guess, Read
from pagefuzz.oracle._visibility import key_range

_MOST_EDGES, _MOST_PAIRS, _MOST_ELEMENTS = 600, 2**19, 2**22
_MOST_SCATTERED_KEYS, _MOST_REPEATS = 16, 1024


def searched_keys(row: FailedRow) -> Iterator[Guess]:
    search, pool = _Search(row), _pool_sample(row)
    yield from search.moved_edges()
    yield from search.gaps_and_overlaps()
    yield from search.rule_by_part()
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
    return np.nan_to_num(terms, copy=False, posinf=0, neginf=0)


def _distances(left: Floats, right: Floats) -> Floats:
    """`[len(left), len(right)]`: how far from the output each sum of two sets of terms is."""
    a, b = left[:, :-1], right[:, :-1]
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) + 2 * a @ b.T
    shares: Floats = squares / np.square(left[:, -1:] + right[:, -1])
    return np.nan_to_num(shares, nan=np.inf)


class _Search:
    def __init__(self, row: FailedRow) -> None:
        self.row, self.low, self.high = row, int(row.first[0]), int(row.last[0])
        samples = row.wrong[: 4 if len(row.keys) < 2**14 else 1]
        terms = np.stack([_terms(row, row.kv, sample) for sample in samples], axis=1)
        self.terms, self.sink = terms[:-1, 0], terms[-1:, 0]
        # By position and sample: the sums of the visible keys' terms before it, and from it on.
        seen = terms[:-1] * row.visible[samples].T[..., None]
        self.before, self.after = prefix_sums(seen) + terms[-1], suffix_sums(seen)
        self.heaviest = np.argsort(-seen[:, 0, -1])[:16]

    def moved_edges(self) -> Iterator[Guess]:
        """One edge moved anywhere, or both slid. Other queries may follow in several ways."""
        row, low, high, sink = self.row, self.low, self.high, self.sink
        first, last, kv_len = row.first, row.last, row.kv_len
        terms = self.terms * ~row.holes[0, :, None]
        for end in low + np.array(nearest(_distances(terms[low:].cumsum(0), sink))):
            moved = last + end - high
            for edge in (moved, np.minimum(moved, kv_len - 1), end, np.minimum(last, end)):
                yield row.seeing(first, edge)
        if kv_len < len(terms):
            for extra in nearest(_distances(terms[kv_len:].cumsum(0), self.before[-1:, 0])):
                yield row.counting(row.visible + row.between(kv_len, kv_len + extra))
        for start in nearest(_distances(suffix_sums(terms[: high + 1])[:-1], sink)):
            for edge in (start, np.maximum(first, start), row.positions - row.positions[0] + start):
                yield row.seeing(edge, last)
        starts, _ = key_range(row.layer, row.keys - high + row.positions[0], kv_len)
        if starts.any():
            sums = prefix_sums(terms)
            for end in nearest(_distances(sums[1:] - sums.take(starts, 0, mode="clip"), sink)):
                yield shifted(row, end - high, end - high)
                yield row.counting(row.seen_at_length(kv_len + end - high))

    def gaps_and_overlaps(self) -> Iterator[Guess]:
        """It took the keys before one edge, and those from another on."""
        everywhere = edges = np.arange(self.low, self.high + 2)
        if (length := len(everywhere) - 1) >= _MOST_EDGES:
            tile = min((tile for tile in self.row.tiles if length // tile < 300), default=length)
            likely = [self.heaviest, self.heaviest + 1, np.arange(0, self.high + 1, tile)]
            edges = np.concatenate([*likely, evenly_spaced(everywhere, 200)])
            edges = np.unique(edges.clip(self.low, self.high + 1))

        def distances(ends: Ints, starts: Ints) -> Floats:
            by_sample = self.before[ends].swapaxes(0, 1), self.after[starts].swapaxes(0, 1)
            return np.asarray(sum(map(_distances, *by_sample)))

        pairs = [edges[list(divmod(i, len(edges)))] for i in nearest(distances(edges, edges))]
        if len(edges) < len(everywhere):
            end = everywhere[distances(everywhere, pairs[0][1:]).argmin()]
            start = everywhere[distances(np.array([end]), everywhere).argmin()]
            pairs.insert(1, np.array([end, start]))
        for end, start in pairs:
            counts = self.row.visible.copy()
            counts[:, min(end, start) : max(end, start)] *= 0 if end < start else 2
            yield self.row.counting(counts)

    def rule_by_part(self) -> Iterator[Guess]:
        """The first pages were attended to apart, with the window counted from their own end."""
        row, page = self.row, self.row.call.pool.page_size
        cuts = np.arange(page, row.context + 1, page)
        if not (self.low and len(cuts)):
            return

        def first_before(cut: Ints, offsets: Ints) -> Ints:
            return key_range(row.layer, (cut - row.q_len + offsets).clip(0), cut)[0]

        sums = prefix_sums(self.terms)
        parts = sums[cuts] - sums[first_before(cuts, row.offsets[:1])] + self.after[cuts, 0]
        for cut in cuts[nearest(_distances(parts, self.sink))]:
            part = row.between(first_before(cut, row.offsets), cut - 1)
            yield row.counting(part + row.visible * (row.keys >= cut))

    def foreign_slots(self, pool: KV) -> Iterator[Guess]:
        """One page, or the first, last or heaviest key, was read from elsewhere in the pool."""
        row, page, terms = self.row, self.row.call.pool.page_size, _terms(self.row, pool, 0)[:-1]
        first, last = self.low // page, self.high // page
        # Runs that are searched together have the same keys visible.
        runs = [(page, np.arange(first + 1, last) * page)]
        runs += [(page, np.array([entry * page])) for entry in {first, last}]
        runs += [(1, np.array([key])) for key in {self.low, self.high, self.heaviest[0]}]
        for size, starts in runs:
            others = terms.reshape(-1, size, terms.shape[1])
            if not 0 < len(starts) * len(others) <= _MOST_PAIRS:
                continue
            taken = (others * row.visible[0, starts[0] :][:size, None]).sum(1)
            rest = self.before[starts, 0] + self.after[starts + size, 0]
            for index in nearest(_distances(rest, taken)):
                run, other = divmod(index, len(others))
                slots = row.kv.slots.copy()
                slots[starts[run] :][:size] = pool.slots[other * size :][:size]
                yield from reading(row, slots, row.visible)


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
