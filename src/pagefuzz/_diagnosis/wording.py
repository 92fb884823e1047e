"""Sentences about positions and slots. Pages go by their ids in the pool."""

from typing import NamedTuple

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.row import FailedRow
from pagefuzz._harness.wording import slot_owner
from pagefuzz.scenario._features import OPTIONS

FOREIGN, MASKED = "read_foreign_slots", "saw_masked_keys"
TWICE, MISSED = "counted_twice", "missed_keys"
_WITHOUT_ITEMS = {
    FOREIGN: "read memory that it does not own",
    MASKED: "saw at least one key that its mask hides",
    TWICE: "counted at least one key more than once",
    MISSED: "missed at least one of its keys",
}
_MOST_RUNS = 4


class KeyClaim(NamedTuple):
    kind: str
    items: Ints  # the positions, or foreign slots, that the output singles out: maybe none
    is_all: bool

    def named(self, names: str) -> str:
        return names if self.is_all else f"at least {names}"


def listed(noun: str, numbers: Ints) -> str:
    """Such as "positions 3, 8 to 11 and 20"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    if len(runs) > _MOST_RUNS:
        return f"{len(numbers)} {noun}s between {numbers[0]} and {numbers[-1]}"
    names = [
        name
        for run in runs
        for name in (map(str, run) if len(run) < 3 else [f"{run[0]} to {run[-1]}"])
    ]
    text = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    return f"{noun}{'s' * (len(numbers) > 1)} {text}"


def sentence(row: FailedRow, claims: list[KeyClaim], repeats: int) -> str:
    first, last = claims[0], claims[-1]
    text = _clause(row, first, repeats)
    if first.kind == TWICE and last.kind == MISSED and len(first.items):
        text = f"read {first.named(listed('position', first.items))} again"
    if first.kind in (FOREIGN, TWICE) and last.kind == MISSED and len(last.items):
        return f"{text}, in place of {last.named(listed('position', last.items))}"
    return text if first is last else f"{text}, and {_clause(row, last, repeats)}"


def _clause(row: FailedRow, claim: KeyClaim, repeats: int) -> str:
    kind, items, _ = claim
    if not len(items):
        return _WITHOUT_ITEMS[kind]
    if kind == FOREIGN:
        return f"read {claim.named(_slots(row, items))}"
    what = claim.named(listed("position", items))
    if kind == MISSED:
        return f"did not see {what}{_place_in_page(row, items)}"
    if kind == TWICE:
        return f"counted {what} {'twice' if repeats == 2 else 'more than once'}"
    allowed = row.seen_by(row.with_only())[0, items]
    rules = [
        f"the {option.noun}"
        for option in OPTIONS
        if (row.seen_by(row.with_only(option))[0, items] < allowed).any()
    ]
    if not allowed.all():
        rules.append(f"its {row.mask_name}" if row.has_mask else "the causal mask")
    return f"saw {what}, which {' and '.join(rules)} hide{'s' * (len(rules) == 1)}"


def _place_in_page(row: FailedRow, positions: Ints) -> str:
    size = row.call.pool.page_size
    pages, slots = np.divmod(row.kv.slots[positions], size)
    if (pages != pages[0]).any():
        return ""
    if len(slots) == 1 and (ranks := row.layer.cp_size):
        return f", in slot {slots[0] // ranks} of page {pages[0]} on rank {slots[0] % ranks}"
    if len(slots) > 1 or size == 1:
        return f", {'the whole of' if len(slots) == size > 1 else 'in'} page {pages[0]}"
    place = {0: "the first", size - 1: "the last"}.get(int(slots[0]), f"in slot {slots[0]}")
    return f", {place} of page {pages[0]}"


def _slots(row: FailedRow, flat_slots: Ints) -> str:
    call = row.call
    pages, slots = np.divmod(flat_slots, call.pool.page_size)
    if (pages != pages[0]).any():
        return f"{len(slots)} slots that it does not own, in {listed('page', np.unique(pages))}"
    owners = {
        slot_owner(call.scenario, call.step, call.layer.pool, int(pages[0]), int(slot))
        for slot in (slots[0], slots[-1])
    }
    if len(slots) > 1:
        owners = {owner.partition(" (")[0] for owner in owners}
    owner = owners.pop() if len(owners) == 1 else "which it does not own"
    return f"{listed('slot', slots)} of page {pages[0]}, {owner}"
