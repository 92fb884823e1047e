"""One attention call: what the kernel was given, and what it returned."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz._data.timeline import row_columns
from pagefuzz._data.tokens import NAN, Ints, decoy_ids
from pagefuzz._harness.recording import Recording
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import cache_owner

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]


def as_floats(tensor: Tensor) -> Floats:
    return tensor.cpu().double().numpy()


def evenly(items: Ints, most: int) -> Ints:
    """At most `most` of the items, the first and the last among them."""
    if len(items) <= most:
        return items
    return items[np.linspace(0, len(items) - 1, max(most, 0)).astype(np.int64)]


class Call:
    def __init__(self, recording: Recording, step: int, layer: Layer) -> None:
        self.recording, self.step, self.layer = recording, step, layer
        self.scenario, self.inputs = recording.scenario, recording.stage.inputs
        self.timeline = self.inputs.timelines[layer.pool]
        self.pool, self.table = self.timeline.pool, self.timeline.steps[step].table
        self.q_lens, self.kv_lens, self.requests = row_columns(self.scenario.steps[step])
        self.ends: Ints = self.q_lens.cumsum()
        self.starts: Ints = self.ends - self.q_lens
        self.cache = recording.caches[cache_owner(layer)]
        self.q = self.inputs.calls[step][layer.id].q
        mask = self.inputs.calls[step][layer.id].mask
        self.mask: Flags | None = None if mask is None else mask.cpu().numpy()
        self.out = recording.observed[step].out(layer.id).cpu()
        lse = recording.observed[step].lses.get(layer.id)
        # With sinks or ALiBi the LSE is not judged, so it is no evidence either.
        self.lse = None if lse is None or layer.sinks or layer.alibi else as_floats(lse)
        self.slot_elements = layer.kv_heads * (layer.head_dim + layer.value_dim)

    def row_of(self, token: int) -> int:
        return int(np.searchsorted(self.ends, token, side="right"))

    def held_pages(self, row: int) -> Ints:
        """Unlike its row of the table, this ends with the context and marks evicted pages."""
        return np.array(self.scenario.steps[self.step].rows[row].pages[self.layer.pool])

    def name(self, token: int, head: int) -> str:
        row = self.row_of(token)
        if row == len(self.q_lens):
            return f"padding token {token}, head {head}"
        query = f", query {token - self.starts[row]}" if self.q_lens[row] > 1 else ""
        return f"row {row}{query}, head {head}"

    def slots_of(self, pages: Ints, positions: Ints) -> Ints:
        """An entry of -1 names the last page, as it does when PyTorch indexes with it."""
        places, offsets = np.divmod(positions, self.pool.page_size)
        named: Ints = pages[places.clip(0, len(pages) - 1)] % self.pool.pages
        slots: Ints = named * self.pool.page_size + offsets
        return slots

    def tokens_in(self, slots: Ints) -> Ints:
        named = self.timeline.slots
        cells = np.searchsorted(named, slots).clip(max=len(named) - 1)
        contents = self.timeline.steps[self.step].contents
        junk = NAN if self.scenario.nan_free_pages else decoy_ids(slots)
        return np.where(named[cells] == slots, contents[cells], junk)

    def vectors_in(self, slots: Ints, layer: Layer | None = None) -> tuple[Tensor, Tensor]:
        """(keys, values), each `[slots, kv_heads, dim]`."""
        vectors, tokens = self.inputs.vectors[(layer or self.layer).id], self.tokens_in(slots)
        return vectors.keys(tokens), vectors.values(tokens)
