"""FlashAttention 3, as vLLM builds it. That build has no cache append of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import attention_layers, head_scales, per_head, window_size
from pagefuzz.backends._ranks import over_ranks
from pagefuzz.backends.flash_attn.common import FA3, SPLITS, fa3_with_fp8, operands

# The knob `schedule`: no scheduler_metadata, or ahead-of-time metadata for the batch's max_kv_len,
# or for its longest live row. vLLM does the last: it captures for max_model_len, and replays less.
NO_AOT, AOT, AOT_FOR_LIVE_ROWS = range(3)
# vLLM's fixed num_splits in CUDA graphs, where the heuristic could outgrow the captured buffers.
SPLITS_IN_GRAPHS = 32


class ScheduleKey(NamedTuple):
    """What a schedule depends on, under the library's names. Layers that agree share one."""

    num_heads_q: int
    num_heads_kv: int
    headdim: int
    headdim_v: int
    page_size: int
    causal: bool
    window_size: tuple[int, int]
    has_softcap: bool
    qkv_dtype: torch.dtype


class FlashAttention3:
    supports = replace(
        FA3,
        sinks=True,
        limits_with={
            "sinks": {
                "dtypes": ["bfloat16"],
                "q_heads": range(1, 65),
                "head_dim_pairs": [],
                "latent_dims": [],
            }
        },
        knobs={
            "num_splits": SPLITS,
            "schedule": (NO_AOT, AOT, AOT_FOR_LIVE_ROWS),
            "allocates_out": (0, 1),
        },
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs, self.scales = cache, model.knobs, head_scales(model)
        for layer in model.layers:
            if layer.sinks and tuple(torch.tensor(layer.sinks).bfloat16().tolist()) != layer.sinks:
                raise Unsupported("sinks must be exact in bfloat16, the only dtype it takes")
        self.sinks = per_head(model, "sinks", model.dtype)
        self.schedule_keys = {
            layer.id: ScheduleKey(
                num_heads_q=layer.q_heads,
                num_heads_kv=layer.kv_heads,
                headdim=layer.head_dim - layer.value_dim if layer.latent else layer.head_dim,
                headdim_v=layer.value_dim,
                page_size=model.pools[layer.pool].page_size,
                causal=layer.causal,
                window_size=window_size(layer),
                has_softcap=layer.softcap is not None,
                qkv_dtype=cache[layer.id].k.dtype,
            )
            for layer in attention_layers(model)
        }
        # Up to four vectors of rows, each padded to a multiple of 4, and a semaphore.
        size = 4 * (limits.max_rows + 3) + 1
        self.schedule_buffers = {
            shape: torch.zeros(size, dtype=torch.int32, device=model.device)
            for shape in self.schedule_keys.values()
            if self.knobs["schedule"] != NO_AOT
        }

    def plan(self, batch: Batch) -> None:
        self.batch, self.num_splits = batch, self.knobs["num_splits"]
        max_kv_len = batch.max_kv_len
        if self.knobs["schedule"] == AOT_FOR_LIVE_ROWS and batch.bucket:
            self.num_splits = self.num_splits or SPLITS_IN_GRAPHS
            if not batch.is_capture:
                max_kv_len = max(row.kv_len for row in batch.rows)
        self.schedules = {}
        for shape, buffer in self.schedule_buffers.items():
            schedule = get_scheduler_metadata(
                batch_size=len(batch.rows),
                max_seqlen_q=batch.max_q_len,
                max_seqlen_k=max_kv_len,
                cache_seqlens=batch.kv_lens,
                cu_seqlens_q=batch.q_indptr,
                num_splits=self.num_splits,
                **shape._asdict(),
            )
            self.schedules[shape] = buffer.zero_()[: len(schedule)].copy_(schedule)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        q, k, v, q_v, scale, descales = operands(
            layer, q, self.cache[layer.id], self.scales, len(batch.rows), self.knobs
        )
        result, lse = flash_attn_varlen_func(
            q,
            k,
            v,
            q_v=q_v,
            max_seqlen_q=batch.max_q_len,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_k=batch.max_kv_len,
            seqused_k=batch.kv_lens,
            softmax_scale=scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            block_table=batch.page_tables[layer.pool],
            return_softmax_lse=True,
            out=None if self.knobs["allocates_out"] else out,
            scheduler_metadata=self.schedules.get(self.schedule_keys[layer.id]),
            num_splits=self.num_splits,
            s_aux=self.sinks.get(layer.id),
            fa_version=3,
            **descales,
        )
        return result, lse.T


class InFP8(FlashAttention3):
    supports = fa3_with_fp8(FlashAttention3.supports)


class ContextParallel:
    """Each rank's share of a context, as vLLM's FLASH_ATTN_MLA passes it."""

    supports = Supports(
        devices=["cuda"],
        head_dims=range(8, 257, 8),
        latent_dims=[(576, 512)],
        graphs=True,
        context_parallel=True,
        knobs={"num_splits": (0, 1, 2, 7)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.num_splits = cache, model.knobs["num_splits"]

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, size = self.batch, layer.cp_size or 1
        q_v, q = (
            (q[..., : layer.value_dim], q[..., layer.value_dim :]) if layer.latent else (None, q)
        )

        def on_rank(rank: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            result, lse = flash_attn_varlen_func(
                q,
                k[..., layer.value_dim :] if layer.latent else k,
                v,
                q_v=q_v,
                max_seqlen_q=batch.max_q_len,
                cu_seqlens_q=batch.q_indptr,
                max_seqlen_k=-(-batch.max_kv_len // size),
                seqused_k=(batch.kv_lens + size - 1 - rank) // size,
                softmax_scale=layer.scale,
                causal=True,
                block_table=batch.page_tables[layer.pool],
                return_softmax_lse=True,
                num_splits=self.num_splits,
                fa_version=3,
                cp_world_size=size,
                cp_rank=rank,
                cp_tot_seqused_k=batch.kv_lens if size > 1 else None,
            )
            return result, lse.T

        return over_ranks(on_rank, size, *self.cache[layer.id], out)
