"""Attention over a list of blocks of work, merged by LSE.

It is one torch operator, so a graph captures its tensors and scalars as it would a kernel's launch,
and a replay costs what its blocks do, not what the bucket could hold.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MAX_ELEMENTS = 2**21
SHORT_BLOCK = 64


class Block(NamedTuple):
    """`queries` tokens from `token`, the first at `position`, against keys `start` to `end`."""

    line: int
    token: int
    queries: int
    position: int
    start: int
    end: int

    @property
    def keys(self) -> int:
        return self.end - self.start


def _waves(blocks: list[Block], q_heads: int, key_elements: int) -> Iterator[list[Block]]:
    """Blocks that are alike enough to be padded to the first and computed together."""
    wave: list[Block] = []
    for block in sorted(blocks, key=lambda each: (each.queries, each.keys), reverse=True):
        if wave:
            first = wave[0]
            elements = len(wave) * first.keys * (first.queries * q_heads + key_elements)
            is_shorter = first.keys > max(SHORT_BLOCK, 2 * block.keys)
            if block.queries != first.queries or is_shorter or elements > MAX_ELEMENTS:
                yield wave
                wave = []
        wave.append(block)
    yield wave


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    wave: list[Block],
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each query of each block: its token, its partial output and its LSE."""
    page_size, kv_heads = k_cache.shape[1:3]
    line, token, _, position, start, end = torch.tensor(wave).T[..., None]
    offsets, keys = torch.arange(wave[0].queries), start + torch.arange(wave[0].keys)
    tokens, positions = token + offsets, (position + offsets)[..., None]

    # Padding reads the block's last key again, so no unowned slot is touched.
    read = keys.minimum(end - 1)
    places = table[line, read // page_size], read % page_size
    k, v = k_cache[places].float(), v_cache[places].float()
    hidden = (keys >= end)[:, None] | (keys[:, None] > positions)
    if window:
        hidden |= keys[:, None] <= positions - window

    logits = torch.einsum("bqhgd,bkhd->bhqgk", q[tokens].unflatten(2, (kv_heads, -1)), k)
    logits.masked_fill_(hidden[:, None, :, None], -torch.inf)
    top = logits.amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = logits.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    # The total is at least 1, unless the query sees none of the block.
    out = torch.einsum("bhqgk,bkhd->bhqgd", weights, v) / total.clamp(min=1)
    out, lse = (x.transpose(1, 2).flatten(2, 3).flatten(0, 1) for x in (out, top + total.log()))
    return tokens.flatten(), out, lse[..., 0]


def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    work: Tensor,
    work_size: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    out = torch.zeros(*q.shape[:2], v_cache.shape[-1])
    top, total = torch.full(q.shape[:2], -torch.inf), torch.zeros(q.shape[:2])
    blocks = [Block(*fields) for fields in work[: int(work_size)].tolist()]
    if not blocks:
        return out, top
    q = q.float() * scale
    waves = _waves(blocks, q.shape[1], k_cache[0, 0].numel())
    partials = [_attend(q, k_cache, v_cache, table, wave, window) for wave in waves]
    tokens, outs, lses = map(torch.cat, zip(*partials, strict=True))

    top.scatter_reduce_(0, tokens[:, None].expand_as(lses), lses, "amax")
    weights = (lses - top[tokens]).exp()
    total.index_add_(0, tokens, weights)
    out.index_add_(0, tokens, outs * weights[..., None])
    return out / total[..., None], top + total.log()


torch.library.define(
    "blind::paged_attention", torch.library.infer_schema(_paged_attention, mutates_args=())
)
torch.library.impl("blind::paged_attention", "cpu", _paged_attention)
paged_attention = torch.ops.blind.paged_attention
