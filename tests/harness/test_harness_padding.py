"""A padding row may return anything, and write only to a declared scratch page."""

import pytest
import torch
from building import eager, pool, replay, row, scenario
from offenders import assert_clean, hooked, only_failure, run

from pagefuzz import Supports
from pagefuzz.backends.tiled import Tiled

# Tokens 0, 2 and 4 are padding, and a replay adds 5 and 6.
ROWS = (
    row(None, 1, 0, []),
    row(0, 1, 6, [3, 1]),
    row(None, 0, 0, []),
    row(None, 1, 1, [7]),
    row(1, 1, 2, [2]),
    row(None, 1, 0, []),
)
POOLS = [pool(scratch_page=7)]
EAGER = scenario(eager(*ROWS), pools=POOLS)
REPLAYED = scenario(replay(*ROWS, tokens=7, max_q_len=2), pools=POOLS)
BOTH = pytest.mark.parametrize("history", [EAGER, REPLAYED], ids=["eager", "replayed"])


@BOTH
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 0.0])
def test_padding_rows_and_tokens_may_return_anything(history, junk):
    def spoil(call):
        for answer in (call.out, call.lse):
            for tokens in (answer[0], answer[2], answer[4:]):
                tokens.fill_(junk)

    assert_clean(run(hooked(spoil), history, Tiled.supports))


@BOTH
def test_a_live_row_between_padding_rows_is_judged(history):
    failure = only_failure(run(hooked(lambda call: call.out[3].zero_()), history, Tiled.supports))
    assert (failure.check, failure.row) == ("output", 4)


@BOTH
def test_padding_tokens_have_slot_minus_one(history):
    seen = []

    class Looking(Tiled):
        def plan(self, batch):
            super().plan(batch)
            seen.append((batch.slots[0].tolist(), batch.q_indptr.tolist()))

    run(Looking, history, Tiled.supports)
    slots, q_indptr = seen[-1]
    assert slots == [-1, 5, -1, 9, -1] + [-1, -1] * (history is REPLAYED)
    assert q_indptr == [0, 1, 2, 2, 3, 4, 5]


@BOTH
def test_the_scratch_page_may_be_written_only_if_declared(history):
    assert_clean(run(Tiled, history, Supports(graphs=True, scratch_page=True)))
    failure = only_failure(run(Tiled, history, Supports(graphs=True)))
    assert (failure.check, failure.diagnosis.page) == ("cache", 7)


@pytest.mark.parametrize("page", [0, 6, 8, -1])
def test_declaring_a_scratch_page_forgives_no_other(page):
    factory = hooked(lambda call: call.cache.k[page, 0].copy_(call.k[2]))
    failure = only_failure(run(factory, EAGER, Supports(scratch_page=True)))
    assert (failure.check, failure.diagnosis.page) == ("cache", page % 12)
    assert "of padding row 3" in failure.diagnosis.text
