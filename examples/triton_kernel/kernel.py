"""Paged attention in Triton: causal, with grouped heads and an optional sliding window."""

import torch
import triton
import triton.language as tl

QUERY_TILE = 16
KEY_TILE = 32


# Sizes are run-time values, so that only a new dtype or head size costs a compile.
@triton.jit(do_not_specialize=["table_width", "page_size", "kv_heads", "group", "window"])
def _attend(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    table_ptr,
    kv_lens_ptr,
    q_indptr_ptr,
    scale,
    table_width,
    page_size,
    kv_heads,
    group,
    window,
    DIM: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """One program answers one tile of a row's queries, for one head."""
    row, head, tile_start = tl.program_id(0), tl.program_id(1), tl.program_id(2) * QUERY_TILE
    row_start = tl.load(q_indptr_ptr + row)
    q_len = tl.load(q_indptr_ptr + row + 1) - row_start
    kv_len = tl.load(kv_lens_ptr + row)
    if tile_start >= q_len:
        return

    dims = tl.arange(0, DIM)[None, :]
    queries = tile_start + tl.arange(0, QUERY_TILE)[:, None]
    q_offsets = ((row_start + queries).to(tl.int64) * kv_heads * group + head) * DIM + dims
    q = tl.load(q_ptr + q_offsets, mask=queries < q_len, other=0.0)

    # Tiles of keys that lie wholly behind the window, or ahead of every query, are skipped.
    context = kv_len - q_len
    first_key = tl.maximum(context + tile_start + 1 - window, 0)
    end = tl.minimum(context + tile_start + QUERY_TILE, kv_len)

    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    sums = tl.zeros([QUERY_TILE, DIM], tl.float32)
    for start in range(first_key // KEY_TILE * KEY_TILE, end, KEY_TILE):
        keys = start + tl.arange(0, KEY_TILE)
        pages = tl.load(table_ptr + row * table_width + keys // page_size, mask=keys < end, other=0)
        slots = pages.to(tl.int64) * page_size + keys % page_size
        kv_offsets = (slots[:, None] * kv_heads + head // group) * DIM + dims
        k = tl.load(k_ptr + kv_offsets, mask=keys[:, None] < end, other=0.0)
        v = tl.load(v_ptr + kv_offsets, mask=keys[:, None] < end, other=0.0)

        distance = context + queries - keys[None, :]
        visible = (distance >= 0) & (distance < window)
        logits = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        # A query that has seen no key yet would compute -inf - -inf.
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, rescale = tl.exp(logits - shift[:, None]), tl.exp(peak - shift)
        total = total * rescale + tl.sum(weights, 1)
        sums = sums * rescale[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak

    # A padding row has no keys, and gets zeros.
    out = sums / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out_ptr + q_offsets, out, mask=queries < q_len)


def paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, max_q_len, scale, window):
    """Every tensor is contiguous. The caches are [pages, page_size, kv_heads, dim]."""
    out = torch.empty_like(q)
    _, page_size, kv_heads, dim = k_cache.shape
    rows, table_width = len(page_table), page_table.stride(0)
    _attend[rows, q.shape[1], triton.cdiv(max_q_len, QUERY_TILE)](
        *(q, k_cache, v_cache, out, page_table, kv_lens, q_indptr, scale),
        *(table_width, page_size, kv_heads, q.shape[1] // kv_heads, window or 2**30),
        *(dim, QUERY_TILE, KEY_TILE),
    )
    return out
