"""The definition, to be verified by eye. It is slow, and shares no rule with `Call`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from pagefuzz.oracle._arguments import checked_call


def paged_attention(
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
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) in float64. Both are NaN for tokens that have no context."""
    tokens, q_heads, _ = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    checked_call(
        q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window=window, chunk=chunk,
        causal=causal, window_right=window_right, mask=mask, selected=selected,
        k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip
    k_scale, v_scale = (
        torch.as_tensor(each, dtype=torch.float64, device=q.device).reshape(-1, 1)  # by KV head
        for each in (k_scale, v_scale)
    )
    out = q.new_full((tokens, q_heads, v_cache.shape[-1]), torch.nan, dtype=torch.float64)
    lse = q.new_full((tokens, q_heads), torch.nan, dtype=torch.float64)

    for row, kv_len in enumerate(kv_lens.tolist()):
        start, end = q_indptr[row : row + 2].tolist()
        if not 0 < end - start <= kv_len:
            continue
        query_positions = torch.arange(kv_len - (end - start), kv_len, device=q.device)[:, None]
        # Keys behind the first query's window are never gathered: their pages may be evicted.
        first_key = max(0, kv_len - (end - start) + 1 - window) if window else 0
        if chunk:
            first_key = max(first_key, (kv_len - (end - start)) // chunk * chunk)
        key_positions = torch.arange(first_key, kv_len, device=q.device)
        pages, slots = page_table[row, key_positions // page_size], key_positions % page_size
        k, v = k_cache[pages, slots].double() * k_scale, v_cache[pages, slots].double() * v_scale

        visible = key_positions <= (query_positions if causal else kv_len - 1)
        if window:
            visible = visible & (key_positions > query_positions - window)
        if window_right is not None:
            visible = visible & (key_positions <= query_positions + window_right)
        if chunk:
            visible = visible & (key_positions // chunk == query_positions // chunk)
        if mask is not None:
            visible = mask[start:end, first_key:kv_len]
        if selected is not None:
            visible = torch.stack([torch.isin(key_positions, own) for own in selected[start:end]])
        distance = (query_positions - key_positions).abs().double()
        for head in range(q_heads):
            kv_head = head // (q_heads // kv_heads)
            sink = None if sinks is None else float(sinks[head])
            slope = 0.0 if alibi is None else float(alibi[head])
            out[start:end, head], lse[start:end, head] = _one_head(
                q[start:end, head].double(),
                k[:, kv_head],
                v[:, kv_head],
                (-slope * distance).masked_fill(~visible, -torch.inf),
                scale,
                softcap,
                sink,
            )
    return out, lse


def _one_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    scale: float,
    softcap: float | None,
    sink: float | None,
) -> tuple[Tensor, Tensor]:
    logits = scale * q @ k.T
    if softcap:
        # SDPA has no soft cap, so the bias moves each logit to its capped value.
        bias = bias + (softcap * torch.tanh(logits / softcap) - logits)
    if sink is not None:
        # A sink is one more key, with a fixed logit and a value of zero.
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        logits, bias = pad(logits, (0, 1)), pad(bias, (0, 1), value=sink)
    with sdpa_kernel(SDPBackend.MATH):
        out = scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    return out, torch.logsumexp(logits + bias, dim=-1)
