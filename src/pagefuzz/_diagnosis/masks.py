"""Guesses that the kernel took the wrong positions of the row's own table."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.call import evenly
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.reading import Guess, Part, Reading
from pagefuzz.scenario._geometry import ceil_div

TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_STAND_INS = (0.0, -1e4, -5e4)
_OTHER_ROWS = 6


def units(evidence: Evidence) -> list[int]:
    """Sizes that a kernel may cut the context into."""
    pool = evidence.call.pool
    sizes = {pool.page_size, pool.page_size * pool.pages_per_block, *TILES}
    return sorted(size for size in sizes if 1 < size < 2 * len(evidence.span))


def seeing(evidence: Evidence, first: Ints | int, last: Ints | int) -> Reading:
    return evidence.truth.counting(evidence.between(first, last) * ~evidence.holes)


def mask_for_length(evidence: Evidence, kv_len: int) -> Ints:
    if evidence.has_mask:
        return evidence.visible * (evidence.span < kv_len)
    layer, positions = evidence.layer, evidence.positions + kv_len - evidence.kv_len
    return evidence.between(*evidence.edges(positions, kv_len, layer.window, layer.causal))


def named_masks(evidence: Evidence) -> Iterator[Guess]:
    """Masks that have a cause with a name."""
    call, layer, truth = evidence.call, evidence.layer, evidence.truth

    def with_options(window: int | None, causal: bool) -> Reading:
        return truth.counting(evidence.seen_by(replace(layer, window=window, causal=causal)))

    if layer.window:
        yield Guess(with_options(None, layer.causal), "option_ignored", "no window")
    text = "no causal mask" if layer.causal else "a causal mask"
    yield Guess(with_options(layer.window, not layer.causal), "option_ignored", text)
    for other in call.inputs.layers:
        if other.window and other.window != layer.window:
            yield Guess(with_options(other.window, layer.causal), "", f"layer {other.id}'s window")
    if evidence.q_len > 1 and not evidence.has_mask:
        offsets = evidence.positions - (evidence.kv_len - evidence.q_len)
        edges = evidence.edges(offsets, evidence.kv_len, layer.window, layer.causal)
        yield Guess(seeing(evidence, *edges), "", "a mask that is aligned top-left")
    for row in other_rows(evidence):
        counts = mask_for_length(evidence, int(call.kv_lens[row]))
        yield Guess(truth.counting(counts))


def other_rows(evidence: Evidence) -> list[int]:
    row, kv_lens = evidence.row, evidence.call.kv_lens
    likely = [0, row - 1, row + 1, int(kv_lens.argmax()), int(kv_lens.argmin())]
    wrapped = [row % 2**bits for bits in range(1, 12)]
    rows = dict.fromkeys([*likely, *wrapped, *evenly(np.arange(len(kv_lens)), _OTHER_ROWS)])
    return [int(each) for each in rows if each != row and 0 <= each < len(kv_lens)]


def slipped_edges(evidence: Evidence) -> Iterator[Guess]:
    """Edges that are off by one: the simplest of all accounts."""
    for start, end in ((0, -1), (0, 1), (1, 0), (-1, 0), (1, 1), (-1, -1)):
        yield Guess(shifted(evidence, start, end))
    first, last, end = evidence.first, evidence.last, evidence.kv_len - 1
    yield Guess(seeing(evidence, first + 1, last))
    yield Guess(seeing(evidence, first, np.minimum(last + 1, end)))
    yield Guess(seeing(evidence, first, np.minimum(last, end - 1)))


def shifted(evidence: Evidence, start: int, end: int) -> Reading:
    window = evidence.layer.window
    first = evidence.first
    if window:
        first = start + (first if evidence.has_mask else evidence.positions + 1 - window)
    return seeing(evidence, first, evidence.last + end)


def rounded_edges(evidence: Evidence) -> Iterator[Guess]:
    """Edges that fall on a page, tile or split, or where another query's do."""
    first, last, kv_len = evidence.first, evidence.last, evidence.kv_len
    layer, truth, context = evidence.layer, evidence.truth, kv_len - evidence.q_len
    for position in (context, kv_len - 1):
        low, high = evidence.edges(np.array([position]), kv_len, layer.window, layer.causal)
        for edges in ((low, last), (np.maximum(first, low), last), (first, high), (low, high)):
            yield Guess(seeing(evidence, *edges))
    yield Guess(seeing(evidence, first, context - 1))
    yield Guess(seeing(evidence, np.maximum(first, context), last))
    if layer.window and not layer.causal:
        yield Guess(
            seeing(evidence, first, np.minimum(last, evidence.positions + layer.window - 1))
        )
    for unit in units(evidence):
        whole = ceil_div(kv_len, unit) * unit
        tile_end = last // unit * unit + unit - 1
        query_tile_end = context + (last - context) // unit * unit + unit - 1
        for end in (
            np.minimum(last, kv_len // unit * unit - 1),
            np.minimum(last, whole - unit - 1),
            np.minimum(tile_end, kv_len - 1),
            np.minimum(query_tile_end, kv_len - 1),
            tile_end,
        ):
            yield Guess(seeing(evidence, first, end))
        yield Guess(truth.counting(mask_for_length(evidence, whole)))
        yield Guess(truth.counting(evidence.visible + evidence.between(kv_len, whole - 1)))
        for start in (first // unit * unit, -(-first // unit) * unit):
            yield Guess(seeing(evidence, start, last))
        for offset in (0, unit - 1):
            periodic = (evidence.span % unit == offset) & (evidence.span > 0)
            yield Guess(truth.counting(evidence.visible * ~periodic))
            yield Guess(truth.counting(evidence.visible + evidence.visible * periodic))


def unmasked_logits(evidence: Evidence) -> Iterator[Guess]:
    """Hidden keys that were given a finite logit in place of minus infinity."""
    lse = evidence.answer(evidence.truth, 0)[0][-1]
    ends = {ceil_div(evidence.kv_len, unit) * unit for unit in (1, *units(evidence))}
    window = evidence.layer.window or evidence.kv_len
    starts = {0, max(0, evidence.kv_len - evidence.q_len + 1 - window)}
    for end in sorted({min(end, len(evidence.span)) for end in ends} | {len(evidence.span)}):
        for start in sorted(starts):
            hidden = evidence.between(start, end - 1) * (1 - evidence.visible)
            for logit in _STAND_INS if hidden[0].any() else ():
                if logit > lse - 20:
                    if logit and evidence.lse is not None:
                        logit = float(evidence.lse[0] - np.log(hidden[0].sum()))
                    part = Part(evidence.own, hidden, logit)
                    yield Guess(evidence.truth.counting(evidence.visible, part))
