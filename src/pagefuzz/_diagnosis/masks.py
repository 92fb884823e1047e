"""Guesses that the kernel attended to the wrong positions of the row's own table."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.logits import other_values
from pagefuzz._diagnosis.row import FailedRow
from pagefuzz._diagnosis.variant import Guess, Read
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import OPTIONS
from pagefuzz.scenario._geometry import ceil_div

# What kernels use for minus infinity.
_MASK_VALUES = (0.0, -1e4, -5e4)


def off_by_one(row: FailedRow) -> Iterator[Guess]:
    for start, end in ((0, -1), (0, 1), (1, 0), (-1, 0), (1, 1), (-1, -1)):
        yield shifted(row, start, end)
    first, last, end = row.first, row.last, row.kv_len - 1
    yield row.seeing(first + 1, last)
    yield row.seeing(first, np.minimum(last + 1, end))
    yield row.seeing(first, np.minimum(last, end - 1))


def shifted(row: FailedRow, start: int, end: int) -> Guess:
    """Both edges moved. A first key of 0 moves only as it would for a later query."""
    later, _ = key_range(row.layer, row.positions + start, row.kv_len)
    return row.seeing(np.where(row.first > 0, row.first + start, later), row.last + end)


def wrong_options(row: FailedRow) -> Iterator[Guess]:
    layer = row.layer
    for option in OPTIONS:
        for value, other in other_values(row, option):
            counts = row.seen_by(replace(layer, **{option.field: value}))
            if other is None:
                yield row.counting(counts, "option_ignored", f"no {option.noun}")
            else:
                yield row.counting(counts, text=f"layer {other.id}'s {option.noun}")
    text = "no causal mask" if layer.causal else "a causal mask"
    yield row.counting(row.seen_by(replace(layer, causal=not layer.causal)), "option_ignored", text)
    if row.q_len > 1 and not row.has_mask:
        edges = key_range(layer, row.offsets, row.kv_len)
        yield row.seeing(*edges, "a mask that is aligned top-left")


def misapplied_mask(row: FailedRow) -> Iterator[Guess]:
    """The row's own mask was dropped, or combined wrongly with the layer's rule."""
    if not row.has_mask:
        return

    def by_index(layer: Layer, causal: bool) -> Ints:
        return row.between(*key_range(replace(layer, causal=causal), row.positions, row.kv_len))

    text = f"the causal rule in place of its {row.mask_name}"
    yield row.counting(by_index(row.layer, True), "option_ignored", text)
    yield row.counting(by_index(row.layer, False), "option_ignored", f"no {row.mask_name}")
    on_top = row.visible * row.between(0, row.positions)
    yield row.counting(on_top, text=f"the causal rule on top of its {row.mask_name}")
    for option in OPTIONS:
        without = row.seen_by(replace(row.layer, **{option.field: option.off}))
        text = f"{option.label} that counts by index, not by depth"
        yield row.counting(without * by_index(row.with_only(option), False), text=text)


def misread_mask(row: FailedRow) -> Iterator[Guess]:
    """The batch's mask was read at the wrong place, or is an earlier batch's."""
    call, q_len, kv_len = row.call, row.q_len, row.kv_len
    if call.mask is None:
        return
    for other in row.other_rows():
        if call.q_lens[other] > row.offsets.max():
            lines, text = call.mask[call.starts[other] + row.offsets], f"row {other}'s mask"
            yield row.counting(row.as_counts(lines), text=text)
            if call.q_lens[other] == q_len <= call.kv_lens[other]:
                counts = row.visible.copy()
                counts[:, row.context : kv_len] = lines[:, : call.kv_lens[other]][:, -q_len:]
                yield row.counting(counts, text=text)
    for earlier in call.earlier_batches:
        if earlier.mask is not None and len(earlier.mask) > row.tokens.max():
            counts = row.as_counts(earlier.mask.cpu().numpy()[row.tokens])
            yield row.counting(counts, "stale_metadata", f"the mask {earlier.when}")
    # In a packed mask, a row starts at a byte or within one.
    start = call.starts[row.index]
    bits = np.pad(call.mask[start : start + q_len, :kv_len].ravel(), 7)
    for shift in (*range(-7, 0), *range(1, 8)):
        lines = bits[row.offsets[:, None] * kv_len + np.arange(kv_len) + 7 + shift]
        yield row.counting(row.as_counts(lines))


def lost_ranks(row: FailedRow) -> Iterator[Guess]:
    size = row.layer.cp_size or 0
    for rank in range(size):
        is_own = row.keys % size == rank
        yield row.counting(row.visible * is_own, text=f"the keys of rank {rank} alone")
        if size > 2:
            yield row.counting(row.visible * ~is_own, text=f"no keys from rank {rank}")


def weighed_empty_ranks(row: FailedRow) -> Iterator[Guess]:
    """Each adds a weight of 1 and no value, as a sink would."""
    if (empty := (row.layer.cp_size or 0) - int(row.visible[0].sum())) > 0:
        variant = row.correct.with_layer(sinks=(float(np.log(empty)),) * row.layer.q_heads)
        yield Guess(variant, "wrong_merge", "got an LSE of 0 from a rank on which it sees no key")


def misread_selection(row: FailedRow) -> Iterator[Guess]:
    """Entries of the list were dropped or taken for keys, or the list is another query's."""
    call, width = row.call, row.layer.topk
    if not width:
        return

    def listing(lists: NDArray[np.int32], text: str, kind: str = "") -> Guess:
        counts = row.between(0, -1)
        samples, entries = np.nonzero((lists >= 0) & (lists < counts.shape[1]))
        np.add.at(counts, (samples, lists[samples, entries]), 1)
        return row.counting(counts, kind, text)

    whole = call.selected(call.step)
    own = whole[row.tokens]
    has_ended = (own < 0).cumsum(1) > 0
    yield listing(np.where(has_ended, -1, own), "a selection that ends at its first -1")
    yield listing(own[:, : row.kv_len], "only as many entries as its row has keys")
    for tile in (tile for tile in row.tiles if tile < width):
        yield listing(own[:, :tile], f"the first {tile} entries of its selection")
        yield listing(own[:, : width // tile * tile], "a selection without its last, partial tile")
    for key in (0, row.kv_len - 1):
        yield listing(np.where(own < 0, key, own), f"position {key} in place of each -1")
    start = int(call.starts[row.index])
    for token in {0, row.index, start, start + row.q_len - 1} & {*range(len(whole))}:
        yield listing(whole[0 * row.tokens + token], f"the selection of token {token}")
    for step in range(max(0, call.step - 2), call.step):
        if len(old := call.selected(step)) > row.tokens.max():
            yield listing(old[row.tokens], f"the selection of step {step}", "stale_metadata")


def tile_edges(row: FailedRow) -> Iterator[Guess]:
    """Edges rounded to a page or tile, and a key lost or repeated in every tile."""
    first, last, kv_len, context = row.first, row.last, row.kv_len, row.context
    for tile in row.tiles:
        tile_end = last // tile * tile + tile - 1
        query_tile_end = context + (last - context) // tile * tile + tile - 1
        for end in (tile_end, tile_end.clip(max=kv_len - 1), query_tile_end.clip(max=kv_len - 1)):
            yield row.seeing(first, end)
        yield row.counting(row.seen_at_length(ceil_div(kv_len, tile) * tile))
        for start in (first // tile * tile, -(-first // tile) * tile):
            yield row.seeing(start, last)
        for offset in (0, tile - 1):
            periodic = (row.keys % tile == offset) & (row.keys > 0)
            yield row.counting(row.visible * ~periodic)
            yield row.counting(row.visible + row.visible * periodic)


def finite_mask_values(row: FailedRow) -> Iterator[Guess]:
    """Hidden keys were given a finite logit."""
    # That logit is read off the LSE, so only a wrong output can bear it out.
    if row.channel_errors.max() <= 1:
        return
    lse, width = row.correct.softmax(0, row.channels).lse, len(row.keys)
    ends = {min(ceil_div(row.kv_len, tile) * tile, width) for tile in (1, width, *row.tiles)}
    for end in sorted(ends):
        for start in sorted({0, row.first_key}):
            hidden = row.between(start, end - 1) * (1 - row.visible)
            for logit in _MASK_VALUES:
                if hidden[0].any() and logit > lse - 20:
                    if logit and row.lse is not None:
                        logit = float(row.lse[0] - np.log(hidden[0].sum()))
                    yield Guess(row.correct.counting(row.visible, Read(row.kv, hidden, logit)))
