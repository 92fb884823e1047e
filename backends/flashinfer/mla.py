"""FlashInfer's absorbed MLA, `BatchMLAPagedAttentionWrapper`, with its own cache append."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import to_fp8
from pagefuzz.backends._gpu import DTYPES
from pagefuzz.backends.flashinfer.paged import BEFORE_0_7, Paged, refusing, workspace

DECLINED = {
    "causal tile boundary": "a causal tile boundary at which the kernel would omit a key",
    "work items": "a plan of more than 16,384 work items",
}


class LatentFA2(Paged):
    supports = Supports(
        devices=["cuda"],
        dtypes=DTYPES,
        head_dims=(),
        latent_dims=[(576, 512)],
        cache_dtypes=[] if BEFORE_0_7 else ["float8_e4m3fn"],
        graphs=True,
        non_causal=True,
        shared_cache=True,
        padding_tokens=False,
        scratch_page=True,
        knobs={"natural_lse": (0, 1)},
        compiles_on=["dtype", "fp8"],
        rounded_sum=True,  # compute_mla_pv in mla.cuh
    )
    kernels = "fa2"

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        if any(layer.cache_dtype for layer in self.layers):
            on_hopper = torch.cuda.get_device_capability(model.device)[0] == 9
            if model.dtype != torch.bfloat16 or not on_hopper:
                raise Unsupported("an FP8 cache needs bfloat16 queries and a Hopper GPU")
        self.latents = {layer.id: cache[layer.id].k[:, :, 0] for layer in self.layers}

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        names = "qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr"
        buffers = self.graph_buffers(self.max_pages(layer.pool), names)
        return flashinfer.BatchMLAPagedAttentionWrapper(
            workspace(self.model.device),
            use_cuda_graph=bool(buffers),
            backend=self.kernels,
            **buffers,
        )

    def plan_attention(self, batch: Batch) -> None:
        tables = self.page_lists()
        for layer in self.layers:
            qo_indptr, kv_indptr, kv_indices, _ = tables[layer.pool]
            if BEFORE_0_7:  # int64 offsets would pick a kernel that reads two lengths as one.
                qo_indptr = qo_indptr.int()
            with refusing(ValueError, DECLINED):
                # 0.7 prefers `metadata=`, but these are the only keywords that 0.6 has too.
                self.wrapper(layer).plan(
                    qo_indptr=qo_indptr,
                    kv_indptr=kv_indptr,
                    kv_indices=kv_indices,
                    kv_len_arr=self.kv_lens(),
                    num_heads=layer.q_heads,
                    head_dim_ckv=layer.value_dim,
                    head_dim_kpe=layer.head_dim - layer.value_dim,
                    page_size=self.model.pools[layer.pool].page_size,
                    causal=layer.causal,
                    sm_scale=layer.scale,
                    q_data_type=self.model.dtype,
                    kv_data_type=self.latents[layer.id].dtype,
                )

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        rows, positions, *table = self.appends[layer.pool]
        latents = self.latents[layer.id]
        new = to_fp8(k, layer.k_scale, latents.dtype) if layer.cache_dtype else k
        flashinfer.append_paged_mla_kv_cache(
            *split_rope(layer, new[:, 0]), rows, positions, *split_rope(layer, latents), *table
        )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        q_nope, q_pe = split_rope(layer, q)
        ckv_cache, kpe_cache = split_rope(layer, self.latents[layer.id])
        cache_scale = layer.k_scale if layer.cache_dtype else None
        natural = bool(self.model.knobs["natural_lse"])
        result, lse = self.wrapper(layer).run(
            q_nope=q_nope,
            q_pe=q_pe,
            ckv_cache=ckv_cache,
            kpe_cache=kpe_cache,
            out=out,
            return_lse=True,
            return_lse_base_on_e=natural,
            ckv_scale=cache_scale,
            kpe_scale=cache_scale,
        )
        return result, lse if natural else lse * math.log(2)


class LatentFA3(LatentFA2):
    supports = replace(LatentFA2.supports, cache_dtypes=["float8_e4m3fn"], rounded_sum=False)
    kernels = "fa3"


def split_rope(layer: Layer, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The compressed channels, which are also the values, and the rotary ones."""
    return vectors[..., : layer.value_dim], vectors[..., layer.value_dim :]
