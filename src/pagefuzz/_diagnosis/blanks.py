"""Answers that hold no value at all: NaN, or zeros. A NaN's bits say where it came from."""

import numpy as np
import torch

from pagefuzz._data.tokens import NAN
from pagefuzz._diagnosis.call import Call, Flags, evenly
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.phrases import listed
from pagefuzz._harness.frames import UNWRITTEN_BITS
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._types import EVICTED

# What `torch.empty` returns while a backend runs.
_FRESH_BITS = {torch.float16: 0x7E00, torch.bfloat16: 0x7FC0}
# What x86 makes of 0/0 and inf - inf, in float16. A NaN that was read keeps its plus sign.
_INVALID_OPERATION_BITS = 0xFE00
_MOST_ROWS = 32
_NEAREST_ENTRIES = 8


def blank(evidence: Evidence, failed: Flags) -> Diagnosis | None:
    out = evidence.out[0]
    wrong = evidence.channel_errors > 1
    found = None
    if wrong.any() and not out[wrong].any():
        found = _zeros(evidence, wrong)
    elif wrong.any() and np.isnan(out[wrong]).all():
        found = _nans(evidence, wrong, failed)
    return found and Diagnosis(kind=found[0], text=f"{evidence.subject} {found[1]}")


def _zeros(evidence: Evidence, wrong: Flags) -> tuple[str, str] | None:
    zeros = np.flatnonzero(evidence.out[0] == 0)
    if len(zeros) == len(wrong):
        has_an_lse = evidence.lse is not None and np.isfinite(evidence.lse[0])
        text = "returned only zeros, as if it saw no key or was skipped"
        return None if has_an_lse else ("missed_keys", text)
    if wrong.sum() > 1 and zeros[0] + len(zeros) == len(wrong):
        return "unwritten", f"left {listed('channel', zeros)} at zero"
    return None


def _nans(evidence: Evidence, wrong: Flags, failed: Flags) -> tuple[str, str] | None:
    call = evidence.call
    vector = call.out[int(evidence.tokens[0]), int(evidence.heads[0])]
    bits = vector.view(torch.int16).numpy().view(np.uint16)[wrong]
    what = "its output" if wrong.all() else listed("channel", np.flatnonzero(wrong))
    if (bits == UNWRITTEN_BITS).all():
        return "unwritten", f"left {what} unwritten"
    # A GPU gives every NaN that it computes other bits.
    if call.recording.device.type == "cuda" and (bits == _FRESH_BITS[vector.dtype]).all():
        return "unwritten", f"has in {what} the NaN that torch.empty fills new memory with"
    if not wrong.all() or (bits == _INVALID_OPERATION_BITS).any():
        return None
    sources = _nan_sources(call, evidence.row)
    # NaN cannot be traced, so every row that failed must have some in the same place.
    rows = np.unique(np.searchsorted(call.ends, np.flatnonzero(failed.any(1)), side="right"))
    for row in evenly(rows, _MOST_ROWS):
        sources = [place for place in _nan_sources(call, row) if place in sources]
    if not sources:
        return None
    return (
        "nan_leak",
        f"returned NaN, which is not in its own keys but is in {' and in '.join(sources)}",
    )


def _nan_sources(call: Call, row: int) -> list[str]:
    size, kv_len = call.pool.page_size, int(call.kv_lens[row])
    held = call.held_pages(row)
    unused = np.arange(len(held), call.table.shape[1])[:_NEAREST_ENTRIES]
    evicted = np.flatnonzero(held == EVICTED)[-_NEAREST_ENTRIES:]
    places = {
        "the tail of its last page": np.arange(kv_len, len(held) * size),
        "the pages that its unused entries name": unused * size,
        "the pages that its evicted entries name": evicted * size,
    }
    return [
        place
        for place, positions in places.items()
        if (call.tokens_in(call.slots_of(call.table[row], positions)) == NAN).any()
    ]
