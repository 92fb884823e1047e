"""The definition again, for many rows at once and with the bound. Tests hold the two equal."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz.oracle._arguments import checked_call
from pagefuzz.oracle._bound import Reference, bounded, error_ratio, fp8_logit_error
from pagefuzz.oracle._call import Call, Queries
from pagefuzz.oracle._logits import log_sum_exp, logit_bound
from pagefuzz.scenario import Layer, Supports

# Elements in one float64 temporary. Queries are cut to fit, so memory is linear in the context.
_GROUP_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}
# Padding this small costs less than another round of operator calls.
_FREE_ELEMENTS = {"cpu": 2**14, "cuda": 2**22}
# A row's keys are gathered whole, so past this many elements its KV heads take turns.
_ROW_ELEMENTS = 2**25


class _Piece(NamedTuple):
    """Consecutive queries of one row, and the keys that any of them can see."""

    keys: int
    queries: int
    row: int
    first_key: int
    first_query: int


class _Allowances(NamedTuple):
    logit_error: float
    tanh_error: float
    rounded_sum: bool
    roundings: int
    fp8_queries: bool = False


def reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_indptr: Tensor,
    scale: float,
    *,
    window: int | None = None,
    chunk: int | None = None,
    causal: bool = True,
    window_right: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    alibi: Tensor | Sequence[float] | None = None,
    mask: Tensor | None = None,
    selected: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    logit_error: float = 0.0,
    tanh_error: float = 0.0,
    rounded_sum: bool = False,
    roundings: int = 4,
) -> Reference:
    """The exact answer, and the bound for a kernel that computes in `q.dtype`.

    Tokens that have no context are NaN. The last four arguments are as in `Supports`.
    """
    call = checked_call(
        q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale,
        window=window, chunk=chunk, causal=causal, softcap=softcap, sinks=sinks, alibi=alibi,
        window_right=window_right, mask=mask, selected=selected, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    return evaluate(call, _Allowances(logit_error, tanh_error, rounded_sum, roundings))


def evaluate(call: Call, declared: Supports | _Allowances) -> Reference:
    """`reference` for a call that is known to be valid. It never waits for the device."""
    layer, q, value_dim = call.layer, call.q, call.v_cache.shape[-1]
    key_elements = layer.kv_heads * layer.head_dim
    if layer.kv_heads > 1 and _heads_take_turns(call):
        heads = (
            call.of_heads(slice(*e)) for e in pairwise(range(0, layer.q_heads + 1, layer.group))
        )
        parts = zip(*(evaluate(each, declared) for each in heads), strict=True)
        return Reference(*(torch.cat(each, dim=1) for each in parts))
    # Each token's (out, lse, out_bound, lse_bound), side by side.
    widths = [value_dim, 1, value_dim, 1]
    answers = q.new_full((len(q), layer.q_heads, sum(widths)), torch.nan, dtype=torch.float64)
    pieces = sorted(_pieces(call), reverse=True)
    for batch in _alike(pieces, layer.q_heads, key_elements, q.device.type):
        tokens, answer = _attend(call, batch, declared)
        answers[tokens] = answer.transpose(1, 2)
    out, lse, out_bound, lse_bound = answers.split_with_sizes(widths, -1)
    return Reference(out, lse.squeeze(-1), out_bound, lse_bound.squeeze(-1))


def worst_ratios(actual: Tensor, exact: Tensor, bound: Tensor) -> Tensor:
    """`[tokens, q_heads]`: the `error_ratio` of each head's worst channel."""
    return error_ratio(actual, exact, bound).amax(-1)


def arithmetic(
    layer: Layer, dtype: torch.dtype, declared: Supports | _Allowances
) -> tuple[torch.dtype, int, float]:
    """The dtype that the kernel rounds its weights to, how often, and the relative error of q·k."""
    if declared.fp8_queries and layer.cache_dtype:
        error = declared.logit_error + fp8_logit_error(layer.head_dim)
        # Any further roundings are to 16 bits, and small beside these.
        return getattr(torch, layer.cache_dtype), 4, error
    return dtype, declared.roundings, declared.logit_error


def _heads_take_turns(call: Call) -> bool:
    """Each piece of a row gathers its keys anew, and with one KV head a piece has more queries."""
    layer, asked = call.layer, call.queries
    keys = int((asked.last - asked.first).max(initial=0))
    logits = keys * int(np.diff(call.q_indptr).max(initial=0)) * layer.q_heads
    is_cut_often = logits > layer.kv_heads * _GROUP_ELEMENTS[call.q.device.type]
    return is_cut_often or keys * layer.kv_heads * layer.head_dim >= _ROW_ELEMENTS


@torch.inference_mode()  # It makes each small operator cheaper to start.
def _attend(
    call: Call, batch: list[_Piece], declared: Supports | _Allowances
) -> tuple[Tensor, Tensor]:
    """The pieces' tokens, and their answers as `[pieces, q_heads, queries, ...]`."""
    layer, height = call.layer, max(piece.queries for piece in batch)
    (row, first_key, last_key), queries = _indices(call, batch, height)
    keys = torch.arange(batch[0].keys, device=call.q.device)
    if any(piece.first_key for piece in batch):
        keys = keys + first_key
    # Short pieces repeat their last key and query, so memory they do not own is never read.
    k, v = call.gather(row.view(-1, 1), keys.minimum(last_key).view(len(batch), -1))
    # For the matrix products, the query heads of one KV head are stacked.
    stacked, by_head = (len(batch), layer.kv_heads, -1), (len(batch), layer.q_heads, height, -1)
    tokens = queries.token.view(-1, height)
    q = call.q[tokens].transpose(1, 2).to(torch.float64, memory_format=torch.contiguous_format)
    q = q.reshape(*stacked, layer.head_dim).mul_(layer.scale)

    seen = call.visible(queries, keys)
    hidden, counts = ~seen, seen.sum(-1, keepdim=True, dtype=torch.float64)
    logits, magnitudes = (q @ k.mT).view(by_head), (q.abs_() @ k.abs_().mT).view(by_head)
    dtype, roundings, logit_error = arithmetic(layer, call.q.dtype, declared)
    errors = logit_error, declared.tanh_error
    delta = logit_bound(layer, logits, magnitudes, hidden, queries.kv_len, *errors)
    del magnitudes
    logits = call.logits(logits, queries, keys).masked_fill_(hidden, -torch.inf)
    if layer.sinks is None and call.mask is None and call.selected is None:
        # Fewer passes than `logsumexp` takes, but only where every query sees a key.
        weights = logits.softmax(-1)
        lse = logits.amax(-1, keepdim=True).sub_(weights.amax(-1, keepdim=True).log_())
    else:
        lse = log_sum_exp(layer, logits)
        weights = logits.sub_(lse).exp_()
    del logits
    if layer.group > 1 < height:
        counts = torch.cat([counts] * layer.group, 2)
    weights, lse, delta = (each.view(*stacked, each.shape[-1]) for each in (weights, lse, delta))
    allowed = declared.rounded_sum, layer.token_scales == "int4", roundings, dtype.itemsize == 1
    answer = bounded(weights, v, lse, counts, delta, dtype, call.v_scale, *allowed)
    return tokens, torch.cat(answer, dim=-1).view(by_head)


def _indices(
    call: Call, batch: list[_Piece], height: int
) -> tuple[Sequence[Tensor], Queries[Tensor]]:
    """Each piece's row, first key and last key, and its queries, in one upload."""
    keys, count, row, first_key, first_query = np.array(batch).T[..., None]
    chosen = first_query + np.minimum(np.arange(height), count - 1)
    columns = (row, first_key, first_key + keys - 1, *(each[chosen] for each in call.queries))
    packed = torch.from_numpy(np.concatenate(columns, 1)[:, None, :, None])
    parts = packed.to(call.q.device, non_blocking=True).split_with_sizes([1] * 3 + [height] * 5, 2)
    return parts[:3], Queries(*parts[3:])


def _pieces(call: Call) -> Iterator[_Piece]:
    layer, asked = call.layer, call.queries
    first, last, kv_lens = asked.first.tolist(), asked.last.tolist(), asked.kv_len.tolist()
    max_logits = _GROUP_ELEMENTS[call.q.device.type] // layer.q_heads
    # Each piece gathers its keys anew, so its logits may always take half as much room as they do.
    min_height = max(1, layer.head_dim // layer.group // 2)
    for row, (start, end) in enumerate(pairwise(call.q_indptr.tolist())):
        if start == end or not kv_lens[start]:
            continue
        height = max(min_height, max_logits // kv_lens[end - 1])
        for query in range(start, end, height):
            queries = min(height, end - query)
            keys = last[query + queries - 1] + 1 - first[query]
            yield _Piece(keys, queries, row, first[query], query)


def _alike(
    pieces: list[_Piece], q_heads: int, key_elements: int, device: str
) -> Iterator[list[_Piece]]:
    """Groups pieces, longest first, while padding them to one shape stays cheap."""
    batch: list[_Piece] = []
    height = useful = 0
    for piece in pieces:
        cost = piece.keys * (piece.queries * q_heads + key_elements)
        if batch:
            per_key = max(height, piece.queries) * q_heads + key_elements
            padded = (len(batch) + 1) * batch[0].keys * per_key
            affordable = 1.5 * (useful + cost) + _FREE_ELEMENTS[device]
            if padded > min(affordable, _GROUP_ELEMENTS[device]):
                yield batch
                batch, height, useful = [], 0, 0
        batch.append(piece)
        height, useful = max(height, piece.queries), useful + cost
    if batch:
        yield batch
