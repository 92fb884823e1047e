"""Outputs that were not computed for their query at all: NaN, zeros, or another query's."""

import numpy as np
import torch

from pagefuzz._data.tokens import NAN
from pagefuzz._diagnosis.recorded import RecordedCall
from pagefuzz._diagnosis.row import FailedRow, evenly_spaced
from pagefuzz._diagnosis.variant import Flags, as_floats
from pagefuzz._diagnosis.wording import listed
from pagefuzz._harness.buffers import UNWRITTEN_BITS
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._types import EVICTED

# What `torch.empty` returns while a backend runs.
_EMPTY_BITS = {torch.float16: 0x7E00, torch.bfloat16: 0x7FC0, torch.float32: 0x7FC0}
# What x86 makes of 0/0 and inf - inf, in float16. A NaN that was read keeps its plus sign.
_INVALID_OPERATION_BITS = 0xFE00
_MOST_ROWS, _NEAREST_ENTRIES = 32, 8


def zeros_or_nans(row: FailedRow, failed: Flags) -> Diagnosis | None:
    out, wrong = row.out[0], row.channel_errors > 1
    if not wrong.any():
        return None
    if np.isnan(out[wrong]).all():
        return _nans(row, wrong, failed)
    zeros = np.flatnonzero(out == 0)
    if len(zeros) == len(out) and (row.lse is None or not np.isfinite(row.lse[0])):
        text = "returned only zeros, as if it saw no key or was skipped"
        return row.diagnosis("missed_keys", text)
    if wrong.sum() > 1 and not out[wrong].any() and 0 < zeros[0] == len(out) - len(zeros):
        return row.diagnosis("unwritten", f"left {listed('channel', zeros)} at zero")
    return None


def _nans(row: FailedRow, wrong: Flags, failed: Flags) -> Diagnosis | None:
    """A NaN's bits say where it came from."""
    call = row.call
    vector = call.out[int(row.tokens[0]), int(row.heads[0])]
    # The top 16 of each element.
    bits = vector.view(torch.int16).numpy().view(np.uint16).reshape(len(vector), -1)[wrong, -1]
    what = "its output" if wrong.all() else listed("channel", np.flatnonzero(wrong))
    if (bits == UNWRITTEN_BITS).all():
        return row.diagnosis("unwritten", f"left {what} unwritten")
    # A NaN that a GPU computes has other bits than this one. On a CPU they may be the same.
    if call.device.type == "cuda" and (bits == _EMPTY_BITS[vector.dtype]).all():
        text = f"has in {what} the NaN that torch.empty fills new memory with"
        return row.diagnosis("unwritten", text)
    if not wrong.all() or (bits == _INVALID_OPERATION_BITS).any():
        return None
    # NaN cannot be traced, so every row that failed must have some in the same place.
    sources = _nan_sources(call, row.index)
    rows = np.unique(np.searchsorted(call.ends, np.flatnonzero(failed.any(1)), side="right"))
    for other in evenly_spaced(rows, _MOST_ROWS):
        sources = [place for place in _nan_sources(call, other) if place in sources]
    text = f"returned NaN, which is not in its own keys but is in {' and in '.join(sources)}"
    return row.diagnosis("nan_leak", text) if sources else None


def _nan_sources(call: RecordedCall, row: int) -> list[str]:
    size, held = call.pool.page_size, call.held_pages(row)
    unused = np.arange(len(held), call.table.shape[1])[:_NEAREST_ENTRIES]
    evicted = np.flatnonzero(held == EVICTED)[-_NEAREST_ENTRIES:]
    places = {
        "the tail of its last page": np.arange(call.kv_lens[row], len(held) * size),
        "the pages that its unused entries name": unused * size,
        "the pages that its evicted entries name": evicted * size,
    }
    return [
        place
        for place, positions in places.items()
        if (call.tokens_in(call.slots_of(call.table[row], positions)) == NAN).any()
    ]


def misplaced_output(row: FailedRow) -> Diagnosis | None:
    """Every wrong head holds the right answer of another."""
    if row.errors[0, :-1].max() <= 1 or (exact := row.call.reference()) is None:
        return None
    out, bound, sources = as_floats(exact.out), as_floats(exact.out_bound), []
    for sample in row.wrong:
        near = np.abs(out[..., 0] - row.out[sample, 0]) <= bound[..., 0]
        ratios = np.abs(out[near] - row.out[sample]) / bound[near]
        matches = [
            cell
            for cell, own in zip(np.argwhere(near).tolist(), ratios, strict=True)
            if own.max() <= 1 and row.is_close(own[row.channels], sample)
        ]
        if not matches:
            return None
        sources.append(matches)
    whose = row.call.name(*sources[0][0]) if len(sources[0]) == 1 else "another query"
    return row.diagnosis("wrong_query", f"returned the answer for {whose}")
