"""The kernels of vLLM's indexer, called as its `sparse_attn_indexer` calls them."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from pagefuzz import Batch, Indexer, Limits, Model
from pagefuzz.backends._interpreter import INTERPRETED, keep_flags_boolean, make_launches_recordable

# Finding no GPU driver, vLLM replaces Triton by a stub, unless the GPUs were hidden on purpose.
with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm.model_executor.layers import indexer_topk
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import rocm_fp8_paged_mqa_logits_triton
    from vllm.v1.worker import workspace

if INTERPRETED:
    make_launches_recordable()
    keep_flags_boolean()

ON_GPU = replace(
    Indexer.supports, devices=["cuda"], graphs=True, tolerates=["nan_free_pages", "nan_tails"]
)
IN_TRITON = (
    replace(ON_GPU, devices=["cpu"], max_rows=3, max_q_len=4, max_kv_len=300)
    if INTERPRETED
    else ON_GPU
)


def start(model: Model, limits: Limits) -> None:
    """As vLLM's profile run does, since a workspace that grew would leave the graphs' behind."""
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(model.device)
    with mock.patch("torch.accelerator.empty_cache") if INTERPRETED else nullcontext():
        workspace.current_workspace_manager().get_simultaneous(
            ((indexer_topk.RADIX_TOPK_WORKSPACE_SIZE,), torch.uint8),
            ((limits.max_tokens, limits.max_kv_len), torch.float32),
        )


def next_n(batch: Batch) -> int:
    """Rows of 2 or 4 drafts stay whole. vLLM flattens any others into a row for each query."""
    is_uniform = not batch.bucket and all(row.q_len == batch.max_q_len for row in batch.rows)
    return batch.max_q_len if is_uniform and batch.max_q_len in (2, 4) else 1


class TritonLogits(Indexer):
    """The Triton twin of DeepGEMM's paged logits, which vLLM uses on ROCm."""

    # vLLM pages only its decodes and drafts. A prefill gathers its keys first.
    supports = replace(
        IN_TRITON,
        groups=[16, 32, 64],
        head_dims=[32, 64, 128],
        page_sizes=[64, 128, 256],
        max_q_len=IN_TRITON.max_q_len or 8,
    )

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        start(model, limits)

    def logits(
        self, q: Tensor, weights: Tensor, k_cache: Tensor, k_scale_cache: Tensor,
        page_table: Tensor, token_rows: Tensor, lengths: Tensor, max_kv_len: int,
    ) -> Any:  # fmt: skip
        # A page has all its keys, and then all their scales.
        parts = (
            each.contiguous().view(torch.uint8).flatten(1) for each in (k_cache, k_scale_cache)
        )
        pages = torch.cat([*parts], 1).view(*k_cache.shape[:2], 1, -1)
        n = next_n(self.batch)
        rows = q.unflatten(0, (-1, n)), pages, weights, lengths.view(-1, n)
        table = page_table[token_rows[::n]]
        return rocm_fp8_paged_mqa_logits_triton(*rows, table, max_kv_len)


class TopK(Indexer):
    """By default `cooperative_topk` up to 64 queries, and `persistent_topk` past that."""

    supports = replace(ON_GPU, topks=[512, 1024, 2048], knobs={"persistent": (0, 1)})

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        start(model, limits)
        self.selector = indexer_topk.SparseIndexerTopk(self.kernel())

    def kernel(self) -> str:
        return "persistent" if self.model.knobs["persistent"] else "auto"

    def topk(self, logits: Tensor, lengths: Tensor, k: int, max_kv_len: int) -> Tensor:
        selected, n = lengths.new_full((len(lengths), k), -1), next_n(self.batch)
        if self.model.knobs.get("prefill"):
            self.selector.forward_prefill(logits, None, lengths, selected, k)
        else:
            self.selector(logits, lengths.view(-1, n), n, selected, k, max_kv_len)
        return selected


class TopKPerRow(TopK):
    supports = replace(ON_GPU, topks=range(1, 8193), knobs={"prefill": (0, 1)})

    def kernel(self) -> str:
        return "per_row"


class Slots(Indexer):
    supports = replace(IN_TRITON, topks=range(128, 2**14, 128), knobs={"counts": (0, 1)})

    def slots(
        self, selected: Tensor, page_table: Tensor, token_rows: Tensor, page_size: int, k: int
    ) -> Any:
        counts = bool(self.model.knobs["counts"])
        result = triton_convert_req_index_to_global_index(
            *(token_rows, page_table, selected),
            BLOCK_SIZE=page_size,
            NUM_TOPK_TOKENS=k,
            return_valid_counts=counts,
        )
        if not counts:
            return result
        # Attention then reads only so many entries.
        return result[0].masked_fill(
            torch.arange(k, device=selected.device) >= result[1][:, None], -1
        )
