"""Faults in which keys were taken."""

import pytest
import torch
from faulty import PLAIN, always, batch, diagnosis, said, without

from pagefuzz.scenario import Data


def test_one_lost_key_in_a_long_context_is_named_and_marked():
    found = diagnosis(batch((1, 20), (1, 2049)), keys=without((2048, 2048)))
    assert found.text == "row 1, head 0 did not see position 2048, the first of page 131"
    assert (found.kind, found.position, found.page, found.slot) == ("missed_keys", 2048, 131, 0)


@pytest.mark.parametrize(
    ("spans", "text"),
    [
        ([(32, 47)], "row 0, head 0 did not see positions 32 to 47, the whole of page 3"),
        ([(21, 58)], "row 0, head 2 did not see positions 21 to 58"),
        ([(5, 5), (40, 40), (77, 77)], "row 0, head 3 did not see positions 5, 40 and 77"),
    ],
)
def test_lost_keys(spans, text):
    found = diagnosis(batch((1, 100), data=PLAIN), keys=without(*spans))
    assert (found.kind, found.text, found.position) == ("missed_keys", text, spans[0][0])
    assert found.page is found.slot is None


def test_keys_too_light_to_show_are_not_claimed():
    assert said(batch((1, 3000)), keys=without((2048, 2999))) == (
        "missed_keys",
        "row 0, head 3 did not see at least positions 2052 to 2999",
    )


def test_a_key_whose_value_others_share_is_not_singled_out():
    alike = batch((1, 300), data=Data(queries="flat", values="spiky"))
    found = diagnosis(alike, keys=without((150, 150)))
    assert (found.text, found.position) == ("row 0, head 0 missed at least one of its keys", None)


@pytest.mark.parametrize(
    ("again", "text"),
    [
        ([64], "row 0, head 3 counted position 64 twice"),
        (range(64, 80), "row 0, head 0 counted positions 64 to 79 twice"),
        ([99] * 12, "row 0, head 0 counted position 99 more than once"),
    ],
)
def test_repeated_keys(again, text):
    def repeat(keys, row):
        return torch.cat([keys, torch.tensor(again)])

    assert said(batch((1, 100), data=PLAIN), keys=repeat) == ("counted_twice", text)


@pytest.mark.parametrize(
    ("window", "kind", "text"),
    [
        (13, "saw_masked_keys", "query 0, head 0 saw positions 24 to 28, which the window hides"),
        (7, "missed_keys", "query 0, head 2 did not see position 29, in slot 13 of page 2"),
        (
            None,
            "option_ignored",
            "query 1, head 0 saw positions 0 to 29, which the window hides; "
            "this is the answer for no window",
        ),
    ],
)
def test_wrong_window(window, kind, text):
    windowed = batch((4, 40), data=PLAIN, window=8)
    assert said(windowed, window=always(window)) == (kind, f"row 0, {text}")


def test_a_causal_edge_that_is_off_by_one():
    assert said(batch((3, 21), data=PLAIN), positions=lambda positions, row: positions + 1) == (
        "saw_masked_keys",
        "row 0, query 1, head 0 saw position 20, which the causal mask hides",
    )


def test_a_mask_aligned_top_left():
    assert said(batch((3, 21), data=PLAIN), positions=always(torch.arange(3))) == (
        "missed_keys",
        "row 0, query 0, head 1 did not see positions 1 to 18; "
        "this is the answer for a mask that is aligned top-left",
    )


def test_a_finite_stand_in_for_minus_infinity():
    shifted = batch((3, 40), data=Data(logit_shift=-70_000.0))
    assert said(shifted, logits=lambda logits, row: logits.nan_to_num(neginf=-5e4)) == (
        "saw_masked_keys",
        "row 0, query 1, head 1 saw position 39, which the causal mask hides",
    )


def test_a_mask_that_is_wrong_in_another_way_for_each_query():
    assert said(batch((3, 40), data=PLAIN), positions=always(torch.tensor([30, 11, 22]))) == (
        "missed_keys",
        "row 0, query 1, head 3 did not see positions 12 to 38",
    )


@pytest.mark.parametrize(
    ("hooks", "kind", "position"),
    [
        ({"window": always(13)}, "saw_masked_keys", 24),
        ({"causal": always(False)}, "option_ignored", 37),
    ],
)
def test_of_several_keys_at_fault_the_first_is_the_position(hooks, kind, position):
    found = diagnosis(batch((4, 40), data=PLAIN, q_heads=1, window=8), **hooks)
    query = int(found.text.split("query ")[1][0])
    assert (found.kind, found.position) == (kind, position + query)


def test_slots_past_the_end_have_their_places_in_the_row():
    found = diagnosis(batch((1, 21), data=PLAIN), kv_len=always(24))
    assert (found.kind, found.position) == ("read_foreign_slots", 21)


def test_a_foreign_page_has_the_position_of_the_first_key_that_it_replaced():
    two_rows = batch((1, 40), (1, 70), data=PLAIN)
    found = diagnosis(two_rows, pages=lambda pages, row: pages.masked_fill(pages == 6, 2))
    assert (found.kind, found.position) == ("read_foreign_slots", 32)
