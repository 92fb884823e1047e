"""Which keys the failing queries attend to, so that generated data can do the same."""

import math
import re
from itertools import islice, product

import numpy as np
import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.masks import row_mask
from pagefuzz._data.tokens import NAN
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import layer_by_id, query_tokens
from pagefuzz.scenario._types import EVEN_QUERIES

# step -> layer -> (token, head) -> slot -> logit
Aims = dict[int | None, dict[int, dict[tuple[int, int], dict[int, float]]]]

_KEYS_A_QUERY = 2
# Past this, a query's elements could overflow float16.
_LARGEST_PRODUCT = 1e5


def aims_for(inputs: Inputs, failure: Failure, most: int) -> Aims:
    """The worst query comes first, then others of its row."""
    step, row, head = failure.step, failure.row, failure.head
    if step is None or row is None or head is None or failure.layer is None or not most:
        return {}
    layer = layer_by_id(inputs.scenario, failure.layer)
    rows = inputs.scenario.steps[step].rows
    end = query_tokens(rows[: row + 1])
    position = re.search(r"position (\d+)", failure.message)
    worst = end - rows[row].kv_len + int(position[1]) if position else end - 1
    others = product(range(end - 1, end - 1 - rows[row].q_len, -1), range(layer.q_heads))
    queries = list(dict.fromkeys([(worst, head), *islice(others, most)]))[:most]

    keys = _Keys(inputs, step, layer, row)
    is_flat = inputs.scenario.data.queries in EVEN_QUERIES
    aims = {} if is_flat else {query: keys.favourites(*query) for query in queries}
    # The key at fault may have had little weight, and other data would then give it none.
    suspect = keys.slot_named_by(failure.diagnosis)
    if suspect is None and most > 1 and not is_flat:
        suspect = keys.slot_at(rows[row].kv_len - end + worst)
    if suspect is not None:
        aims[worst, head] = keys.shared_with(suspect, rows[row].kv_len - end + worst, head)
    return {step: {layer.id: aims}} if aims else {}


class _Keys:
    """All slots in a row's table, whether it may see them or not."""

    def __init__(self, inputs: Inputs, step: int, layer: Layer, row: int) -> None:
        self.inputs, self.step, self.layer = inputs, step, layer
        self.timeline = inputs.timelines[layer.pool]
        self.state, self.size = self.timeline.steps[step], self.timeline.pool.page_size
        self.row, self.pages = inputs.scenario.steps[step].rows[row], self.state.table[row]
        held = np.unique(self.state.cell_pages[row])
        self.cells = (held[:, None] * self.size + np.arange(self.size)).ravel()

    def favourites(self, token: int, head: int) -> dict[int, float]:
        """The slots with the largest logits for a query of the fixture."""
        layer, vectors = self.layer, self.inputs.vectors[self.layer.id]
        channels = slice(bool(vectors.anchor), None)
        keys = vectors.keys(self.state.contents[self.cells])[:, head // layer.group, channels]
        query = self.inputs.calls[self.step][layer.id].q[token, head, channels]
        products = (keys.double() @ query.double()).clamp(-_LARGEST_PRODUCT, _LARGEST_PRODUCT)
        logits = (layer.scale * products).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        values, places = logits.topk(min(_KEYS_A_QUERY, int(logits.isfinite().sum())))
        slots = self.timeline.slots[self.cells[places.numpy()]]
        return {int(s): round(value, 1) for s, value in zip(slots, values.tolist(), strict=True)}

    def shared_with(self, suspect: int, position: int, head: int) -> dict[int, float]:
        """Nearly all the weight, split between the suspect and a key that the query sees."""
        first = max(0, position + 1 - (self.layer.window or position + 1))
        places = [(first + position) // 2, first, position]
        if self.row.mask:
            seen = np.flatnonzero(row_mask(self.row, self.layer)[position - self.row.kv_len])
            places = seen[[len(seen) // 2, 0, -1]].tolist()
        elif self.layer.alibi:
            places = [position, max(first, position - 1)]
        partner = next((slot for slot in map(self.slot_at, places) if slot != suspect), suspect)
        logit, most = math.log(position + 1 - first) + 4, self.layer.scale * _LARGEST_PRODUCT
        return {
            slot: round(min(logit + self._penalty(slot, position, head), most), 1)
            for slot in (suspect, partner)
        }

    def _penalty(self, slot: int, position: int, head: int) -> float:
        """What ALiBi takes from the logit of a slot in the row's table."""
        entries = np.flatnonzero(self.pages == slot // self.size)
        if not (self.layer.alibi and len(entries)):
            return 0.0
        distance = abs(int(entries[0]) * self.size + slot % self.size - position)
        return self.layer.alibi[head] * distance

    def slot_at(self, position: int) -> int:
        return int(self.pages[position // self.size]) * self.size + position % self.size

    def slot_named_by(self, diagnosis: Diagnosis | None) -> int | None:
        """None if it holds NaN, which shows without any aim."""
        if diagnosis is None or diagnosis.page is None or diagnosis.slot is None:
            return None
        slot, slots = diagnosis.page * self.size + diagnosis.slot, self.timeline.slots
        is_finite = (self.state.contents[slots == slot] != NAN).all()
        unknown_is_nan = self.inputs.scenario.nan_free_pages and slot not in slots
        return slot if is_finite and not unknown_is_nan and slot >= 0 else None
