"""Answers that hold no value at all: NaN, or zeros."""

import numpy as np
import torch

from pagefuzz._data.tokens import NAN, Ints
from pagefuzz._diagnosis.call import Call, Flags, as_floats
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.phrases import listed
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._types import EVICTED

# What x86 makes of 0/0 and inf - inf, in float16. A NaN that was read keeps its plus sign.
_INVALID_OPERATION = -0x200
_MOST_ROWS = 64


def blank(evidence: Evidence, failed: Flags) -> Diagnosis | None:
    call, out = evidence.call, evidence.out[0]
    bits = call.out_bits(int(evidence.tokens[0]), int(evidence.heads[0]))
    wrong = evidence.misfit(evidence.truth, 0, evidence.all_channels)[:-1] > 1
    if not wrong.any():
        return None
    if not out[wrong].any():
        return _zeros(evidence, wrong)
    if not np.isnan(out[wrong]).all():
        return None
    sources = _nan_sources(call, evidence.row)
    dirt = torch.empty(1, dtype=call.out.dtype).fill_(torch.nan).view(torch.int16).item()
    # In float16 on a CPU, a NaN that was read has the same bits as one that was never replaced.
    bits_tell = call.out.dtype != torch.float16 or call.driver.device.type != "cpu"
    if (bits[wrong] == dirt).all() and (bits_tell or not sources or not wrong.all()):
        what = "its output" if wrong.all() else listed("channel", np.flatnonzero(wrong))
        return Diagnosis(kind="unwritten", text=f"{evidence.subject} left {what} unwritten")
    if not wrong.all() or (bits == _INVALID_OPERATION).any():
        return None
    return _leak(evidence, failed, sources)


def _zeros(evidence: Evidence, wrong: Flags) -> Diagnosis | None:
    zeros = evidence.out[0] == 0
    if zeros.all():
        return Diagnosis(
            kind="missed_keys", text=f"{evidence.subject} returned zeros, as if it had no keys"
        )
    channels = np.flatnonzero(zeros)
    if wrong.sum() > 1 and channels[0] + len(channels) == len(zeros):
        return Diagnosis(
            kind="unwritten", text=f"{evidence.subject} left {listed('channel', channels)} at zero"
        )
    return None


def _leak(evidence: Evidence, failed: Flags, sources: dict[str, Ints]) -> Diagnosis | None:
    """NaN cannot be traced, so it must show in just those rows that have some within reach."""
    call = evidence.call
    rows = np.flatnonzero((call.requests >= 0) & (call.q_lens > 0))[:_MOST_ROWS]
    tokens = [slice(call.starts[row], call.starts[row] + call.q_lens[row]) for row in rows]
    spoilt = [row for row, span in zip(rows, tokens, strict=True) if failed[span].any()]
    reach = {row: _nan_sources(call, row) for row in spoilt}
    places = [place for place in sources if all(place in each for each in reach.values())]
    if (
        not places
        or not np.isnan(as_floats(call.out[evidence.tokens, evidence.heads]))[evidence.wrong]
        .any(1)
        .all()
    ):
        return None
    text = f"returned NaN; its own keys hold none, but {' and '.join(places)} {'does' if places == ['the tail of its last page'] else 'do'}"
    return Diagnosis(kind="nan_leak", text=f"{evidence.subject} {text}")


def _nan_sources(call: Call, row: int) -> dict[str, Ints]:
    size, kv_len = call.pool.page_size, int(call.kv_lens[row])
    held = np.array(call.scenario.steps[call.step].rows[row].pages[call.layer.pool])
    unused = np.arange(len(held), call.table.shape[1])[:8]
    places = {
        "the tail of its last page": np.arange(kv_len, len(held) * size),
        "the pages that its unused entries name": unused * size,
        "the pages that its evicted entries name": np.flatnonzero(held == EVICTED)[-8:] * size,
    }
    slots = {name: call.slots_of(call.table[row], at) for name, at in places.items()}
    return {name: each for name, each in slots.items() if (call.tokens_in(each) == NAN).any()}
