"""Guesses that the kernel looked its keys up in the wrong place, or with old metadata."""

from collections.abc import Iterator

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.row import MANY_BITS, FailedRow
from pagefuzz._diagnosis.variant import KV, Guess, Read
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._types import EVICTED

# Widest first: the first page id that 8 bits lose is lost by 7 too.
_ID_BITS = (16, 15, 12, 11, 10, 8, 7)


def reading(
    row: FailedRow, slots: Ints, counts: Ints, text: str = "", kind: str = ""
) -> Iterator[Guess]:
    """The guess that position i was read from `slots[i]`, unless that is too much to fetch."""
    moved = (slots != row.kv.slots) & counts.any(0)
    if not moved.any():
        yield row.counting(counts, kind, text)
    elif row.affords(int(moved.sum()) * row.call.slot_elements):
        kv = KV(slots[moved], *row.call.vectors_in(slots[moved]), row.keys[moved])
        yield Guess(row.correct.counting(counts * ~moved, Read(kv, counts[:, moved])), kind, text)


def stale_metadata(row: FailedRow) -> Iterator[Guess]:
    call, own = row.call, row.kv.slots
    for earlier in call.earlier_batches:
        if row.index >= len(earlier.rows):
            continue
        old, longest = earlier.rows[row.index], max(each.kv_len for each in earlier.rows)
        old_counts = row.seen_at_length(old.kv_len)
        old_slots = call.slots_of(earlier.table[row.index], row.keys)
        # In a buffer that is refreshed in part, entries past the old row's end are new.
        is_old = row.keys < len(old.pages[row.layer.pool]) * call.pool.page_size
        for what, slots, counts in (
            ("lengths", own, old_counts),
            ("page table", old_slots, row.visible),
            ("lengths and page table", old_slots, old_counts),
            ("page table", np.where(is_old, old_slots, own), row.visible),
            ("longest length", own, row.visible * (row.keys < longest)),
        ):
            yield from reading(row, slots, counts, f"the {what} {earlier.when}", "stale_metadata")


def wrong_tables(row: FailedRow) -> Iterator[Guess]:
    call, tried = row.call, {row.kv.slots.tobytes()}
    for text, slots in _wrong_slots(row):
        if slots.tobytes() not in tried:
            tried.add(slots.tobytes())
            yield from reading(row, slots, row.visible, text)
    for other in row.other_rows():
        if (kv_len := int(call.kv_lens[other])) != row.kv_len:
            slots, counts = call.slots_of(call.table[other], row.keys), row.seen_at_length(kv_len)
            yield from reading(row, slots, counts, f"row {other}'s length and page table")


def _wrong_slots(row: FailedRow) -> Iterator[tuple[str, Ints]]:
    call, keys = row.call, row.keys
    for text, pages in _wrong_pages(row):
        yield text, call.slots_of(pages, keys)
    size, total = call.pool.page_size, call.pool.pages * call.pool.page_size
    others = {size * call.pool.pages_per_block, 1, 16, 2 ** (size.bit_length() - 1)}
    others |= {2 ** (size - 1).bit_length(), *(pool.page_size for pool in call.scenario.pools)}
    for other in sorted(others - {size}):
        pages, offsets = row.pages[(keys // other).clip(max=len(row.pages) - 1)], keys % other
        for slots in (
            pages * size + offsets % size,
            pages * size + offsets,
            pages * other + offsets,
        ):
            yield f"a page size of {other}", slots % total
    yield "", row.kv.slots // size * size + (keys & (size - 1))


def _wrong_pages(row: FailedRow) -> Iterator[tuple[str, Ints]]:
    """Page tables that it may have used, each with its cause if that is worth naming."""
    call, pages = row.call, row.pages
    entries, per_block = np.arange(len(pages)), call.pool.pages_per_block
    yield "pages that follow on from its first", pages[0] + entries
    for other in row.other_rows():
        yield f"row {other}'s page table", call.table[other]
    for pool, timeline in enumerate(call.inputs.timelines):
        yield f"pool {pool}'s page table", timeline.table(call.step)[row.index]
    for bits in _ID_BITS:
        yield f"page ids cut to {bits} bits", pages % 2**bits
        signed = (pages + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        yield f"page ids cut to {bits} bits, with a sign" * (bits % 8 == 0), signed
    page_stride = call.cache.actual.k.stride(0)
    for bits in (30, 31, 32):  # An offset that overflows.
        yield "", pages * page_stride % 2**bits // page_stride
    yield "block ids in place of page ids", pages // per_block
    yield "block ids in place of page ids", pages[::per_block] // per_block
    yield "", pages // per_block * per_block
    yield "", pages // per_block + entries % per_block
    held = call.held_pages(row.index)
    yield "a table without its evicted entries", pages[(held == EVICTED).sum() :]
    yield "its pages in rising order", np.append(np.sort(pages[: len(held)]), pages[len(held) :])
    yield "", pages.clip(min=0)
    for fixed in (0, call.pool.scratch_page, pages[0]):
        yield "", 0 * pages + fixed
    for step in (-1, 1):
        yield "", pages + step
        yield "", pages.take(entries + step, mode="clip")
    needed = ceil_div(int(call.kv_lens.max()), call.pool.page_size)
    for width in sorted({needed, len(held), len(pages) - 1, len(pages) + 1}):
        strided = call.table.take((row.index * width + entries) % call.table.size)
        yield f"a page table {width} entries wide", strided
    for bits in range(1, len(pages).bit_length()):
        yield "", pages[entries % 2**bits]
        yield "", pages[entries.clip(max=2**bits - 1)]


def k_or_v_alone(row: FailedRow, lookups: list[Guess]) -> Iterator[Guess]:
    """Each guess's wrong slots, but for the keys alone or the values alone."""
    for own, *others in (guess.variant.reads for guess in lookups):
        moved = (own.counts != row.visible).any(0)
        if len(others) != 1 or moved.sum() != len(others[0].kv.slots):
            continue
        (kv, counts, _), halves = others[0], []
        # One key's logit is one number, which some slot would match by chance.
        if counts[0].sum() > 1 or row.lse is not None:
            halves.append(("keys", kv.k, row.kv.v[moved], MANY_BITS))
        # One or two of its own values are also what wrong weights would leave.
        taken = np.union1d(kv.slots[counts[0] > 0], own.kv.slots[own.counts[0] > 0])
        if len(taken) > 2 or not np.isin(taken, own.kv.slots[row.visible[0] > 0]).all():
            halves.append(("values", row.kv.k[moved], kv.v, 0))
        for name, k, v, bits in halves:
            mixed = row.correct.counting(own.counts, Read(KV(kv.slots, k, v, kv.positions), counts))
            yield Guess(mixed, "read_foreign_slots", f"took {name} from the wrong slots", bits)
