"""FlashMLA's sparse decode on DeepSeek V3.2's packed FP8 cache, which vLLM's operator writes."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm import _custom_ops as ops
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

from pagefuzz import KVCache, Layer, Limits, Model
from pagefuzz.backends.flash_attn.flashmla import Sparse

KERNEL_PAGE, HEAD_TILE = 64, 64
# Its accumulators take hundreds of kilobytes a token, so vLLM too cuts up a long step.
MAX_CALL_TOKENS = 1024


class SparseFP8(Sparse):
    """As in vLLM, a layer whose cache is not quantized goes to the bfloat16 kernel."""

    supports = replace(
        Sparse.supports,
        token_scales=["fp8_ds_mla"],
        page_sizes=range(KERNEL_PAGE, 2**16, KERNEL_PAGE),
        # vLLM gives a mixed batch as one row of all its tokens, and decodes as a row each.
        knobs={"one_row": (1, 0)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        self.one_row, self.unused_scale = model.knobs["one_row"], torch.ones(1, device=model.device)

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        ops.concat_and_cache_mla(
            k[:, 0, : layer.value_dim],
            k[:, 0, layer.value_dim :],
            self.cache[layer.id].k.squeeze(2),
            self.batch.slots[layer.pool].long(),
            kv_cache_dtype=layer.token_scales or "auto",
            scale=self.unused_scale,
        )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        if not layer.token_scales:
            return super().attend(layer, q, out)
        slots, sinks = self.slots_seen(layer, q), self.sinks.get(layer.id)
        if spare := -layer.q_heads % HEAD_TILE:
            q, sinks = pad(q, (0, 0, 0, spare)), None if sinks is None else pad(sinks, (0, spare))
        packed = self.cache[layer.id].k.squeeze(2)
        results, lses = [], []
        for part, listed in zip(
            q.split(MAX_CALL_TOKENS), slots.split(MAX_CALL_TOKENS), strict=True
        ):
            by_row = (1, len(part)) if self.one_row else (len(part), 1)
            result, lse = flash_mla_with_kvcache(
                part.unflatten(0, by_row),
                packed.view(-1, KERNEL_PAGE, 1, packed.shape[-1]),
                block_table=None,
                cache_seqlens=None,
                head_dim_v=layer.value_dim,
                tile_scheduler_metadata=get_mla_metadata()[0],
                softmax_scale=layer.scale,
                is_fp8_kvcache=True,
                indices=listed.unflatten(0, by_row),
                attn_sink=sinks,
            )
            results.append(result.flatten(0, 1)[:, : layer.q_heads])
            lses.append(lse.transpose(1, 2).flatten(0, 1)[:, : layer.q_heads])
        return torch.cat(results), torch.cat(lses)
