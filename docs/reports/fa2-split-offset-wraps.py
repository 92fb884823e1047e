"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Literal

import torch
from flash_attn import flash_attn_with_kvcache
from torch import Tensor

struct_type = cache(partial(make_dataclass, "struct", frozen=True))


class struct:
    def __new__(cls, **fields):
        return struct_type(tuple(sorted(fields)))(**fields)


Batch = Bucket = Layer = Limits = Model = Pool = Row = struct


class KVCache(namedtuple("KVCache", "k v")):
    def load(self, pages, slots, k, v):
        self.k[pages, slots], self.v[pages, slots] = k, v

    def read(self):
        return self


FOUND = [
    'fa2-kvcache 2.8.3.post2: a crash (check `crash`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130',
    'In step 0: CUDA error: an illegal memory access was encountered',
    'It passes without any one of: several queries in a row; num_splits other than 0; several KV heads; grouped heads; a head size other than 64.',
]
CASE = struct(
    dtype=torch.float16, device=torch.device('cuda'), seed=0, knobs={'num_splits': 32},
    limits=struct(), pools=[struct(page_size=256, pages=67)],
    layers=[struct(id=0, q_heads=32, kv_heads=16, head_dim=128, scale=0.08838834764831845, pool=0,
                   window=None, causal=True, window_right=None, softcap=None, sinks=None,
                   alibi=None, shares_cache=None, value_dim=128)],
    steps=[struct(
        tokens=16386, q_lens=[2731, 2731, 2731, 2731, 2731, 2731],
        kv_lens=[2731, 2731, 2731, 2731, 2731, 2731], requests=[0, 1, 2, 3, 4, 5],
        page_tables=[
            [
                [*range(1, 12)], [*range(12, 23)], [*range(23, 34)], [*range(34, 45)],
                [*range(45, 56)], [*range(56, 67)],
            ],
        ],
        new_slots=[
            [
                *range(256, 2987), *range(3072, 5803), *range(5888, 8619), *range(8704, 11435),
                *range(11520, 14251), *range(14336, 17067),
            ],
        ],
        host={'max_q_len': 2731},
    )],
)


# The code under test
def attention_layers(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.kv_heads]


def window_left(layer: Layer) -> int:
    """Keys to the left of the query, or -1 for no window."""
    return layer.window - 1 if layer.window else -1


def window_size(layer: Layer) -> tuple[int, int]:
    """As FlashAttention takes it."""
    return window_left(layer), -1 if layer.window_right is None else layer.window_right


def per_head(
    model: Model, field: Literal["sinks", "alibi"], dtype: torch.dtype = torch.float32
) -> dict[int, Tensor]:
    """By layer id, for the layers that have it."""
    return {
        layer.id: torch.tensor(values, dtype=dtype, device=model.device)
        for layer in attention_layers(model)
        if (values := getattr(layer, field))
    }


class WithKVCache:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.num_splits = cache, model.knobs["num_splits"]
        self.slopes = per_head(model, "alibi")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_k, self.new_v = k, v

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        by_row = (len(batch.rows), batch.max_q_len)
        appends = layer.shares_cache is None
        result, lse = flash_attn_with_kvcache(
            q.unflatten(0, by_row),
            *self.cache[layer.id],
            k=self.new_k.unflatten(0, by_row) if appends else None,
            v=self.new_v.unflatten(0, by_row) if appends else None,
            cache_seqlens=batch.kv_lens - batch.max_q_len if appends else batch.kv_lens,
            block_table=batch.page_tables[layer.pool],
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            alibi_slopes=self.slopes.get(layer.id),
            num_splits=self.num_splits,
            return_softmax_lse=True,
        )
        return result.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


# The driver
@torch.no_grad()
def main(case, adapter, earlier=()):
    torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
    generator = torch.Generator(case.device).manual_seed(case.seed)
    (step,), (layer,), (pool,) = case.steps, case.layers, case.pools
    randn = partial(torch.randn, generator=generator, dtype=case.dtype, device=case.device)
    q = randn(step.tokens, layer.q_heads, layer.head_dim)
    k = randn(pool.pages * pool.page_size, layer.kv_heads, layer.head_dim)  # by slot
    v = randn(pool.pages * pool.page_size, layer.kv_heads, layer.value_dim)
    # Until the adapter writes them, the new tokens' slots are wrong.
    new = k.new_tensor([n for n in step.new_slots[layer.pool] if n >= 0], dtype=torch.long)
    cache = [half.index_put((new,), -half[new]) for half in (k, v)]
    cache = [half.unflatten(0, (-1, pool.page_size)) for half in cache]
    inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
    new_slots = torch.tensor(step.new_slots[layer.pool], device=case.device)
    inputs["k"], inputs["v"] = k[new_slots], v[new_slots]
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    fields = {"layers": layers, "pools": pools, "knobs": knobs}
    model = Model(dtype=case.dtype, device=case.device, **fields)
    adapter = adapter(model, {layer.id: KVCache(*cache)}, case.limits)
    ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
    shared = {"q_indptr": ints([0, *accumulate(step.q_lens)])}
    shared |= {"kv_lens": ints(step.kv_lens), "page_tables": tuple(map(ints, step.page_tables))}
    masks = {}
    rows = []
    for number, (request, kv_len) in enumerate(zip(step.requests, step.kv_lens, strict=True)):
        row = {"request": request, "q_len": step.q_lens[number], "kv_len": kv_len}
        rows.append(struct(is_padding=request is None, **row))
    rows = tuple(rows)
    batch = Batch(rows=rows, masks=masks, **shared, **step.host)
    adapter.plan(batch)
    adapter.write(layer, inputs["k"], inputs["v"])
    result = adapter.attend(layer, inputs["q"], inputs["out"])
    torch.cuda.synchronize()
    print("passed")


if __name__ == "__main__":
    main(CASE, WithKVCache)
