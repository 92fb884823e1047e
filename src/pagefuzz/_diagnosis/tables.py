"""Guesses that the kernel looked its keys up in the wrong place, or with old metadata."""

from collections.abc import Iterator

import numpy as np

from pagefuzz._data.timeline import row_columns
from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.evidence import MANY_BITS, Evidence
from pagefuzz._diagnosis.masks import mask_for_length, other_rows
from pagefuzz._diagnosis.reading import Block, Guess, Part, Reading
from pagefuzz._harness.staging import Staged
from pagefuzz.scenario._types import EVICTED

_EARLIER_STEPS = 3
# Widest first: the first page id that 8 bits lose is lost by 7 too.
_WRAPS = (16, 15, 12, 11, 10, 8, 7)


def through(evidence: Evidence, slots: Ints, counts: Ints | None = None) -> Reading | None:
    """Position i was read from `slots[i]`. None if that is too much to fetch."""
    counts = evidence.visible if counts is None else counts
    moved = (slots != evidence.own.slots) & counts.any(0)
    if not moved.any():
        return evidence.truth.counting(counts)
    block = evidence.fetch(slots[moved], evidence.span[moved])
    if block is None:
        return None
    return evidence.truth.counting(counts * ~moved, Part(block, counts[:, moved]))


def stale_metadata(evidence: Evidence) -> Iterator[Guess]:
    call, row = evidence.call, evidence.row
    for when, staged, table, kv_lens in earlier_batches(evidence):
        if row >= len(kv_lens):
            continue
        counts = mask_for_length(evidence, int(kv_lens[row]))
        slots = call.slots_of(table[row], evidence.span)
        # In a buffer that is refreshed in part, entries past the old row's end are new.
        held = (
            evidence.span < len(staged.batch.rows[row].pages[call.layer.pool]) * call.pool.page_size
        )
        longest = max(each.kv_len for each in staged.batch.rows)
        for what, reading in (
            ("lengths", evidence.truth.counting(counts)),
            ("page table", through(evidence, slots)),
            ("lengths and page table", through(evidence, slots, counts)),
            ("page table", through(evidence, np.where(held, slots, evidence.own.slots))),
            (
                "longest length",
                evidence.truth.counting(evidence.visible * (evidence.span < longest)),
            ),
        ):
            if reading:
                yield Guess(reading, "stale_metadata", f"the {what} {when}")


def earlier_batches(evidence: Evidence) -> Iterator[tuple[str, Staged, Ints, Ints]]:
    call = evidence.call
    stage, pool = call.recording.stage, call.layer.pool
    if bucket := call.scenario.steps[call.step].bucket:
        staged = stage.captures[bucket]
        table = staged.image.metadata[f"page_tables[{pool}]"].cpu().long().numpy()
        yield "at capture", staged, table, np.array([row.kv_len for row in staged.batch.rows])
    recent = range(call.step - 1, max(-1, call.step - 1 - _EARLIER_STEPS), -1)
    alike = [
        step for step in range(call.step) if len(stage.steps[step].batch.rows) == len(call.table)
    ]
    for step in dict.fromkeys([*recent, *alike[:1], *alike[-1:], *range(call.step)[:1]]):
        kv_lens = row_columns(call.scenario.steps[step])[1]
        yield f"of step {step}", stage.steps[step], call.timeline.steps[step].table, kv_lens


def wrong_tables(evidence: Evidence) -> Iterator[Guess]:
    call, tried = evidence.call, {evidence.own.slots.tobytes()}
    for text, slots in _slot_maps(evidence):
        if slots.tobytes() not in tried and (reading := through(evidence, slots)):
            tried.add(slots.tobytes())
            yield Guess(reading, "", text)
    for row in other_rows(evidence):
        kv_len, slots = int(call.kv_lens[row]), call.slots_of(call.table[row], evidence.span)
        counts = mask_for_length(evidence, kv_len)
        if kv_len != evidence.kv_len and (reading := through(evidence, slots, counts)):
            yield Guess(reading, "", f"row {row}'s length and page table")


def _slot_maps(evidence: Evidence) -> Iterator[tuple[str, Ints]]:
    call, span = evidence.call, evidence.span
    for text, pages in _page_lists(evidence):
        yield text, call.slots_of(pages, span)
    size, total = call.pool.page_size, call.pool.pages * call.pool.page_size
    others = {size * call.pool.pages_per_block, 1, 16, 2 ** (size.bit_length() - 1)}
    others |= {2 ** (size - 1).bit_length(), *(pool.page_size for pool in call.scenario.pools)}
    for other in sorted(others - {size}):
        pages = evidence.pages[(span // other).clip(max=len(evidence.pages) - 1)]
        text = f"a page size of {other}"
        yield text, (pages * size + span % other % size) % total
        yield text, (pages * size + span % other) % total
        yield text, (pages * other + span % other) % total
    yield "", evidence.own.slots // size * size + (span & (size - 1))


def _page_lists(evidence: Evidence) -> Iterator[tuple[str, Ints]]:
    call, pages, row = evidence.call, evidence.pages, evidence.row
    places, span = np.arange(len(pages)), call.pool.pages_per_block
    yield "pages that follow on from its first", pages[0] + places
    for other in other_rows(evidence):
        yield f"row {other}'s page table", call.table[other]
    for index, timeline in enumerate(call.inputs.timelines):
        if row < len(table := timeline.steps[call.step].table):
            yield f"pool {index}'s page table", table[row]
    page_stride = call.cache.actual.k.stride(0)
    for bits in _WRAPS:
        yield f"page ids cut to {bits} bits", pages % 2**bits
        signed = (pages + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        yield f"page ids cut to {bits} bits, with a sign" * (bits % 8 == 0), signed
    for bits in (30, 31, 32):
        yield "", pages * page_stride % 2**bits // page_stride
    yield "block ids in place of page ids", pages // span
    yield "block ids in place of page ids", pages[::span] // span
    yield "", pages // span * span
    yield "", pages // span + places % span
    held = call.held_pages(row)
    holes = int((held == EVICTED).sum())
    yield "a table without its evicted entries", pages[holes:] if holes < len(pages) else pages
    yield (
        "its pages in rising order",
        np.concatenate([np.sort(pages[: len(held)]), pages[len(held) :]]),
    )
    yield "", pages.clip(min=0)
    for fixed in (0, call.pool.scratch_page, pages[0]):
        yield "", 0 * pages + fixed
    for step in (-1, 1):
        yield "", pages + step
        yield "", pages[(places + step).clip(0, len(pages) - 1)]
    flat = call.table.ravel()
    needed = -(-int(call.kv_lens.max()) // call.pool.page_size)
    for width in sorted({needed, len(held), len(pages) - 1, len(pages) + 1}):
        yield f"a page table {width} entries wide", flat[(row * width + places) % len(flat)]
    for bits in range(1, len(pages).bit_length()):
        yield "", pages[places % 2**bits]
        yield "", pages[places.clip(max=2**bits - 1)]


def one_half(evidence: Evidence, guess: Guess) -> Iterator[Guess]:
    """The same wrong table, but for the keys alone or the values alone."""
    own, *extra = guess.reading.parts
    moved = (own.counts != evidence.visible).any(0)
    if len(extra) != 1 or moved.sum() != len(extra[0].block.slots):
        return
    block, counts, _ = extra[0]
    for name, k, v in (
        ("keys", block.k, evidence.own.v[moved]),
        ("values", evidence.own.k[moved], block.v),
    ):
        # One key's logit is one number, which some slot or other would match.
        if name == "keys" and counts[0].sum() < 2 and evidence.lse is None:
            continue
        # One or two of its own values are also what wrong weights would leave.
        taken = np.union1d(block.slots[counts[0] > 0], own.block.slots[own.counts[0] > 0])
        due = own.block.slots[evidence.visible[0] > 0]
        if name == "values" and len(taken) <= 2 and np.isin(taken, due).all():
            continue
        half = Part(Block(block.slots, k, v, block.positions), counts)
        reading = evidence.truth.counting(own.counts, half)
        yield Guess(
            reading,
            "read_foreign_slots",
            f"took {name} from the wrong slots",
            MANY_BITS * (name == "keys"),
        )
