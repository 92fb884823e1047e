"""The baseline: a scenario's calls, checked the way the libraries' own tests check theirs.

Every step is eager and has normal data. Only the output is compared, one request at a time.
"""

from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz._data.masks import step_mask
from pagefuzz.backends._protocol import AdapterFactory
from pagefuzz.oracle._logits import log_sum_exp, modify_logits
from pagefuzz.oracle._visibility import visible
from pagefuzz.scenario import Pool, Row, Scenario, Step
from pagefuzz.scenario._geometry import (
    cache_owner,
    cache_scales,
    cached_layers,
    context_limit,
    live_rows,
    mask_kinds,
)

TOLERANCE = 0.03


def check(factory: AdapterFactory, scenario: Scenario, device: torch.device) -> int:
    """Returns the number of calls."""
    dtype, layers = getattr(torch, scenario.dtype), cached_layers(scenario)
    pools = tuple(replace(pool, layout="NHD", storage="separate") for pool in scenario.pools)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    def kv(layer: Layer, *shape: int) -> KVCache:
        k = normal(*shape, layer.kv_heads, layer.head_dim)
        v = k[..., : layer.value_dim] if layer.latent else normal(*k.shape[:-1], layer.value_dim)
        return KVCache(k, v)

    def stored(layer: Layer, values: KVCache) -> KVCache:
        if not layer.cache_dtype:
            return values
        k, v = (half.to(getattr(torch, layer.cache_dtype)) for half in values)
        return KVCache(k, k[..., : layer.value_dim] if layer.latent else v)

    owners = [layer for layer in layers if layer.shares_cache is None]
    own = {e.id: stored(e, kv(e, pools[e.pool].pages, pools[e.pool].page_size)) for e in owners}
    caches = {layer.id: own[cache_owner(layer)] for layer in layers}
    batches = [_batch(live_rows(step), layers, pools, device) for step in scenario.steps]
    model = Model(
        dtype=dtype, device=device, layers=scenario.layers, pools=pools, knobs=scenario.knobs
    )
    limits = Limits(
        max_rows=max(len(batch.rows) for batch in batches),
        max_tokens=max(len(batch.slots[0]) for batch in batches),
        max_kv_len=context_limit(scenario),
        buckets=(),
        mask_kinds=mask_kinds(scenario.steps),
    )
    adapter = factory(model, caches, limits)
    for batch in batches:
        adapter.plan(batch)
        for layer in layers:
            cache, slots = caches[layer.id], batch.slots[layer.pool]
            q, k_scale, v_scale = (
                normal(len(slots), layer.q_heads, layer.head_dim),
                *cache_scales(layer),
            )
            if layer in owners and hasattr(adapter, "write"):
                k, v = kv(layer, len(slots))
                adapter.write(layer, *((k * k_scale, v * v_scale) if layer.cache_dtype else (k, v)))
            elif layer in owners:
                for half, values in zip(cache, stored(layer, kv(layer, len(slots))), strict=True):
                    half.flatten(0, 1)[slots] = values
            out = q.new_empty((len(q), layer.q_heads, layer.value_dim))
            result = adapter.attend(layer, q, out)
            actual = result[0] if isinstance(result, tuple) else out if result is None else result
            q_lens = [row.q_len for row in batch.rows]
            masks = batch.masks[layer.id].split(q_lens) if batch.masks else [None] * len(q_lens)
            tables = batch.page_tables[layer.pool]
            requests = zip(q.split(q_lens), batch.rows, tables, masks, strict=True)
            expected = torch.cat([_one_request(layer, cache, *each) for each in requests])
            # Large scales make some weights so sharp that no fixed tolerance holds.
            tolerance = (
                TOLERANCE
                * max(1.0, layer.scale * k_scale * layer.head_dim**0.5)
                * max(1.0, v_scale)
            )
            torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
    return len(batches) * len(layers)


def _batch(
    live: list[Row], layers: list[Layer], pools: tuple[Pool, ...], device: torch.device
) -> Batch:
    def ints(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    rows = [replace(r, pages=tuple(tuple(max(0, p) for p in ps) for ps in r.pages)) for r in live]
    tables, slots = [], []
    for index, pool in enumerate(pools):
        lists, size = [row.pages[index] for row in rows], pool.page_size
        width = max(map(len, lists))
        tables.append(ints([pages + (0,) * (width - len(pages)) for pages in lists]))
        new = [(r.pages[index], at) for r in rows for at in range(r.kv_len - r.q_len, r.kv_len)]
        slots.append(ints([pages[at // size] * size + at % size for pages, at in new]))
    spans = [pool.pages_per_block for pool in pools]
    longest, masked = max(row.kv_len for row in rows), layers * any(row.mask for row in rows)
    masks = {layer.id: step_mask(Step(rows=tuple(rows)), layer, longest) for layer in masked}
    return Batch(
        rows=tuple(rows),
        bucket=None,
        max_q_len=max(row.q_len for row in rows),
        max_kv_len=longest,
        q_indptr=ints(list(accumulate((row.q_len for row in rows), initial=0))),
        kv_lens=ints([row.kv_len for row in rows]),
        page_tables=tuple(tables),
        block_tables=tuple(
            t[:, ::n] // n if n > 1 else t for t, n in zip(tables, spans, strict=True)
        ),
        slots=tuple(slots),
        masks={layer: torch.tensor(mask, device=device) for layer, mask in masks.items()},
    )


def _one_request(
    layer: Layer, cache: KVCache, q: Tensor, row: Row, table: Tensor, mask: Tensor | None
) -> Tensor:
    pages = table[: len(row.pages[layer.pool])]
    k, v = (
        half[pages].flatten(0, 1)[: row.kv_len].float().repeat_interleave(layer.group, 1)
        for half in cache
    )
    if layer.cache_dtype:
        k, v = k * layer.k_scale, v * layer.v_scale
    logits = torch.einsum("qhd,khd->hqk", q.float(), k) * layer.scale
    keys = torch.arange(row.kv_len, device=q.device)
    queries = keys[row.kv_len - row.q_len :, None]
    seen = visible(layer, queries, keys, row.kv_len) if mask is None else mask[:, : row.kv_len]
    logits = modify_logits(layer, logits, queries, keys).masked_fill_(~seen, -torch.inf)
    weights = (logits - log_sum_exp(layer, logits)).exp() if layer.sinks else logits.softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)
