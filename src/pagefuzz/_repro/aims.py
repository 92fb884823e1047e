"""Which keys the failing queries attend to, so that generated data can do the same."""

import re
from itertools import islice, product

import numpy as np
import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import layer_by_id, query_tokens

# step -> layer -> (token, head) -> slot -> logit
Aims = dict[int | None, dict[int, dict[tuple[int, int], dict[int, float]]]]

_KEYS_A_QUERY = 2


def aims_for(inputs: Inputs, failure: Failure, most: int) -> Aims:
    """The worst query comes first, then others of its row."""
    step, row, head = failure.step, failure.row, failure.head
    if step is None or row is None or head is None or failure.layer is None:
        return {}
    if inputs.scenario.data.queries == "flat" or not most:
        return {}
    layer = layer_by_id(inputs.scenario, failure.layer)
    rows = inputs.scenario.steps[step].rows
    end = query_tokens(rows[: row + 1])
    position = re.search(r"position (\d+)", failure.message)
    worst = end - rows[row].kv_len + int(position[1]) if position else end - 1
    others = product(range(end - 1, end - 1 - rows[row].q_len, -1), range(layer.q_heads))
    queries = list(dict.fromkeys([(worst, head), *islice(others, most)]))[:most]
    return {step: {layer.id: {q: _logits(inputs, step, layer, row, *q) for q in queries}}}


def _logits(
    inputs: Inputs, step: int, layer: Layer, row: int, token: int, head: int
) -> dict[int, float]:
    """The largest logits among all slots in the row's table, whether it may see them or not."""
    timeline, vectors = inputs.timelines[layer.pool], inputs.vectors[layer.id]
    state, size = timeline.steps[step], timeline.pool.page_size
    cells = (np.unique(state.cell_pages[row])[:, None] * size + np.arange(size)).ravel()
    channels = slice(bool(vectors.anchor), None)
    keys = vectors.keys(state.contents[cells])[:, head // layer.group, channels].double()
    query = inputs.calls[step][layer.id].q[token, head, channels].double()
    logits = (layer.scale * keys @ query).nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    values, places = logits.topk(min(_KEYS_A_QUERY, int(logits.isfinite().sum())))
    slots = timeline.slots[cells[places.numpy()]]
    return {int(s): round(value, 1) for s, value in zip(slots, values.tolist(), strict=True)}
