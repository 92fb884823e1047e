"""FlashInfer's paged prefill wrapper, on its `fa2` and `fa3` kernels and on those that it picks."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Layer, Unsupported
from pagefuzz.backends.flashinfer.paged import (
    BEFORE_0_7,
    COMMON,
    FA2_KERNELS,
    OUTPUTS,
    Paged,
    workspace,
)


class Prefill(Paged):
    kernels: str

    def new_wrapper(self, layer: Layer, layout: str, **mask_buffers: Tensor) -> Any:
        buffers = self.graph_buffers(self.max_pages(layer.pool)) | mask_buffers
        arguments = workspace(self.model.device), layout
        options = {
            "use_cuda_graph": bool(buffers),
            "backend": self.kernels,
            **{f"{name}_buf": buffer for name, buffer in buffers.items()},
        }
        if layer.sinks:
            return flashinfer.BatchAttentionWithAttentionSinkWrapper(
                *arguments, **options, **self.sink_variant(layer)
            )
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(*arguments, **options)

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        wrapper.plan(*arguments, head_dim_vo=layer.value_dim, causal=layer.causal, **options)


class PrefillFA3(Prefill):
    supports = replace(COMMON, non_causal=True, scratch_page=True, knobs=OUTPUTS, rounded_sum=False)
    kernels = "fa3"


class PrefillFA2(Prefill):
    supports = replace(
        FA2_KERNELS,
        head_dim_pairs=[(192, 128)],
        non_causal=True,
        masks=["tree", "custom"],
        knobs={**FA2_KERNELS.knobs, "packed_mask": (0, 1)},
    )
    kernels = "fa2"

    def new_wrapper(self, layer: Layer, layout: str, **mask_buffers: Tensor) -> Any:
        k, v = self.cache[layer.id]
        if BEFORE_0_7 and k.stride() != v.stride():
            raise Unsupported("K and V must have the same strides")
        if self.batch.bucket and self.batch.masks:
            # Each row's bits start on a byte.
            rows, mask = len(self.batch.rows), self.batch.masks[layer.id]
            mask_buffers["custom_mask"] = mask.new_zeros(mask.numel() // 8 + rows).byte()
            mask_buffers["mask_indptr"] = self.ints(rows + 1)
        return super().new_wrapper(layer, layout, **mask_buffers)

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        if not self.batch.masks:
            super().plan_wrapper(wrapper, layer, *arguments, **options)
            return
        qo_indptr, indptr, indices, last_page_len, *heads, page_size = arguments
        # last_page_len is documented as at least 1: masks span (pages - 1) * page_size + it.
        last_page_len.masked_fill_(last_page_len == 0, page_size)
        if layer.window:
            # The mask holds the window by tree depth. The kernel's is by index, so widen it.
            options["window_left"] += self.batch.max_q_len - 1
        wrapper.plan(
            *(each.to(self.model.device) for each in (qo_indptr, indptr, indices, last_page_len)),
            *heads,
            page_size,
            head_dim_vo=layer.value_dim,
            **self.flat_mask(layer, qo_indptr),
            **options,
        )

    def flat_mask(self, layer: Layer, qo_indptr: Tensor) -> dict[str, Tensor]:
        spans = zip(self.batch.rows, pairwise(qo_indptr.tolist()), strict=True)
        whole = self.batch.masks[layer.id]
        parts = [whole[start:end, : row.kv_len].flatten() for row, (start, end) in spans]
        mask = torch.cat(parts)
        if not self.model.knobs["packed_mask"]:
            return {"custom_mask": mask}
        # The docs ask for `packbits` over the whole batch; the kernel reads the low bit first.
        return {"packed_custom_mask": flashinfer.packbits(mask, "little")}


class PrefillAuto(PrefillFA2):
    kernels = "auto"
