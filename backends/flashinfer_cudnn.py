"""cuDNN's paged attention, through FlashInfer's two functions. cuDNN has no cache append."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from cudnn import cudnnGraphNotSupportedError
from flashinfer.cudnn import cudnn_batch_decode_with_kv_cache, cudnn_batch_prefill_with_kv_cache
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends.flashinfer import window_left, workspace

COMMON = Supports(
    devices=["cuda"],
    page_sizes=[2**power for power in range(21)],
    graphs=True,
    window=True,
    sinks=True,
    shared_cache=True,
    # cuDNN builds an execution plan for every new shape, and compiles a kernel for some.
    compiles_on=["shapes"],
)
# In FlashInfer 0.6, decode takes one query a row and contiguous tensors, and gives no LSE.
PLAIN_DECODE = "return_lse" not in inspect.signature(cudnn_batch_decode_with_kv_cache).parameters


class Cudnn:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache = model, cache
        self.sinks = {
            layer.id: torch.tensor(layer.sinks, dtype=torch.float32, device=model.device)
            for layer in model.layers
            if layer.sinks
        }

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor | None]:
        try:
            result, lse_base_2 = self.call(
                layer,
                q,
                *(half.transpose(1, 2) for half in self.cache[layer.id]),
                layer.scale,
                workspace(self.model.device),
                actual_seq_lens_kv=self.batch.kv_lens.view(-1, 1, 1, 1),
                block_tables=self.batch.page_tables[layer.pool],
                is_cuda_graph_compatible=bool(self.batch.bucket),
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
    if PLAIN_DECODE:
        supports = replace(supports, max_q_len=1, window=False, sinks=False, strided_q=False)
        supports = replace(supports, layouts=["HND"], storages=["separate"])

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> Any:
        width = self.batch.page_tables[layer.pool].shape[1]
        # cuDNN wants the table's capacity here, as FlashInfer's own wrapper gives it.
        options["max_sequence_kv"] = width * self.model.pools[layer.pool].page_size
        if PLAIN_DECODE:
            return cudnn_batch_decode_with_kv_cache(*arguments, **options), None
        return cudnn_batch_decode_with_kv_cache(
            *arguments,
            q_len_per_req=self.batch.max_q_len,
            window_left=window_left(layer),
            sinks=self.sinks.get(layer.id),
            return_lse=True,
            **options,
        )


class Prefill(Cudnn):
    supports = replace(COMMON, head_dims=[128], head_dim_pairs=[(192, 128)], non_causal=True)

    def call(self, layer: Layer, *arguments: Any, **options: Any) -> Any:
        try:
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
        except ValueError as error:
            if "packed LSE cannot be served" not in str(error):
                raise
            raise Unsupported("a grouped decode step's LSE with rows that have no query") from error
