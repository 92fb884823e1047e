"""FlashMLA, as vLLM builds it: dense decode, and the kernel for selected keys."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.third_party.flashmla.flash_mla_interface import (
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import per_head

# The sparse kernel takes lists in whole tiles of this many entries.
LIST_TILE = 128
MAX_DENSE_ENTRIES = 2**26


class Dense:
    supports = Supports(
        devices=["cuda"],
        head_dims=(),
        latent_dims=[(576, 512)],
        page_sizes=[64],
        uniform_q_len=True,
        padding_tokens=False,
        graphs=True,
        non_causal=True,
        shared_cache=True,
        knobs={"allocates_out": (0, 1)},
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.allocates_out = cache, model.knobs["allocates_out"]

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch
        by_row = (len(batch.rows), batch.max_q_len)
        # A new one is empty, so the call makes its schedule, and a replay makes it again.
        schedule, _ = get_mla_metadata()
        result, lse = flash_mla_with_kvcache(
            q.unflatten(0, by_row),
            self.cache[layer.id].k,
            block_table=batch.page_tables[layer.pool],
            cache_seqlens=batch.kv_lens,
            head_dim_v=layer.value_dim,
            tile_scheduler_metadata=schedule,
            softmax_scale=layer.scale,
            causal=layer.causal,
            out=None if self.allocates_out else out.unflatten(0, by_row),
        )
        return result.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


class Sparse:
    """It knows no pages, so positions become slots first. A dense layer lists all that it sees."""

    supports = Supports(
        devices=["cuda"],
        dtypes=["bfloat16"],
        head_dims=(),
        latent_dims=[(576, 512)],
        q_heads=[8, 16, 32, 64, 128],
        storages=["separate"],
        graphs=True,
        sparse=True,
        non_causal=True,
        sinks=True,
        shared_cache=True,
        tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
    )

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.sinks = cache, per_head(model, "sinks")

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        result, _, lse = flash_mla_sparse_fwd(
            q,
            self.cache[layer.id].k.view(-1, 1, layer.head_dim),
            self.slots_seen(layer, q)[:, None],
            layer.scale,
            attn_sink=self.sinks.get(layer.id),
            out=out,
        )
        return result, lse

    def slots_seen(self, layer: Layer, q: Tensor) -> Tensor:
        batch, size = self.batch, self.cache[layer.id].k.shape[1]
        tokens = torch.arange(len(q), dtype=torch.int32, device=q.device)
        rows = torch.searchsorted(batch.q_indptr[1:-1], tokens, right=True)
        positions = batch.selected[layer.id] if layer.topk else self.visible(layer, tokens, rows)
        listed = positions.clamp(min=0)
        slots = batch.page_tables[layer.pool][rows[:, None], listed // size] * size + listed % size
        return pad(slots.where(positions >= 0, -1), (0, -slots.shape[1] % LIST_TILE), value=-1)

    def visible(self, layer: Layer, tokens: Tensor, rows: Tensor) -> Tensor:
        batch = self.batch
        if len(tokens) * batch.max_kv_len > MAX_DENSE_ENTRIES:
            raise Unsupported("a dense layer's keys are too many to list for each query")
        keys = torch.arange(batch.max_kv_len, dtype=torch.int32, device=tokens.device)
        later_queries = (batch.q_indptr[rows + 1] - 1 - tokens).clamp(min=0) * layer.causal
        return keys.where(keys < (batch.kv_lens[rows] - later_queries)[:, None], -1)
