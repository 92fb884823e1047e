"""cuDNN's paged attention, through FlashInfer's two functions. cuDNN has no cache append."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudnn import backend_version, cudnnGraphNotSupportedError
from flashinfer.cudnn import cudnn_batch_decode_with_kv_cache, cudnn_batch_prefill_with_kv_cache
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import attention_layers, per_head, window_left
from pagefuzz.backends.flashinfer.paged import BEFORE_0_7, release, workspace

# FlashInfer 0.7 requires this frontend. Older ones lack only sinks and is_cuda_graph_compatible.
CURRENT_FRONTEND = release("nvidia-cudnn-frontend") >= (1, 34)
BACKEND = int(backend_version())

COMMON = Supports(
    devices=["cuda"],
    page_sizes=[2**power for power in range(21)],
    graphs=True,
    window=True,
    sinks=CURRENT_FRONTEND,
    shared_cache=True,
    # cuDNN builds an execution plan for every new shape, and compiles a kernel for some.
    compiles_on=["shapes"],
)


class Cudnn:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache = model, cache
        self.sinks = per_head(model, "sinks")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor | None]:
        try:
            result, lse_base_2 = self.call(
                layer,
                q,
                *(k_or_v.transpose(1, 2) for k_or_v in self.cache[layer.id]),
                layer.scale,
                workspace(self.model.device),
                actual_seq_lens_kv=self.batch.kv_lens.view(-1, 1, 1, 1),
                block_tables=self.batch.page_tables[layer.pool],
                is_cuda_graph_compatible=CURRENT_FRONTEND and bool(self.batch.bucket),
                out=out,
            )
        except cudnnGraphNotSupportedError as error:
            raise Unsupported(f"cuDNN declines: {str(error).splitlines()[0]}") from error
        return result, None if lse_base_2 is None else lse_base_2 * math.log(2)


class Decode(Cudnn):
    supports = replace(
        COMMON,
        head_dims=range(8, 257, 8),
        head_dim_pairs=[(192, 128)],
        uniform_q_len=True,
        padding=["dummy_page"],  # "Every request needs kv_len >= q_len_per_req"
        padding_tokens=False,
    )
    if BEFORE_0_7:  # One bfloat16 query a row, contiguous tensors, and no LSE.
        supports = replace(supports, max_q_len=1, window=False, sinks=False, strided_q=False)
        supports = replace(supports, dtypes=["bfloat16"], layouts=["HND"], storages=["separate"])

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> Any:
        width = self.batch.page_tables[layer.pool].shape[1]
        # cuDNN wants the table's capacity here, as FlashInfer's own wrapper gives it.
        options["max_sequence_kv"] = width * self.model.pools[layer.pool].page_size
        if BEFORE_0_7:
            return plain_decode(*arguments, **options), None
        return cudnn_batch_decode_with_kv_cache(
            *arguments,
            q_len_per_req=self.batch.max_q_len,
            window_left=window_left(layer),
            sinks=self.sinks.get(layer.id),
            return_lse=True,
            **options,
        )


def plain_decode(*arguments: Any, **options: Any) -> Any:
    try:
        return cudnn_batch_decode_with_kv_cache(*arguments, **options)
    except ValueError as error:
        # FlashInfer 0.6 caches a graph that cuDNN has declined, and builds it again next time.
        if "attn_scale with tensor and value" not in str(error):
            raise
        raise Unsupported("cuDNN declined this shape before") from error


class Prefill(Cudnn):
    supports = replace(COMMON, head_dims=[128], head_dim_pairs=[(192, 128)], non_causal=True)
    if BACKEND < 92500:  # cuDNN takes sequences of length 0 from 9.25 on.
        supports = replace(supports, padding=["dummy_page"])

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        # FlashInfer refuses this when it is called, but a replay does not call it.
        grouped = any(layer.group > 1 for layer in attention_layers(self.model))
        tokens = {len(batch.slots[0]), sum(row.q_len for row in batch.rows)}
        if BACKEND < 92700 and grouped and batch.max_q_len == 1 and tokens != {len(batch.rows)}:
            raise Unsupported("a grouped decode step's LSE, unless tokens and rows are one to one")

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> Any:
        return cudnn_batch_prefill_with_kv_cache(
            *arguments,
            max_token_per_sequence=self.batch.max_q_len,
            max_sequence_kv=self.batch.max_kv_len,
            batch_offsets_q=self.batch.q_indptr,
            batch_offsets_units="tokens",
            causal=layer.causal,
            window_left=layer.window - 1 if layer.window else None,
            sinks=self.sinks.get(layer.id),
            return_lse=True,
            **options,
        )
