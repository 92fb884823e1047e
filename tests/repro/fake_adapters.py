"""Both forms of adapter for the fake library."""

import dataclasses

from fake_library import kernels

import pagefuzz
from pagefuzz.backends.tiled import Tiled


@pagefuzz.supports(devices=["cpu"], padding=[])
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, out, window=None):
    return kernels.paged_attention(
        q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window, out
    )


@pagefuzz.supports(devices=["cpu"], graphs=True, latent_dims=[(72, 64)], shared_cache=True)
def dense(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, alibi, mask, k_scale, v_scale):
    k, v = k_cache.float() * k_scale, v_cache.float() * v_scale
    return kernels.dense_attention(q, k, v, page_table, kv_lens, q_indptr, scale, alibi, mask)


class Engine(Tiled):
    supports = dataclasses.replace(Tiled.supports, devices=["cpu"])

    def plan(self, batch: pagefuzz.Batch) -> None:
        if kernels.has("stale lengths"):
            batch = dataclasses.replace(batch, kv_lens=batch.kv_lens.clone())
            self.kept = [*getattr(self, "kept", []), batch]
        if kernels.has("no mask"):
            batch = dataclasses.replace(batch, masks={})
        super().plan(batch)

    def write(self, layer: pagefuzz.Layer, k, v):
        super().write(layer, k * layer.k_scale if kernels.has("unscaled write") else k, v)

    def attend(self, layer: pagefuzz.Layer, q, out):
        if kernels.has("no slopes") and layer.alibi:
            self.slopes[layer.id].zero_()
        return kernels.finish(q, self.cache[layer.id].k, *super().attend(layer, q, out))
