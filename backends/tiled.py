"""Online softmax over tiles of keys, in plain PyTorch. Start here to write a class adapter.

Like a real kernel it reads lengths and page ids only on the device, so it can be captured in a
graph: its loops are bounded by the host limits `max_q_len` and `max_kv_len`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported

MIN_TILE = 16
MAX_TILES = 4
# A skewed batch costs rows * max_q_len * max_kv_len here, and a graph keeps every temporary.
MOST_ELEMENTS, MOST_IN_A_GRAPH = 2**29, 2**26


class Tiled:
    supports = Supports(
        head_dim_pairs=[(192, 128)],
        latent_dims=[(576, 512)],
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
        graphs=True,
        window=True,
        non_causal=True,
        softcap=True,
        sinks=True,
        alibi=True,
        masks=["tree", "custom"],
        shared_cache=True,
        tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
        scratch_page=True,
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.pools, self.cache = model.pools, cache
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
            k, v = k.float() / layer.k_scale, v.float() / layer.v_scale
        for cache, new in zip(self.cache[layer.id], (k, v), strict=True):
            cache[slots // pool.page_size, slots % pool.page_size] = new.to(cache.dtype)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, (k_cache, v_cache) = self.batch, self.cache[layer.id]
        per_key = layer.q_heads * batch.max_q_len + layer.kv_heads * layer.head_dim
        most = MOST_IN_A_GRAPH if batch.bucket else MOST_ELEMENTS
        if len(batch.rows) * batch.max_kv_len * per_key > most:
            raise Unsupported("the batch is too large once every row is padded to the longest")
        page_size, table = k_cache.shape[1], batch.page_tables[layer.pool]
        starts, kv_lens = batch.q_indptr[:-1, None], batch.kv_lens[:, None]
        q_lens = batch.q_indptr[1:, None] - starts

        # Every row is padded to max_q_len: [rows, kv_heads, group, max_q_len, dim].
        offsets = torch.arange(batch.max_q_len, device=q.device)
        padded_tokens = (starts + offsets).clamp(max=len(q) - 1)
        k_scale, v_scale = (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1, 1)
        padded_q = q[padded_tokens].float() * (layer.scale * k_scale)
        padded_q = padded_q.unflatten(2, (layer.kv_heads, layer.group)).permute(0, 2, 3, 1, 4)
        positions = (kv_lens - q_lens + offsets)[:, None, None, :, None]
        first_key = kv_lens - q_lens + 1 - layer.window if layer.window else 0

        peak = padded_q.new_full(padded_q.shape[:-1], -torch.inf)
        total = torch.zeros_like(peak)
        if layer.id in self.sinks:
            peak, total = peak.maximum(self.sinks[layer.id]), total + 1
        sums = padded_q.new_zeros((*peak.shape, layer.value_dim))
        tile = max(MIN_TILE, -(-batch.max_kv_len // MAX_TILES))
        for start in range(0, batch.max_kv_len, tile):
            keys = torch.arange(start, min(start + tile, batch.max_kv_len), device=q.device)
            owned = (keys < kv_lens) & (keys >= first_key)
            pages, slots = table[:, keys // page_size].clamp(min=0), keys % page_size
            k = k_cache[pages, slots].float()
            # Unowned slots may hold NaN, which a weight of zero would not remove.
            v = v_cache[pages, slots].float().masked_fill(~owned[..., None, None], 0)

            logits = torch.einsum("rhgqd,rkhd->rhgqk", padded_q, k)
            if layer.softcap:
                logits = layer.softcap * torch.tanh(logits / layer.softcap)
            if layer.alibi:
                logits = logits - self.slopes[layer.id][..., None] * (keys - positions).abs()
            visible = owned[:, None, None, None]
            if batch.masks:
                visible = batch.masks[layer.id][padded_tokens[:, None, None, :, None], keys]
            elif layer.causal:
                visible = visible & (keys <= positions)
            if layer.window and not batch.masks:
                visible = visible & (keys > positions - layer.window)
            logits = logits.masked_fill(~visible, -torch.inf)

            new_peak = peak.maximum(logits.amax(-1))
            shift = new_peak.masked_fill(new_peak == -torch.inf, 0)
            weights, rescale = (logits - shift[..., None]).exp(), (peak - shift).exp()
            total = total * rescale + weights.sum(-1)
            sums = sums * rescale[..., None] + torch.einsum("rhgqk,rkhd->rhgqd", weights, v)
            peak = new_peak

        tokens = torch.arange(len(q), device=q.device, dtype=torch.int32)
        rows = torch.searchsorted(batch.q_indptr[1:], tokens, right=True).clamp(max=len(table) - 1)
        offset = (tokens - batch.q_indptr[rows]).clamp(max=batch.max_q_len - 1)
        out.copy_((sums * v_scale / total[..., None])[rows, :, :, offset].flatten(1, 2))
        return out, (peak + total.log())[rows, :, :, offset].flatten(1, 2)
