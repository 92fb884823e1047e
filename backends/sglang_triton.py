"""SGLang's Triton decode and extend kernels, called as its Triton backend calls them.

They take a flat list of slots in place of a page table. SGLang's cache append belongs to its
memory pool and not to these kernels, so pagefuzz writes the cache.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import torch
import triton
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported

INTERPRETED = triton.knobs.runtime.interpret
MAX_SPLITS = 3 if INTERPRETED else 8
MOST_INTERPRETED_HEADS = 12

# The cache is [slots, heads, dim], so a page must follow the last with no gap.
ON_A_GPU = Supports(
    devices=["cuda"],
    head_dims=range(16, 257, 8),
    head_dim_pairs=[(192, 128)],
    layouts=["NHD"],
    storages=["separate", "fused"],
    graphs=True,
    window=True,
    non_causal=True,
    softcap=True,
    sinks=True,
    tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
    compiles_on=["shapes"],
)
# The interpreter is slow, its bfloat16 dot product is wrong, and no graph can record it.
IN_THE_INTERPRETER = replace(
    ON_A_GPU,
    devices=["cpu"],
    dtypes=["float16"],
    groups=(1, 2, 3, 4),
    max_rows=3,
    max_q_len=70,
    max_kv_len=140,
    graphs=False,
    compiles_on=[],
)
COMMON = IN_THE_INTERPRETER if INTERPRETED else ON_A_GPU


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


class Paged:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.layers = [layer for layer in model.layers if layer.kv_heads]
        if INTERPRETED and sum(layer.q_heads for layer in self.layers) > MOST_INTERPRETED_HEADS:
            raise Unsupported(f"over {MOST_INTERPRETED_HEADS} heads are too slow to interpret")
        self.cache = {
            layer: [half.view(-1, *half.shape[2:]) for half in halves]
            for layer, halves in cache.items()
        }
        self.sinks = {
            layer.id: torch.tensor(layer.sinks, device=model.device)
            for layer in self.layers
            if layer.sinks
        }
        self.slot_lists: dict[int, tuple[Tensor, Tensor]] = {}
        self.buffers: dict[object, tuple[Tensor, Tensor]] = {}

    def span(self, layer: Layer, q_len: int, kv_len: int) -> tuple[int, int]:
        """The positions that the kernel is to read from the cache."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> None:
        self.batch, device = batch, self.model.device
        for layer in self.layers:
            spans = torch.tensor([self.span(layer, row.q_len, row.kv_len) for row in batch.rows])
            page_size = self.model.pools[layer.pool].page_size
            indptr, indices = slot_lists(batch, layer.pool, page_size, spans)
            key = (layer.id, batch.bucket)
            if not batch.bucket or key not in self.buffers:
                room = len(batch.rows) * self.limits.max_kv_len if batch.bucket else len(indices)
                self.buffers[key] = (
                    torch.empty_like(indptr, device=device),
                    torch.zeros(room, dtype=torch.int64, device=device),
                )
            self.slot_lists[layer.id] = self.buffers[key]
            for buffer, values in zip(self.buffers[key], (indptr, indices), strict=True):
                buffer[: len(values)].copy_(values, non_blocking=True)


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
            k_scale=1.0,
            v_scale=1.0,
            logit_cap=layer.softcap or 0.0,
            sinks=self.sinks.get(layer.id),
            page_size=self.model.pools[layer.pool].page_size,
            use_pdl=q.is_cuda and torch.cuda.get_device_capability(q.device)[0] >= 9,
            lse_out=lse,
        )
        return out, lse


class Extend(Paged):
    supports = COMMON

    def span(self, layer: Layer, q_len: int, kv_len: int) -> tuple[int, int]:
        prefix = max(0, kv_len - q_len)
        return max(0, prefix - (layer.window - 1)) if layer.window else 0, prefix

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, lse = self.batch, torch.empty(q.shape[:2], device=q.device)
        if not layer.causal and layer.window and batch.max_q_len > layer.window:
            raise Unsupported("its non-causal window also hides keys that lie ahead")
        # The new tokens are passed apart from the prefix; the backend can gather them so too.
        new_slots = batch.slots[layer.pool].long().clamp(min=0)
        extend_attention_fwd(
            q,
            *(half[new_slots] for half in self.cache[layer.id]),
            out,
            *self.cache[layer.id],
            batch.q_indptr,
            *self.slot_lists[layer.id],
            custom_mask=None,
            is_causal=layer.causal,
            mask_indptr=None,
            max_len_extend=batch.max_q_len,
            k_scale=1.0,
            v_scale=1.0,
            sm_scale=layer.scale,
            logit_cap=layer.softcap or 0.0,
            sliding_window_size=layer.window - 1 if layer.window else -1,
            sinks=self.sinks.get(layer.id),
            lse_extend=lse,
            page_size=self.model.pools[layer.pool].page_size,
        )
        return out, lse
