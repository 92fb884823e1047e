"""Online softmax over tiles of keys, in plain PyTorch.

Like a real kernel it reads lengths and page ids only on the device, so it can be captured in a
graph: its loops are bounded by the host limits `max_q_len` and `max_kv_len`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import head_scales, to_fp8
from pagefuzz.scenario._formats import FORMATS

MIN_TILE = 16
MAX_TILES = 4
# A skewed batch costs rows * max_q_len * max_kv_len here, and a graph keeps every temporary.
MAX_ELEMENTS, MAX_GRAPH_ELEMENTS = 2**29, 2**26


class Tiled:
    supports = Supports(
        dtypes=["float16", "bfloat16", "float32"],
        head_dim_pairs=[(192, 128)],
        latent_dims=[(576, 512)],
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
        token_scales=["int8", "float8_e4m3fn"],
        context_parallel=True,
        graphs=True,
        window=True,
        chunk=True,
        non_causal=True,
        window_right=True,
        sparse=True,
        softcap=True,
        sinks=True,
        alibi=True,
        masks=["tree", "span", "custom"],
        shared_cache=True,
        tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
        scratch_page=True,
    )

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        self.pools, self.cache = model.pools, cache
        self.scales = {id: pair[..., None] for id, pair in head_scales(model).items()}
        self.sinks, self.slopes = (
            {
                layer.id: torch.tensor(values, device=model.device).view(layer.kv_heads, -1, 1)
                for layer in model.layers
                if layer.kv_heads and (values := getattr(layer, name))
            }
            for name in ("sinks", "alibi")
        )

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        pool = self.pools[layer.pool]
        slots = self.batch.slots[layer.pool]
        # A graph cannot skip padding tokens (slot -1), so they go to the scratch page.
        slots = torch.where(slots < 0, pool.scratch_page * pool.page_size, slots)
        if layer.cache_dtype:
            (k_scale, v_scale), dtype = self.scales[layer.id], self.cache[layer.id].k.dtype
            k, v = to_fp8(k, k_scale, dtype), to_fp8(v, v_scale, dtype)
        self.cache[layer.id].load(slots // pool.page_size, slots % pool.page_size, k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, cache = self.batch, self.cache[layer.id]
        k_cache, v_cache = cache.k, cache.v
        per_key = layer.q_heads * batch.max_q_len + layer.kv_heads * layer.head_dim
        limit = MAX_GRAPH_ELEMENTS if batch.bucket else MAX_ELEMENTS
        if len(batch.rows) * batch.max_kv_len * per_key > limit:
            raise Unsupported("the batch is too large once every row is padded to the longest")
        page_size, table = k_cache.shape[1], batch.page_tables[layer.pool]
        starts, kv_lens = batch.q_indptr[:-1, None], batch.kv_lens[:, None]
        q_lens = batch.q_indptr[1:, None] - starts

        # Every row is padded to max_q_len: [rows, kv_heads, group, max_q_len, dim].
        offsets = torch.arange(batch.max_q_len, device=q.device)
        padded_tokens = (starts + offsets).clamp(max=len(q) - 1)
        padded_q = q[padded_tokens].float() * layer.scale
        padded_q = padded_q.unflatten(2, (layer.kv_heads, layer.group)).permute(0, 2, 3, 1, 4)
        positions = (kv_lens - q_lens + offsets)[:, None, None, :, None]
        first_key = kv_lens - q_lens + 1 - layer.window if layer.window else 0

        mask = batch.masks.get(layer.id)
        if layer.topk:
            # The spare column takes the entries of -1.
            mask = q.new_zeros((len(q), batch.max_kv_len + 1), dtype=torch.bool)
            mask.scatter_(1, batch.selected[layer.id].long() % mask.shape[1], True)

        row_max = padded_q.new_full(padded_q.shape[:-1], -torch.inf)
        row_sum = torch.zeros_like(row_max)
        if layer.id in self.sinks:
            row_max, row_sum = row_max.maximum(self.sinks[layer.id]), row_sum + 1
        acc = padded_q.new_zeros((*row_max.shape, layer.value_dim))
        tile = max(MIN_TILE, -(-batch.max_kv_len // MAX_TILES))
        positions_of_keys = torch.arange(batch.max_kv_len, device=q.device)
        # Each rank has tiles of its own, and the online softmax merges them all.
        ranks = min(layer.cp_size or 1, batch.max_kv_len)
        tiles = [x for rank in range(ranks) for x in positions_of_keys[rank::ranks].split(tile)]
        for keys in tiles:
            owned = (keys < kv_lens) & (keys >= first_key)
            pages, slots = table[:, keys // page_size].clamp(min=0), keys % page_size
            if layer.token_scales:
                k, v = cache.gather(pages, slots)
            else:
                k, v = k_cache[pages, slots].float(), v_cache[pages, slots].float()
            if layer.cache_dtype:
                k, v = k * self.scales[layer.id][0], v * self.scales[layer.id][1]
            # Unowned slots may hold NaN, which a weight of zero would not remove.
            v = v.masked_fill(~owned[..., None, None], 0)

            logits = torch.einsum("rhgqd,rkhd->rhgqk", padded_q, k)
            if layer.softcap:
                logits = layer.softcap * torch.tanh(logits / layer.softcap)
            if layer.alibi:
                logits = logits - self.slopes[layer.id][..., None] * (keys - positions).abs()
            visible = owned[:, None, None, None]
            if mask is not None:
                visible = mask[padded_tokens[:, None, None, :, None], keys]
            elif layer.causal:
                visible = visible & (keys <= positions)
            if layer.window and mask is None:
                visible = visible & (keys > positions - layer.window)
            if layer.window_right is not None and mask is None:
                visible = visible & (keys <= positions + layer.window_right)
            if layer.chunk and mask is None:
                visible = visible & (keys // layer.chunk == positions // layer.chunk)
            logits = logits.masked_fill(~visible, -torch.inf)

            new_max = row_max.maximum(logits.amax(-1))
            shift = new_max.masked_fill(new_max == -torch.inf, 0)
            weights, rescale = (logits - shift[..., None]).exp(), (row_max - shift).exp()
            row_sum = row_sum * rescale + weights.sum(-1)
            acc = acc * rescale[..., None] + torch.einsum("rhgqk,rkhd->rhgqd", weights, v)
            row_max = new_max

        tokens = torch.arange(len(q), device=q.device, dtype=torch.int32)
        rows = torch.searchsorted(batch.q_indptr[1:], tokens, right=True).clamp(max=len(table) - 1)
        offset = (tokens - batch.q_indptr[rows]).clamp(max=batch.max_q_len - 1)
        out.copy_((acc / row_sum[..., None])[rows, :, :, offset].flatten(1, 2))
        return out, (row_max + row_sum.log())[rows, :, :, offset].flatten(1, 2)


class Quantized(Tiled):
    """Also scales for each KV head, and every format of token scales."""

    supports = replace(Tiled.supports, head_scales=True, token_scales=FORMATS)
