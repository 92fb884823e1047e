"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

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
    'flashmla 0.35.0: an exception (check `error`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130',
    'In step 0, layer 0: RuntimeError: dense_attn_decode_interface, api/dense_decode.cpp:94, out must have shape (batch_size, num_heads, q_seq_per_hk, head_size_v)',
    'It passes without several queries in a row.',
]
CASE = struct(
    dtype=torch.float16, device=torch.device('cuda'), seed=0, knobs={'allocates_out': 0},
    limits=struct(), pools=[struct(page_size=64, pages=2)],
    layers=[struct(id=0, q_heads=1, kv_heads=1, head_dim=576, scale=0.041666666666666664, pool=0,
                   causal=True, value_dim=512)],
    steps=[struct(tokens=2, q_lens=[2], kv_lens=[2], requests=[0], page_tables=[[[1]]],
                  host={'max_q_len': 2})],
)


# The code under test
class Dense:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.allocates_out = cache, model.knobs["allocates_out"]

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        by_row = (len(batch.rows), batch.max_q_len)
        # A new one is empty, so the call makes its schedule, and a replay makes it again.
        schedule, _ = get_mla_metadata()
        result, lse = flash_mla_with_kvcache(
            q.unflatten(0, by_row),
            self.cache[layer.id].k,
            block_table=batch.page_tables[layer.pool],
            cache_seqlens=batch.kv_lens,
            head_dim_v=layer.value_dim,
            tile_scheduler_metadata=schedule,
            softmax_scale=layer.scale,
            causal=layer.causal,
            out=None if self.allocates_out else out.unflatten(0, by_row),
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
    v = k[..., : layer.value_dim]  # V is the first channels of K
    dtype = case.dtype
    shape = (pool.pages, pool.page_size, layer.kv_heads)
    k_cache = torch.zeros(*shape, layer.head_dim, dtype=dtype, device=case.device)
    v_cache = k_cache[..., : layer.value_dim]
    cache = k_cache, v_cache
    contents = (k, v)
    for half, held in zip(cache, contents, strict=True):
        half.copy_(held.view(half.shape))
    inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    model = Model(dtype=case.dtype, device=case.device, layers=layers, pools=pools, knobs=knobs)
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
    result = adapter.attend(layer, inputs["q"], inputs["out"])
    torch.cuda.synchronize()
    print("passed")


if __name__ == "__main__":
    main(CASE, Dense)
