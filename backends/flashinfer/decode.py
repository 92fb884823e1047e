"""FlashInfer's paged decode wrapper: on CUDA cores, on tensor cores, and verifying drafts."""

from dataclasses import replace
from typing import Any

import flashinfer

from pagefuzz import Layer
from pagefuzz.backends.flashinfer.paged import BEFORE_0_7, FA2_KERNELS, OUTPUTS, Paged, workspace


class TensorCoreDecode(Paged):
    supports = replace(
        FA2_KERNELS,
        max_q_len=1,
        padding=["no_context", "dummy_page"],
        padding_tokens=False,
        sinks=hasattr(flashinfer, "BatchDecodeWithAttentionSinkWrapper"),
    )
    kernels, tensor_cores = "fa2", True

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        buffers = self.graph_buffers(self.max_pages(layer.pool))
        buffers.pop("qo_indptr", None)
        arguments = workspace(self.model.device), layout
        options = {
            "use_cuda_graph": bool(buffers),
            "backend": self.kernels,
            **{f"{name}_buffer": buffer for name, buffer in buffers.items()},
        }
        if layer.sinks:
            return flashinfer.BatchDecodeWithAttentionSinkWrapper(
                *arguments, **options, **self.sink_variant(layer)
            )
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            *arguments, **options, use_tensor_cores=self.tensor_cores
        )

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        wrapper.plan(*arguments[1:], **options)  # It takes no qo_indptr.


class Decode(TensorCoreDecode):
    supports = replace(
        TensorCoreDecode.supports,
        rounded_sum=False,
        groups=(1, 2, 3, 4, 8) if BEFORE_0_7 else (1, 2, 3, 4, 6, 8, 16),
        sinks=False,
        knobs=OUTPUTS,
    )
    tensor_cores = False


class Verify(TensorCoreDecode):
    # With several queries a row, plan() refuses a row that has fewer keys.
    supports = replace(
        TensorCoreDecode.supports, max_q_len=64, uniform_q_len=True, padding=["dummy_page"]
    )

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        wrapper.plan(*arguments[1:], **options, q_len_per_req=self.batch.max_q_len)


class DecodeAuto(Decode):
    """The wrapper's defaults."""

    kernels = "auto"


class VerifyAuto(Verify):
    kernels = "auto"
