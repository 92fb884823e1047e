"""FlashInfer's rotary embeddings and cache append, in front of its `fa2` prefill.

One kernel does both for an FP8 cache. The library has none for other caches, so they take two.
"""

from dataclasses import replace

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Layer, Unsupported
from pagefuzz.backends.flashinfer.paged import COMMON, FP8
from pagefuzz.backends.flashinfer.prefill import Prefill


class RopeAppend(Prefill):
    supports = replace(
        COMMON,
        window=False,
        softcap=False,
        scratch_page=True,
        rotary=["neox", "interleaved", "partial"],
        cache_dtypes=FP8,
        fp8_queries=True,  # The fused kernel returns them in the cache's dtype.
        knobs={"enable_pdl": (0, 1)},
        # FP8 costs a compile too, but a search without it would never reach the fused kernel.
        compiles_on=["dtype", "head_dim"],
    )
    kernels = "fa2"

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        if layer.rotary:
            self.new_kv = k, v  # They are rotated together with the queries.
        else:
            super().write(layer, k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor | None]:
        if layer.rotary and layer.shares_cache is not None:
            q, _ = self.rotated(layer, q, q)
        elif layer.rotary and layer.cache_dtype:
            q = self.rotate_and_append(layer, q, *self.new_kv)
        elif layer.rotary:
            q, k = self.rotated(layer, q, self.new_kv[0])
            super().write(layer, k, self.new_kv[1])
        return super().attend(layer, q, out)

    def rotated(self, layer: Layer, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        _, positions, *_ = self.appends[layer.pool]
        new_q, new_k = flashinfer.apply_rope_with_cos_sin_cache(
            positions,
            q.flatten(1),
            k.flatten(1),
            layer.head_dim,
            self.model.cos_sin[layer.id],
            is_neox=layer.rotary != "interleaved",
        )
        return new_q.view(q.shape), new_k.view(k.shape)

    def rotate_and_append(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns the rotated queries."""
        pool, cos_sin = self.model.pools[layer.pool], self.model.cos_sin[layer.id]
        rows, positions, indices, indptr, _ = self.appends[layer.pool]
        turning = cos_sin.shape[1]
        if layer.v_scale != layer.k_scale:  # It has one scale for both.
            if v.dtype == torch.float16:
                raise Unsupported("two cache scales, whose ratio would round V in float16")
            v = v * (layer.k_scale / layer.v_scale)
        parts = flashinfer.rope.rope_quantize_fp8_append_paged_kv_cache(
            *(each[..., :turning] for each in (q, k)),
            *(each[..., turning:] if turning < layer.head_dim else None for each in (q, k)),
            v,
            cos_sin,
            positions,
            self.cache[layer.id],
            indices,
            indptr,
            rows,
            positions,
            is_neox=layer.rotary != "interleaved",
            quantize_dtype=self.cache_dtype(layer),
            quant_scale_kv=1 / layer.k_scale,
            page_size=pool.page_size,
            kv_layout=pool.layout,
            enable_pdl=bool(self.model.knobs["enable_pdl"]),
        )
        return torch.cat([part.to(q.dtype) for part in parts], -1)
