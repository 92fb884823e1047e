"""SGLang's Triton kernel that rotates Q and K and writes the cache, in front of `tiled`."""

import torch

from pagefuzz import Supports
from pagefuzz.backends._interpreter import prepare_interpreter, without_torchvision
from pagefuzz.backends.tiled import Tiled

with without_torchvision():
    from sglang.kernels.ops.attention.fused_qk_rope_reshape_and_cache import (
        fused_qk_rope_reshape_and_cache,
    )


class FusedRope(Tiled):
    supports = Supports(
        devices=["cpu"],
        dtypes=["float16"],
        head_dims=[16, 32, 64],
        kv_heads=[1, 2],
        groups=[1, 2, 3],
        page_sizes=[1, 4, 16],
        cache_dtypes=["float8_e4m3fn"],
        max_rows=3,
        max_q_len=6,
        max_kv_len=100,
        rotary=["neox", "interleaved"],
        scratch_page=True,
    )

    def __init__(self, model, cache, limits):
        super().__init__(model, cache, limits)
        prepare_interpreter([layer for layer in model.layers if layer.kv_heads])
        self.cos_sin = model.cos_sin

    def write(self, layer, k, v):
        self.new = k, v

    def attend(self, layer, q, out):
        if not layer.rotary:
            super().write(layer, *self.new)
            return super().attend(layer, q, out)
        rows = self.batch.rows
        positions = [max(0, p) for row in rows for p in range(row.kv_len - row.q_len, row.kv_len)]
        rotated, *_ = fused_qk_rope_reshape_and_cache(
            q,
            *self.new,
            *self.cache[layer.id],
            self.batch.slots[layer.pool],
            torch.tensor(positions),
            self.cos_sin[layer.id],
            torch.tensor(layer.k_scale),
            torch.tensor(layer.v_scale),
            is_neox=layer.rotary == "neox",
            flash_layout=True,
            apply_scale=bool(layer.cache_dtype),
            output_zeros=False,
        )
        return super().attend(layer, rotated.view(q.shape), out)
