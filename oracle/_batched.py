"""The definition again, for many rows at once and with the bound. Tests hold the two equal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz.oracle._arguments import check_arguments
from pagefuzz.oracle._bound import Reference, bias_rounding, bounded, logit_rounding

# Elements in one float64 temporary. Queries are cut to fit, so memory is linear in the context.
_GROUP_ELEMENTS = {"cpu": 2**19, "cuda": 2**24}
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
    first_token: int
    first_position: int
    kv_len: int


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
    causal: bool = True,
    softcap: float | None = None,
    sinks: Tensor | Sequence[float] | None = None,
    alibi: Tensor | Sequence[float] | None = None,
    mask: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    logit_error: float = 0.0,
    tanh_error: float = 0.0,
) -> Reference:
    """The exact answer, and the bound for a kernel that computes in `q.dtype`.

    Tokens that have no context are NaN. `logit_error` and `tanh_error` are as in `Supports`.
    """
    check_arguments(page_table, kv_lens, q_indptr, k_cache.shape[1], window)
    return unchecked_reference(
        q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale,
        window, causal, softcap, sinks, alibi, mask, k_scale, v_scale, logit_error, tanh_error,
    )  # fmt: skip


def unchecked_reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_indptr: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | Sequence[float] | None,
    alibi: Tensor | Sequence[float] | None,
    mask: Tensor | None,
    k_scale: float,
    v_scale: float,
    logit_error: float,
    tanh_error: float,
) -> Reference:
    """For scenarios, which are valid: checking a table on the device would wait for it."""
    tokens, q_heads, head_dim = q.shape
    page_size, kv_heads, value_dim = v_cache.shape[1:]
    group, lengths = q_heads // kv_heads, (kv_lens.tolist(), q_indptr.tolist())
    if kv_heads > 1 and max(lengths[0], default=0) * kv_heads * head_dim > _ROW_ELEMENTS:

        def of_head(head: int) -> Reference:
            kv, qs = slice(head, head + 1), slice(head * group, (head + 1) * group)
            own_sinks, own_alibi = (None if each is None else each[qs] for each in (sinks, alibi))
            return unchecked_reference(
                q[:, qs], k_cache[:, :, kv], v_cache[:, :, kv], page_table, kv_lens, q_indptr,
                scale, window, causal, softcap, own_sinks, own_alibi, mask, k_scale, v_scale,
                logit_error, tanh_error,
            )  # fmt: skip

        parts = zip(*map(of_head, range(kv_heads)), strict=True)
        return Reference(*(torch.cat(each, dim=1) for each in parts))
    # Each token's (out, lse, out_bound, lse_bound), side by side.
    widths = [value_dim, 1, value_dim, 1]
    answers = q.new_full((tokens, q_heads, sum(widths)), torch.nan, dtype=torch.float64)
    max_logits = _GROUP_ELEMENTS[q.device.type] // q_heads
    # Each piece gathers its keys anew, so its logits may always take half as much room as they do.
    min_height = max(1, head_dim // group // 2)
    causal = causal and mask is None
    pieces = _pieces(*lengths, window, causal, mask is not None, max_logits, min_height)

    for batch in _alike(sorted(pieces, reverse=True), q_heads, kv_heads * head_dim, q.device.type):
        width, height = batch[0].keys, max(piece.queries for piece in batch)
        row, first_key, last_key, kv_len, token, position = _places(batch, height, q.device)
        key_position = (torch.arange(width, device=q.device) + first_key)[:, None]
        # Short pieces repeat their last key and query, so memory they do not own is never read.
        held, position = key_position[:, 0].minimum(last_key), position[..., None]

        pages, slots = page_table[row, held // page_size], held % page_size
        k, v = _by_head(k_cache[pages, slots]).mT, _by_head(v_cache[pages, slots])
        # Query heads of one KV head are stacked: [pieces, kv_heads, group * height, dim].
        scaled_q = _by_head(q[token]).view(len(batch), kv_heads, -1, head_dim).mul(scale * k_scale)
        if v_scale != 1:
            v = v * v_scale

        hidden = key_position > (position if causal else last_key[..., None].expand(-1, height, 1))
        if mask is not None:
            hidden |= ~mask[token[..., None], held[:, None]]
        elif window:
            hidden |= key_position <= position - window
        hidden = (hidden.repeat(1, group, 1) if group > 1 < height else hidden)[:, None]

        logits = scaled_q @ k
        largest = (scaled_q.abs() @ k.abs_()).masked_fill_(hidden, 0).amax(-1, keepdim=True)
        delta = logit_rounding(head_dim, largest)
        if logit_error:
            delta += logit_error * largest
        if softcap:
            logits = logits.div_(softcap).tanh_().mul_(softcap)
            delta += tanh_error * logits.abs().masked_fill_(hidden, 0).amax(-1, keepdim=True)
        if alibi is not None:
            slopes = _by_query(alibi, kv_heads, height, q.device)
            logits -= slopes * (key_position - position).abs().repeat(1, group, 1)[:, None]
            delta += bias_rounding(slopes * kv_len[..., None, None])
        logits.masked_fill_(hidden, -torch.inf)
        if sinks is None and mask is None:
            # Fewer passes than `logsumexp` takes, but only where every query sees a key.
            weights = logits.softmax(-1)
            lse = logits.amax(-1, keepdim=True).sub_(weights.amax(-1, keepdim=True).log_())
        else:
            lse = logits.logsumexp(-1, keepdim=True)
            if sinks is not None:
                lse = lse.logaddexp(_by_query(sinks, kv_heads, height, q.device))
            weights = logits.sub_(lse).exp_()
        del logits
        seen = (~hidden).sum(-1, keepdim=True, dtype=torch.float64)
        answer = torch.cat(bounded(weights, v, lse, seen, delta, q.dtype, v_scale), dim=-1)
        answers[token] = answer.view(len(batch), q_heads, height, -1).transpose(1, 2)

    out, lse, out_bound, lse_bound = answers.split(widths, dim=-1)
    return Reference(out, lse[..., 0], out_bound, lse_bound[..., 0])


def _places(batch: list[_Piece], height: int, device: torch.device) -> Sequence[Tensor]:
    """Each piece's row, first key, last key and length, then its queries' tokens and positions."""
    keys, queries, row, first_key, token, position, kv_len = np.array(batch).T[..., None]
    index = np.minimum(np.arange(height), queries - 1)
    columns = (row, first_key, first_key + keys - 1, kv_len, token + index, position + index)
    places = torch.from_numpy(np.concatenate(columns, 1)).to(device, non_blocking=True)
    return places.split_with_sizes([1, 1, 1, 1, height, height], 1)


def _by_query(
    by_head: Tensor | Sequence[float], kv_heads: int, height: int, device: torch.device
) -> Tensor:
    values = torch.as_tensor(by_head, dtype=torch.float64).to(device, non_blocking=True)
    return values.repeat_interleave(height).view(kv_heads, -1, 1)


def _by_head(vectors: Tensor) -> Tensor:
    """Heads before tokens, and dense, or every matrix product would make its own copy."""
    return (
        vectors.transpose(1, 2)
        .to(torch.float64, memory_format=torch.contiguous_format)
        .contiguous()
    )


def _pieces(
    kv_lens: list[int],
    q_indptr: list[int],
    window: int | None,
    causal: bool,
    masked: bool,
    max_logits: int,
    min_height: int,
) -> Iterator[_Piece]:
    for row, kv_len in enumerate(kv_lens):
        start, end = q_indptr[row : row + 2]
        if not 0 < end - start <= kv_len:
            continue
        height = max(min_height, max_logits // kv_len)
        for token in range(start, end, height):
            queries, position = min(height, end - token), kv_len - (end - token)
            # In a tree, any query may lie as early as the row's first.
            earliest = kv_len - (end - start) if masked else position
            first_key = max(0, earliest + 1 - window) if window else 0
            keys = (position + queries if causal else kv_len) - first_key
            yield _Piece(keys, queries, row, first_key, token, position, kv_len)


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
