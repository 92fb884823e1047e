"""SGLang's Triton decode and extend kernels, called as its Triton backend calls them.

They take a flat list of slots in place of a page table. SGLang's cache append belongs to its
memory pool and not to these kernels, so pagefuzz writes the cache.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, chain

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import (
    GraphBuffers,
    attention_layers,
    per_head,
    window_left,
)
from pagefuzz.backends._gpu import DTYPES, TRITON_E4M3, capability_at_least
from pagefuzz.backends._interpreter import INTERPRETED, on_interpreter, prepare_interpreter
from pagefuzz.scenario._geometry import cache_scales

MAX_SPLITS = 3 if INTERPRETED else 8

# The cache is [slots, heads, dim], so a page must follow the last with no gap.
ON_GPU = Supports(
    devices=["cuda"],
    dtypes=DTYPES,
    head_dims=range(16, 257, 8),
    head_dim_pairs=[(192, 128)],
    latent_dims=[(576, 512)],
    cache_dtypes=[*TRITON_E4M3, "float8_e5m2"],
    layouts=["NHD"],
    storages=["separate", "fused"],
    graphs=True,
    window=True,
    non_causal=True,
    softcap=True,
    sinks=True,
    shared_cache=True,
    tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
    compiles_on=["dtype", "shapes"],
)
COMMON = on_interpreter(ON_GPU, max_q_len=70, max_kv_len=140) if INTERPRETED else ON_GPU


def slot_lists(batch: Batch, pool: int, page_size: int, spans: Tensor) -> tuple[Tensor, Tensor]:
    """(kv_indptr, kv_indices) on the host, for each row's positions in [start, end)."""
    starts, ends = spans.unbind(1)
    indptr = pad((ends - starts).cumsum(0), (1, 0))
    rows = torch.repeat_interleave(ends - starts)
    positions = torch.arange(len(rows)) - indptr[rows] + starts[rows]
    tables = [row.pages[pool] for row in batch.rows]
    table_starts = torch.tensor([0, *map(len, tables)]).cumsum(0)
    all_pages = torch.tensor(list(chain.from_iterable(tables)), dtype=torch.int64)
    pages = all_pages[table_starts[rows] + positions // page_size]
    return indptr.int(), pages * page_size + positions % page_size


def is_draft_mask(mask: tuple[str, ...]) -> bool:
    """It covers only the new tokens, and none of them sees a later one."""
    return len(mask[0]) == len(mask) and all(line.rfind("1") == n for n, line in enumerate(mask))


class Paged:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model = model
        self.layers = attention_layers(model)
        prepare_interpreter(self.layers)
        self.cache = {
            layer: [k_or_v.view(-1, *k_or_v.shape[2:]) for k_or_v in k_and_v]
            for layer, k_and_v in cache.items()
        }
        self.sinks = per_head(model, "sinks")
        self.slot_lists: dict[int, tuple[Tensor, Tensor]] = {}
        self.buffers = GraphBuffers(model.device)

    def span(self, layer: Layer, q_len: int, kv_len: int) -> tuple[int, int]:
        """The positions that the kernel is to read from the cache."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        for layer in self.layers:
            spans = torch.tensor([self.span(layer, row.q_len, row.kv_len) for row in batch.rows])
            page_size = self.model.pools[layer.pool].page_size
            indptr, indices = slot_lists(batch, layer.pool, page_size, spans)
            self.slot_lists[layer.id] = (
                self.upload(("kv_indptr", layer.id), indptr),
                self.upload(("kv_indices", layer.id), indices, len(batch.rows) * batch.max_kv_len),
            )

    def upload(self, name: object, values: Tensor, capacity: int = 0) -> Tensor:
        return self.buffers.upload(name, self.batch.bucket, values, capacity)


class Decode(Paged):
    supports = replace(
        COMMON,
        max_q_len=1,
        uniform_q_len=True,
        padding=["no_context", "dummy_page"],
        padding_tokens=False,
        # The backend gives a row either every split, or a number that grows with its length.
        knobs={"keys_per_split": (1, 40, 256, 4096)},
        # With one query head a KV head, each product in q.k is rounded to the input's dtype.
        logit_error=2**-11 if INTERPRETED else 2**-8,
    )

    def span(self, layer: Layer, q_len: int, kv_len: int) -> tuple[int, int]:
        # The kernel has no mask: a window is a shorter list of slots.
        return max(0, kv_len - (layer.window or kv_len)), kv_len

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        k_scale, v_scale = cache_scales(layer)
        splits = -(-self.batch.kv_lens // self.model.knobs["keys_per_split"])
        shape, lse = (len(q), layer.q_heads, MAX_SPLITS), torch.empty(q.shape[:2], device=q.device)
        decode_attention_fwd(
            q,
            *self.cache[layer.id],
            out,
            *self.slot_lists[layer.id],
            attn_logits=torch.empty((*shape, layer.value_dim), device=q.device),
            attn_lse=torch.empty(shape, device=q.device),
            num_kv_splits=splits.clamp(1, MAX_SPLITS),
            max_kv_splits=MAX_SPLITS,
            sm_scale=layer.scale,
            k_scale=k_scale,
            v_scale=v_scale,
            has_mla=layer.latent,
            logit_cap=layer.softcap or 0.0,
            sinks=self.sinks.get(layer.id),
            page_size=self.model.pools[layer.pool].page_size,
            use_pdl=q.is_cuda and not torch.version.hip and capability_at_least(9, 0),
            lse_out=lse,
        )
        return out, lse


class Extend(Paged):
    supports = replace(
        COMMON,
        masks=["tree", "custom"],
        knobs={
            # At 0 a mask covers the new tokens and the kernel applies the window, as when the
            # backend verifies drafts. At 1 the mask is the whole rule.
            "whole_mask": (0, 1),
            # The backend turns it on only for drafts on ROCm. Off, an FP8 cache's dots are FP8.
            "bf16_dot": (0, 1),
        },
    )

    def span(self, layer: Layer, q_len: int, kv_len: int) -> tuple[int, int]:
        prefix = max(0, kv_len - q_len)
        return max(0, prefix - (layer.window - 1)) if layer.window else 0, prefix

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        self.mask_arguments = {layer.id: self.plan_mask(layer) for layer in self.layers}

    def plan_mask(self, layer: Layer) -> dict[str, object]:
        """The arguments that say which keys a query sees."""
        batch = self.batch
        starts = [self.span(layer, row.q_len, row.kv_len)[0] for row in batch.rows]
        if batch.masks and self.model.knobs["whole_mask"]:
            masks = self.flat_masks(layer, starts)
            return {"is_causal": False, "skip_prefix_custom_mask": False, **masks}
        if not layer.causal and layer.window and batch.max_q_len > layer.window:
            raise Unsupported("its non-causal window also has a right edge")
        window = window_left(layer)
        rule: dict[str, object] = {"is_causal": layer.causal, "sliding_window_size": window}
        if not batch.masks:
            return rule | {"custom_mask": None, "mask_indptr": None}
        if any(row.mask and not is_draft_mask(row.mask) for row in batch.rows):
            raise Unsupported("a mask over the context or over later keys needs whole_mask")
        if window <= 0:
            # The kernel then reads no offsets, so each mask must start where its slots do.
            return rule | self.flat_masks(layer, starts)
        offsets = self.upload(("window_kv_offsets", layer.id), torch.tensor(starts))
        return rule | self.flat_masks(layer, [0] * len(starts)) | {"window_kv_offsets": offsets}

    def flat_masks(self, layer: Layer, first_keys: list[int]) -> dict[str, Tensor]:
        """Each row's `[queries, keys]`, one after another."""
        batch, whole = self.batch, self.batch.masks[layer.id]
        tokens = accumulate((row.q_len for row in batch.rows), initial=0)
        masks = [
            whole[token : token + row.q_len, first : row.kv_len].flatten()
            if row.kv_len >= row.q_len
            else whole.new_ones(row.q_len**2)
            for row, token, first in zip(batch.rows, tokens, first_keys, strict=False)
        ]
        indptr = torch.tensor([0, *accumulate(map(len, masks))])
        capacity = len(whole) * max(batch.max_kv_len, batch.max_q_len)
        return {
            "custom_mask": self.upload(("mask", layer.id), torch.cat(masks), capacity),
            "mask_indptr": self.upload(("mask_indptr", layer.id), indptr),
        }

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, lse = self.batch, torch.empty(q.shape[:2], device=q.device)
        (k_cache, v_cache), (k_scale, v_scale) = self.cache[layer.id], cache_scales(layer)
        # The new tokens are passed apart from the prefix; the backend can gather them so too.
        new_slots = batch.slots[layer.pool].long().clamp(min=0)
        extend_attention_fwd(
            q,
            k_cache[new_slots].to(q.dtype) * k_scale,
            v_cache[new_slots].to(q.dtype) * v_scale,
            out,
            k_cache,
            v_cache,
            batch.q_indptr,
            *self.slot_lists[layer.id],
            max_len_extend=batch.max_q_len,
            k_scale=k_scale,
            v_scale=v_scale,
            sm_scale=layer.scale,
            logit_cap=layer.softcap or 0.0,
            sinks=self.sinks.get(layer.id),
            lse_extend=lse,
            page_size=self.model.pools[layer.pool].page_size,
            bf16_dot=bool(layer.cache_dtype and self.model.knobs["bf16_dot"]),
            **self.mask_arguments[layer.id],
        )
        return out, lse
