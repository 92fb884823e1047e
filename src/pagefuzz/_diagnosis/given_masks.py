"""Guesses that the mask which came with the batch was dropped, or read in the wrong place."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.call import Flags
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.masks import other_rows
from pagefuzz._diagnosis.reading import Guess
from pagefuzz._diagnosis.tables import earlier_batches


def wrong_masks(evidence: Evidence) -> Iterator[Guess]:
    if (given := evidence.call.mask) is None:
        return
    for kind, text, counts in (*_misapplied(evidence), *_misread(evidence, given)):
        yield Guess(evidence.truth.counting(counts), kind, text)


def _misapplied(evidence: Evidence) -> Iterator[tuple[str, str, Ints]]:
    if not evidence.has_mask:
        return
    layer, span, positions = evidence.layer, evidence.span, evidence.positions[:, None]
    for causal, text in ((True, "the causal rule in place of its mask"), (False, "no mask")):
        edges = evidence.edges(evidence.positions, evidence.kv_len, layer.window, causal)
        yield "option_ignored", text, evidence.between(*edges)
    yield "", "the causal rule on top of its mask", evidence.visible * (span <= positions)
    if layer.window:
        by_index = evidence.seen_by(replace(layer, window=None)) * (span > positions - layer.window)
        yield "", "a window that counts by index, not by depth", by_index


def _misread(evidence: Evidence, given: Flags) -> Iterator[tuple[str, str, Ints]]:
    call, q_len, kv_len = evidence.call, evidence.q_len, evidence.kv_len
    offsets = evidence.positions - (kv_len - q_len)
    for row in other_rows(evidence):
        if call.q_lens[row] <= offsets.max():
            continue
        lines = given[call.starts[row] + offsets]
        yield "", f"row {row}'s mask", evidence.as_counts(lines)
        if call.q_lens[row] == q_len and call.kv_lens[row] >= q_len:
            counts = evidence.visible.copy()
            counts[:, kv_len - q_len : kv_len] = lines[:, : call.kv_lens[row]][:, -q_len:]
            yield "", f"row {row}'s mask", counts
    for when, staged, _, _ in earlier_batches(evidence):
        old = staged.image.metadata.get(f"masks[{evidence.layer.id}]")
        if old is not None and len(old) > evidence.tokens.max():
            lines = old.cpu().numpy()[evidence.tokens]
            yield "stale_metadata", f"the mask {when}", evidence.as_counts(lines)
    # Packed, a row's lines follow each other, and it starts at a byte or within one.
    start = call.starts[evidence.row]
    bits = np.pad(given[start : start + q_len, :kv_len].ravel(), 7)
    for shift in (*range(-7, 0), *range(1, 8)):
        lines = bits[offsets[:, None] * kv_len + np.arange(kv_len) + 7 + shift]
        yield "", "", evidence.as_counts(lines)
