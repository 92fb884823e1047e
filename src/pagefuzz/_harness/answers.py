"""The verdict on one query, from the literal oracle and from data made anew on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._errors import ToolError
from pagefuzz.oracle import paged_attention
from pagefuzz.oracle._batched import evaluate
from pagefuzz.oracle._bound import error_ratio
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import options_of


class WrongElement(NamedTuple):
    channel: int
    actual: float
    exact: float
    bound: float


def wrong_element(
    inputs: Inputs, supports: Supports, layer: Layer, token: int, head: int, actual: Tensor
) -> WrongElement | None:
    """The worst one of a head's output, or its LSE if `actual` is a scalar."""
    rows, row = inputs.rows, inputs.rows.of_token[token]
    # The literal oracle takes a row's last queries. Only a causal row may end early.
    tokens, kv_len = rows.row_tokens(row), rows.kv_lens[row]
    if not rows.mask_widths[row]:
        tokens = slice(token, token + 1 if layer.causal else tokens.stop)
        kv_len = rows.positions[tokens.stop - 1] + 1
    call = inputs.oracle_call(layer, tokens, inputs.queries(layer, tokens))
    call = call.of_heads(slice(head, head + 1))
    batched = evaluate(call, supports)
    literal = paged_attention(
        *(call.q, call.k_cache, call.v_cache, call.page_table),
        kv_lens=torch.tensor([kv_len]),
        q_indptr=torch.from_numpy(call.q_indptr),
        scale=layer.scale,
        mask=call.mask,
        selected=call.selected,
        k_scale=call.k_scale,
        v_scale=call.v_scale,
        **options_of(call.layer),
    )
    which = 0 if actual.ndim else 1
    exact, other, bound = (
        each[token - tokens.start].flatten()
        for each in (literal[which], batched[which], batched[which + 2])
    )
    if not error_ratio(other, exact, bound).max() < 1e-3:
        place = f"step {rows.steps[row]}, layer {layer.id}, row {rows.index_in_step[row]}"
        raise ToolError(f"the batched oracle and the literal one disagree in {place}")
    actual = actual.cpu().flatten()
    ratio, channel = error_ratio(actual, exact, bound).max(0)
    values = (each[channel].item() for each in (actual, exact, bound))
    return WrongElement(int(channel), *values) if ratio > 1 else None
