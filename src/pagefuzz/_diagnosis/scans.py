"""Searches that propose which keys were taken. They only propose: `Evidence.fit` decides.

If the kernel's output o is an average of values v with weights w, then Σ w·(v - o) = 0. Each key
adds its own term to that sum, so ranges and pages are tried by adding up terms.
"""

from collections.abc import Iterator

import numpy as np

from pagefuzz._data.tokens import DECOY_PERIOD, Ints
from pagefuzz._diagnosis.call import Floats, evenly
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.masks import mask_for_length, seeing, shifted, units
from pagefuzz._diagnosis.reading import Block, Guess, Part
from pagefuzz._diagnosis.tables import through

_BEST = 4
_MOST_EDGES = 600
_MOST_PAIRS = 2**19
_MOST_PROBES = 4
_POOL_ELEMENTS = 2**22
_LARGEST_EXPONENT = 300.0


def terms(evidence: Evidence, block: Block, probe: int) -> Floats:
    """`[keys + 1, channels + 1]`: w·(v - o), then w. The last row is the sink's."""
    truth, channels = evidence.truth, evidence.channels
    peak = truth.logits(evidence.own, probe)[evidence.visible[probe] > 0].max()
    logits = np.append(truth.logits(block, probe), truth.sinks[probe]) - peak
    weights = np.exp(logits.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
    found = np.zeros((len(logits), len(channels) + 1))
    found[:-1, :-1] = block.values(int(truth.v_heads[probe]), channels)
    found[:, :-1] -= evidence.out[probe, channels]
    found[:, :-1] /= np.abs(evidence.out[probe, channels]).max()
    found[:, -1] = 1
    found *= weights[:, None]
    found[np.isnan(found)] = 0
    return found


def before(rows: Floats) -> Floats:
    """Entry i is the sum of `rows[:i]`."""
    return np.concatenate([np.zeros_like(rows[:1]), rows.cumsum(0)])


def after(rows: Floats) -> Floats:
    """Entry i is the sum of `rows[i:]`. Subtracting from a total would lose the light keys."""
    return before(rows[::-1])[::-1]


def distance(sums: Floats) -> Floats:
    squares: Floats = np.square(sums[..., :-1] / sums[..., -1:]).sum(-1)
    return np.nan_to_num(squares, nan=np.inf)


def pair_distance(left: Floats, right: Floats) -> Floats:
    """`distance` of every sum of one row of each."""
    a, b = left[:, :-1], right[:, :-1]
    squares = np.square(a).sum(1)[:, None] + np.square(b).sum(1) + 2 * a @ b.T
    shares: Floats = squares / np.square(left[:, -1:] + right[:, -1])
    return np.nan_to_num(shares, nan=np.inf)


def best(distances: Floats, most: int = _BEST) -> list[int]:
    """Flat indices of the nearest, and of the first and last that are nearly as near."""
    flat = distances.ravel()
    nearest = np.argpartition(flat, min(most, len(flat)) - 1)[:most]
    nearest = nearest[np.argsort(flat[nearest], kind="stable")]
    close = np.flatnonzero(flat <= 2 * flat[nearest[0]])
    return list(dict.fromkeys([*nearest.tolist(), *close[:1].tolist(), *close[-1:].tolist()]))


class Scans:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.truth, self.visible = evidence, evidence.truth, evidence.visible
        usable = [p for p in evidence.wrong if np.isfinite(evidence.out[p]).all()]
        few = _MOST_PROBES if len(evidence.span) < 2**14 else 1
        self.probes = [p for p in usable if evidence.out[p, evidence.channels].any()][:few]
        every = [terms(evidence, evidence.own, probe) for probe in self.probes]
        self.table = [each[:-1] for each in every]
        self.sinks = [each[-1] for each in every]
        self.seen = [
            t * self.visible[p][:, None] for p, t in zip(self.probes, self.table, strict=True)
        ]
        self.before = [
            before(rows) + sink for rows, sink in zip(self.seen, self.sinks, strict=True)
        ]
        self.after = [after(rows) for rows in self.seen]

    def guesses(self) -> Iterator[Guess]:
        if self.probes[:1] == [0]:
            yield from self._single_keys()
            yield from self._edges()
            yield from self._ranges()

    def _changed(self, start: int, end: int, times: int) -> Guess:
        counts = self.visible.copy()
        counts[:, start:end] *= times
        return Guess(self.truth.counting(counts))

    def _single_keys(self) -> Iterator[Guess]:
        outside = np.where(self.visible[0] > 0, 0, np.inf)
        for times in (0, 2):
            sums = (
                head[:-1] + times * rows + tail[1:]
                for head, rows, tail in zip(self.before, self.seen, self.after, strict=True)
            )
            for key in best(sum(map(distance, sums), outside)):
                yield self._changed(key, key + 1, times)
        for key in best(distance(self.before[0][-1] + self.table[0])):
            counts = self.visible.copy()
            counts[:, key] = 1
            yield Guess(self.truth.counting(counts))

    def _edges(self) -> Iterator[Guess]:
        """One edge anywhere, or a window that slid. Other queries follow in several ways."""
        evidence, sink = self.evidence, self.sinks[0]
        table = self.table[0] * ~evidence.holes[0, :, None]
        first, last = evidence.first, evidence.last
        low, high = int(first[0]), int(last[0])
        for index in best(distance(table[low:].cumsum(0) + sink)):
            end = low + index
            moved = last + end - high
            for edge in (moved, np.minimum(moved, evidence.kv_len - 1), end):
                yield Guess(seeing(evidence, first, edge))
            yield Guess(seeing(evidence, first, np.minimum(last, end)))
            if end >= evidence.kv_len:
                tail = evidence.between(evidence.kv_len, end)
                yield Guess(self.truth.counting(self.visible + tail))
        if high < evidence.kv_len - 1 and len(table) > evidence.kv_len:
            for index in best(distance(self.before[0][-1] + table[evidence.kv_len :].cumsum(0))):
                tail = evidence.between(evidence.kv_len, evidence.kv_len + index)
                yield Guess(self.truth.counting(self.visible + tail))
        for start in best(distance(after(table[: high + 1])[:-1] + sink)):
            yield Guess(seeing(evidence, start, last))
            yield Guess(seeing(evidence, np.maximum(first, start), last))
            yield Guess(seeing(evidence, evidence.positions - evidence.positions[0] + start, last))
        if evidence.layer.window:
            sums, ends = before(table), np.arange(1, len(table) + 1)
            starts = (ends - 1 - high + evidence.positions[0] + 1 - evidence.layer.window).clip(0)
            for end in best(distance(sums[ends] - sums[starts] + sink)):
                yield Guess(shifted(evidence, end - high, end - high))
                yield Guess(
                    self.truth.counting(mask_for_length(evidence, evidence.kv_len + end - high))
                )

    def _ranges(self) -> Iterator[Guess]:
        """Keys before one edge and keys from another on: a gap between them, or an overlap."""
        edges = self._likely_edges()

        def distances(ends: Ints, starts: Ints) -> Floats:
            pairs = zip(self.before, self.after, strict=True)
            return np.asarray(sum(pair_distance(a[ends], b[starts]) for a, b in pairs))

        everywhere = np.arange(edges[0], edges[-1] + 1)
        for rank, index in enumerate(best(distances(edges, edges))):
            end, start = (int(edges[each]) for each in divmod(index, len(edges)))
            yield self._changed(min(end, start), max(end, start), 0 if end < start else 2)
            if len(edges) < len(everywhere) and not rank:
                end = int(everywhere[distances(everywhere, np.array([start])).argmin()])
                start = int(everywhere[distances(np.array([end]), everywhere).argmin()])
                yield self._changed(min(end, start), max(end, start), 0 if end < start else 2)

    def _likely_edges(self) -> Ints:
        low, high = int(self.evidence.first[0]), int(self.evidence.last[0]) + 1
        if high - low < _MOST_EDGES:
            return np.arange(low, high + 1)
        heavy = np.argsort(-self.seen[0][:, -1])[:16]
        unit = min((u for u in units(self.evidence) if (high - low) // u < 300), default=high)
        edges = [heavy, heavy + 1, np.arange(0, high, unit), evenly(np.arange(low, high + 1), 200)]
        return np.unique(np.concatenate(edges).clip(low, high))

    def foreign_pages(self, pool: Block) -> Iterator[Guess]:
        """One entry of the table named another page."""
        evidence, size = self.evidence, self.evidence.call.pool.page_size
        if self.probes[:1] != [0]:
            return
        low, high = int(evidence.first[0]), int(evidence.last[0])
        others = terms(evidence, pool, 0)[:-1].reshape(-1, size, len(evidence.channels) + 1)
        inner = np.arange(low // size + 1, high // size)
        for places in (inner, np.array([low // size]), np.array([high // size])):
            if not 0 < len(places) * len(others) <= _MOST_PAIRS:
                continue
            taken = self.visible[0, places[0] * size : (places[0] + 1) * size]
            rest = self.before[0][places * size] + self.after[0][(places + 1) * size]
            for index in best(pair_distance(rest, (others * taken[:, None]).sum(1))):
                place, other = divmod(index, len(others))
                pages = evidence.pages.copy()
                pages[places[place]] = pool.slots[other * size] // size
                if reading := through(evidence, evidence.call.slots_of(pages, evidence.span)):
                    yield Guess(reading)

    def foreign_slots(self, pool: Block) -> Iterator[Guess]:
        """One more slot, or one in place of the first, the last or the heaviest key."""
        if self.probes[:1] != [0]:
            return
        evidence, others = self.evidence, terms(self.evidence, pool, 0)[:-1]
        heaviest = int(self.seen[0][:, -1].argmax())
        for key in dict.fromkeys([None, int(evidence.first[0]), int(evidence.last[0]), heaviest]):
            counts, added = self.visible.copy(), np.ones_like(self.visible[:, :1])
            rest = self.before[0][-1]
            if key is not None:
                rest = self.before[0][key] + self.after[0][key + 1]
                counts[:, key], added = 0, self.visible[:, key, None]
            for index in best(distance(rest + others), 2):
                yield Guess(self.truth.counting(counts, Part(pool.take([index]), added)))


def pool_sample(evidence: Evidence) -> Block:
    """The whole pool if it is small; otherwise the pages that a slip is likeliest to reach."""
    call = evidence.call
    size, total = call.pool.page_size, call.pool.pages
    most = max(1, min(_POOL_ELEMENTS // call.slot_elements, 4 * DECOY_PERIOD) // size)
    own = evidence.pages[::-1]
    likely = [
        np.array([0, total - 1]),
        call.timeline.pages[:most],
        own + 1,
        own - 1,
        np.arange(min(total, most)),
    ]
    pages, firsts = np.unique(np.concatenate(likely) % total, return_index=True)
    pages = np.sort(pages[np.argsort(firsts)][:most])
    slots = (pages[:, None] * size + np.arange(size)).ravel()
    return Block(slots, *call.vectors_in(slots))
