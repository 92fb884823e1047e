"""FlashAttention 2, as vLLM builds it: with smaller pages than upstream's, and an `out`."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_varlen_func

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.backends._common import per_head, window_size
from pagefuzz.backends.flash_attn.common import COMMON


class FlashAttention2:
    supports = replace(
        COMMON,
        page_sizes=range(16, 2**16, 16),
        alibi=True,
        # It takes no fixed number of splits but 1.
        knobs={"num_splits": (0, 1), "allocates_out": (0, 1)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs, self.slopes = cache, model.knobs, per_head(model, "alibi")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        result, lse = flash_attn_varlen_func(
            q,
            *self.cache[layer.id],
            max_seqlen_q=batch.max_q_len,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_k=batch.max_kv_len,
            seqused_k=batch.kv_lens,
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            alibi_slopes=self.slopes.get(layer.id),
            block_table=batch.page_tables[layer.pool],
            return_softmax_lse=True,
            out=None if self.knobs["allocates_out"] else out,
            num_splits=self.knobs["num_splits"],
            fa_version=2,
        )
        return result, lse.T
