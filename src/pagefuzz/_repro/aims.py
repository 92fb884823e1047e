"""Which keys the failing queries attend to, so that generated data can do the same."""

import math
from itertools import islice, product

import numpy as np
import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.masks import row_mask
from pagefuzz._data.tokens import NAN
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.oracle._logits import modify_logits
from pagefuzz.oracle._visibility import visible
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import layer_by_id, query_tokens
from pagefuzz.scenario._types import EVEN_QUERIES

# (token, head) -> slot -> the logit that the query gives the key there
Aims = dict[tuple[int, int], dict[int, float]]

_KEYS_PER_QUERY = 2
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
    worst = end - 1 if failure.position is None else end - rows[row].kv_len + failure.position
    others = product(range(end - 1, end - 1 - rows[row].q_len, -1), range(layer.q_heads))
    queries = list(dict.fromkeys([(worst, head), *islice(others, most)]))[:most]

    keys = _Keys(inputs, step, layer, row)
    is_flat = inputs.scenario.data.queries in EVEN_QUERIES
    aims = {} if is_flat else {query: keys.largest_logits(*query) for query in queries}
    # The key at fault may have had little weight, and other data would then give it none.
    suspect = keys.slot_named_by(failure.diagnosis)
    if suspect is None and most > 1 and not is_flat:
        suspect = keys.slot_at(rows[row].kv_len - end + worst)
    if suspect is not None:
        aims[worst, head] = keys.split_with(suspect, rows[row].kv_len - end + worst, head)
    return aims


class _Keys:
    """All slots in a row's table, whether it may see them or not."""

    def __init__(self, inputs: Inputs, step: int, layer: Layer, row: int) -> None:
        self.inputs, self.step, self.layer = inputs, step, layer
        self.timeline = inputs.timelines[layer.pool]
        self.size, self.pages = self.timeline.pool.page_size, self.timeline.table(step)[row]
        self.row, self.q = inputs.scenario.steps[step].rows[row], inputs.call(step, layer).q
        held = np.unique(self.pages.clip(min=self.timeline.pages[0]))
        self.slots = (held[:, None] * self.size + np.arange(self.size)).ravel()

    def largest_logits(self, token: int, head: int) -> dict[int, float]:
        """The slots with the largest logits for a query of the fixture."""
        layer, vectors = self.layer, self.inputs.vectors[self.layer.id]
        channels = slice(bool(vectors.anchor), None)
        keys, _ = vectors.pair(self.timeline.tokens_at(self.step, self.slots))
        keys, query = keys[:, head // layer.group, channels], self.q[token, head, channels]
        products = (keys.double() @ query.double()).clamp(-_LARGEST_PRODUCT, _LARGEST_PRODUCT)
        logits = (layer.scale * products).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
        values, places = logits.topk(min(_KEYS_PER_QUERY, int(logits.isfinite().sum())))
        slots = self.slots[places.numpy()]
        return {int(s): round(value, 1) for s, value in zip(slots, values.tolist(), strict=True)}

    def split_with(self, suspect: int, position: int, head: int) -> dict[int, float]:
        """Nearly all the weight, split between the suspect and a key that the query sees."""
        row, keys = self.row, np.arange(self.row.kv_len)
        if row.mask or self.layer.topk:
            seen = keys[row_mask(row, self.layer)[position - row.kv_len]]
        else:
            seen = keys[visible(self.layer, np.array(position), keys, row.kv_len)]
        # The nearest keys need the least to make up for a bias.
        is_biased = self._bias(self.slot_at(seen[0]), position, head)
        places = seen[:-3:-1] if is_biased else seen[[(len(seen) - 1) // 2, 0, -1]]
        partner = next((slot for slot in map(self.slot_at, places) if slot != suspect), suspect)
        logit, most = math.log(len(seen)) + 4, self.layer.scale * _LARGEST_PRODUCT
        return {
            slot: round(min(logit - self._bias(slot, position, head), most), 1)
            for slot in (suspect, partner)
        }

    def _bias(self, slot: int, position: int, head: int) -> float:
        """What the layer adds to the logit of a slot in the row's table."""
        entries = np.flatnonzero(self.pages == slot // self.size)
        key = entries[0] * self.size + slot % self.size if len(entries) else position
        zeros = torch.zeros(self.layer.q_heads, 1, 1)
        return float(
            modify_logits(self.layer, zeros, torch.tensor(position), torch.tensor(key))[head]
        )

    def slot_at(self, position: int) -> int:
        return int(self.pages[position // self.size]) * self.size + int(position) % self.size

    def slot_named_by(self, diagnosis: Diagnosis | None) -> int | None:
        """None if it holds NaN, which shows without any aim."""
        if diagnosis is None or diagnosis.page is None or diagnosis.slot is None:
            return None
        slot = diagnosis.page * self.size + diagnosis.slot
        is_finite = self.timeline.tokens_at(self.step, np.array([slot]))[0] != NAN
        return slot if is_finite and slot >= 0 else None
