"""Names for sets of positions and slots. Pages go by their ids in the pool."""

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._harness.wording import slot_owner

_MOST_RUNS = 4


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


def name_positions(evidence: Evidence, positions: Ints) -> str:
    size, text = evidence.call.pool.page_size, listed("position", positions)
    pages, slots = np.divmod(evidence.own.slots[positions], size)
    if (pages != pages[0]).any():
        return text
    if len(slots) == size:
        return f"{text}, {'in' if size == 1 else 'the whole of'} page {pages[0]}"
    if len(slots) > 1:
        return f"{text}, in page {pages[0]}"
    place = {0: "the first", size - 1: "the last"}.get(int(slots[0]), f"in slot {slots[0]}")
    return f"{text}, {place} of page {pages[0]}"


def name_slots(evidence: Evidence, flat_slots: Ints) -> str:
    call = evidence.call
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
