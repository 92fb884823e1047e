"""Faults in where keys were looked up, and with which step's metadata."""

from types import SimpleNamespace

import building
from faulty import PLAIN, batch, diagnosis, diagnosis_of, said

from pagefuzz.backends.tiled import Tiled

LAYERS, POOLS = [building.layer(head_dim=64)], [building.pool(16)]


def test_a_slot_past_the_end():
    assert said(batch((1, 21), data=PLAIN), kv_len=lambda kv_len, row: kv_len + 1) == (
        "read_foreign_slots",
        "row 0, head 0 read slot 5 of page 2, past the end of request 0",
    )


def test_one_slot_of_another_request_is_named_and_marked():
    def slip(slots, row):
        return slots.masked_fill((row.keys == 9) & (row.number == 1), 21)

    found = diagnosis(batch((1, 40), (1, 30), data=PLAIN), slots=slip)
    assert found.text == (
        "row 1, head 0 read slot 5 of page 1, which request 0 owns (position 5), "
        "in place of position 9"
    )
    assert (found.kind, found.page, found.slot) == ("read_foreign_slots", 1, 5)


def test_one_wrong_entry():
    two_rows = batch((1, 40), (1, 70), data=PLAIN)
    assert said(two_rows, pages=lambda pages, row: pages.masked_fill(pages == 6, 2)) == (
        "read_foreign_slots",
        "row 1, head 0 read slots 0 to 15 of page 2, which request 0 owns, "
        "in place of positions 32 to 47",
    )


def test_another_rows_table():
    two_rows = batch((1, 40), (1, 40), data=PLAIN)
    assert said(two_rows, pages=lambda pages, row: row.call.page_table[0]) == (
        "read_foreign_slots",
        "row 1, head 2 read 40 slots that it does not own, in pages 1 to 3, in place of "
        "positions 0 to 39; this is the answer for row 0's page table",
    )


def test_values_alone_from_the_wrong_pages():
    assert said(batch((1, 40)), v_cache=lambda cache, row: cache.roll(1, 0)) == (
        "read_foreign_slots",
        "row 0, head 0 took values from the wrong slots",
    )


def test_the_widest_integer_that_loses_a_page_id_is_named():
    step = building.eager(building.row(0, 1, 1, [256]))
    history = building.scenario(step, layers=LAYERS, pools=[building.pool(16, 257)])
    assert said(history, pages=lambda pages, row: pages % 256)[1].endswith("cut to 8 bits")


def test_its_own_pages_in_another_order_are_not_a_wrong_mask():
    step = building.eager(building.row(0, 3, 9, [1, 2, 4, 3, 5]))
    history = building.scenario(step, layers=LAYERS, pools=[building.pool(2, 6)], data=PLAIN)
    assert said(history, pages=lambda pages, row: pages.sort().values)[0] == "read_foreign_slots"


def test_the_lengths_of_an_earlier_step():
    steps = [building.eager(building.row(0, 4, kv_len, [1, 2])) for kv_len in (20, 24)]
    history = building.scenario(*steps, layers=LAYERS, pools=POOLS, data=PLAIN)
    first = {}
    assert said(history, kv_len=lambda kv_len, row: first.setdefault(row.number, kv_len)) == (
        "stale_metadata",
        "row 0, query 0, head 1 did not see positions 17 to 20, in page 2; "
        "this is the answer for the lengths of step 0",
    )


class FrozenLengths(Tiled):
    def plan(self, batch):
        self.frozen = getattr(self, "frozen", batch.kv_lens.clone())
        self.batch = SimpleNamespace(**vars(batch) | {"kv_lens": self.frozen})


def test_the_lengths_at_capture():
    step = building.replay(building.row(0, 1, 9, [3]))
    found = diagnosis_of(
        FrozenLengths, building.scenario(step, layers=LAYERS, pools=POOLS, data=PLAIN)
    )
    assert (found.kind, found.text) == (
        "stale_metadata",
        "row 0, head 0 did not see positions 1 to 8, in page 3; "
        "this is the answer for the lengths at capture",
    )
