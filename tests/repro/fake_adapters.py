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


class Engine(Tiled):
    supports = dataclasses.replace(Tiled.supports, devices=["cpu"])

    def plan(self, batch: pagefuzz.Batch) -> None:
        if kernels.has("stale lengths"):
            batch = dataclasses.replace(batch, kv_lens=batch.kv_lens.clone())
            self.kept = [*getattr(self, "kept", []), batch]
        super().plan(batch)

    def attend(self, layer: pagefuzz.Layer, q, out):
        return kernels.finish(q, self.cache[layer.id].k, *super().attend(layer, q, out))
