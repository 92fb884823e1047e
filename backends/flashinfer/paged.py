"""What the FlashInfer adapters share: wrappers, planning and the library's cache append."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported
from pagefuzz.backends._common import (
    GraphBuffers,
    attention_layers,
    host_ints,
    per_head,
    to_fp8,
    window_left,
)
from pagefuzz.backends._gpu import DTYPES
from pagefuzz.backends.flashinfer.lists import (
    Lists,
    Span,
    lengths,
    plan_lists,
    row_spans,
    span_lists,
)


def release(distribution: str) -> tuple[int, ...]:
    return tuple(map(int, version(distribution).split(".")[:2]))


BEFORE_0_7 = release("flashinfer-python") < (0, 7)
WORKSPACE_BYTES = 512 * 2**20
APPEND_HEAD_DIMS = (64, 128, 256, 512)

COMMON = Supports(
    devices=["cuda"],
    dtypes=DTYPES,
    head_dims=(64, 128, 256),
    graphs=True,
    window=True,
    softcap=True,
    shared_cache=True,
    compiles_on=["dtype", "head_dim", "window", "softcap"],
    tanh_error=2**-11,  # the hardware's tanh.approx
    rounded_sum=True,  # compute_sfm_v in prefill.cuh
)
FP8 = ("float8_e4m3fn", "float8_e5m2")

INTO_OUT, ALLOCATED, WITHOUT_LSE = range(3)
OUTPUTS = {"outputs": (INTO_OUT, ALLOCATED, WITHOUT_LSE)}
CHOSEN_SPLITS, NO_SPLITS = 0, -1

FA2_KERNELS = replace(
    COMMON,
    sinks=True,
    alibi=True,
    scratch_page=True,
    cache_dtypes=FP8,
    compiles_on=[*COMMON.compiles_on, "sinks", "alibi", "fp8"],
    knobs={**OUTPUTS, "split_tokens": (CHOSEN_SPLITS, NO_SPLITS, 100, 1024)},
)

# What `plan` says when it declines a valid batch, and the reason that pagefuzz counts.
OVERFLOWS = dict.fromkeys(
    ("workspace buffer", "exceeds max_total_num_works", "exceeds max buffer size"),
    "the plan does not fit the workspace",
)
CSR_BUFFERS = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")


@cache
def workspace(device: torch.device) -> Tensor:
    # The docs ask for zeros on first use; after that it stays as the last call left it.
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def scale_options(layer: Layer) -> dict[str, float]:
    return {"k_scale": layer.k_scale, "v_scale": layer.v_scale} if layer.cache_dtype else {}


def check_alibi(layer: Layer) -> None:
    if not layer.causal:
        raise Unsupported("its ALiBi is linear in the key's position, so it must be causal")
    own = flashinfer.utils.get_alibi_slopes(layer.q_heads)
    if not torch.allclose(torch.tensor(layer.alibi), own, rtol=1e-5, atol=0):
        raise Unsupported("its ALiBi has fixed slopes")


@contextmanager
def refusing(kind: type[Exception], reasons: Mapping[str, str]) -> Iterator[None]:
    """Turns an error whose message has one of those phrases into a refusal."""
    try:
        yield
    except kind as error:
        for words, reason in reasons.items():
            if words in str(error):
                raise Unsupported(reason) from error
        raise


class Wrappers:
    """One wrapper for each layer and bucket, since a wrapper holds one plan."""

    batch: Batch

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.views = model, cache
        self.layers = attention_layers(model)
        # FlashInfer's layouts name the order of a cache's axes in memory.
        self.cache = {
            layer.id: tuple(
                k_or_v.transpose(1, 2) if model.pools[layer.pool].layout == "HND" else k_or_v
                for k_or_v in cache[layer.id]
            )
            for layer in self.layers
        }
        self.wrappers: dict[object, Any] = {}
        self.buffers = GraphBuffers(model.device)

    def new_wrapper(self, layer: Layer, layout: str) -> Any:
        raise NotImplementedError

    def wrapper(self, layer: Layer) -> Any:
        key = layer.id, self.batch.bucket
        if key not in self.wrappers:
            self.wrappers[key] = self.new_wrapper(layer, self.model.pools[layer.pool].layout)
        return self.wrappers[key]

    def ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.model.device)

    def graph_buffers(self, pages: int, names: Sequence[str] = CSR_BUFFERS) -> dict[str, Tensor]:
        """Where a graph's wrapper keeps its `span_lists`. An eager step needs none."""
        rows = len(self.batch.rows)
        sizes = zip(names, (rows + 1, rows + 1, pages, rows), strict=True)
        return {name: self.ints(size) for name, size in sizes if self.batch.bucket}

    def page_lists(self) -> list[Lists]:
        """For each pool, the `plan_lists` of the batch's rows."""
        batch, pools = self.batch, enumerate(self.model.pools)
        return [plan_lists(batch, i, row_spans(batch, i), pool.page_size) for i, pool in pools]

    def kv_lens(self) -> Tensor:
        """For the wrappers that take these in place of `last_page_len`."""
        spans = row_spans(self.batch, 0)
        return lengths(self.batch, spans, host_ints(span.kv_len for span in spans))

    def sizes(self, layer: Layer) -> tuple[int, int, int, int]:
        """The arguments of `plan` that follow the page table."""
        return layer.q_heads, layer.kv_heads, layer.head_dim, self.model.pools[layer.pool].page_size

    def logit_options(self, layer: Layer) -> dict[str, object]:
        dtype = self.model.dtype
        return {"sm_scale": layer.scale, "logits_soft_cap": layer.softcap, "q_data_type": dtype}

    def cache_dtype(self, layer: Layer) -> torch.dtype:
        return self.views[layer.id].k.dtype


class Paged(Wrappers):
    """The prefill and decode wrappers' `plan` and `run`, and the library's cache append."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        for layer in self.layers:
            if layer.alibi:
                check_alibi(layer)
        self.sinks = per_head(model, "sinks")

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError

    def max_pages(self, pool: int) -> int:
        return self.batch.page_tables[pool].numel() + 1

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        self.appends = [self.plan_append(pool) for pool in range(len(self.model.pools))]
        self.plan_attention(batch)

    def plan_attention(self, batch: Batch) -> None:
        tables = self.page_lists()
        for layer in self.layers:
            wrapper = self.wrapper(layer)
            with refusing(RuntimeError, OVERFLOWS):
                self.plan_wrapper(
                    wrapper,
                    layer,
                    *tables[layer.pool],
                    *self.sizes(layer),
                    window_left=window_left(layer),
                    kv_data_type=self.cache_dtype(layer),
                    **self.logit_options(layer),
                    **({"pos_encoding_mode": "ALIBI"} if layer.alibi else {}),
                    **self.split_options(self.model.pools[layer.pool].page_size),
                )

    def split_options(self, page_size: int) -> dict[str, int]:
        tokens = self.model.knobs.get("split_tokens", CHOSEN_SPLITS)
        if tokens == NO_SPLITS:
            return {"disable_split_kv": True}
        # The docs do not promise that a fixed size works in a graph.
        if tokens == CHOSEN_SPLITS or self.batch.bucket:
            return {}
        return {"fixed_split_size": math.ceil(tokens / page_size)}

    def sink_variant(self, layer: Layer) -> dict[str, object]:
        """A wrapper for sinks compiles its kernel when it is made, not when it plans."""
        return {
            "q_data_type": self.model.dtype,
            "kv_data_type": self.cache_dtype(layer),
            "head_dim_qk": layer.head_dim,
            "head_dim_vo": layer.value_dim,
            "window_left": window_left(layer),
        }

    def plan_append(self, index: int) -> list[Tensor]:
        """The append cannot skip a token, so padding goes to one more row, on the scratch page."""
        batch, spare_row = self.batch, len(self.batch.rows)
        token_positions = [
            (spare_row, 0) if row.is_padding else (number, position)
            for number, row in enumerate(batch.rows)
            for position in range(row.kv_len - row.q_len, row.kv_len)
        ]
        token_positions += [(spare_row, 0)] * (len(batch.slots[index]) - len(token_positions))
        pool = self.model.pools[index]
        spans = [*row_spans(batch, index), Span(0, 1, (pool.scratch_page,))]
        _, indptr, indices, last_page_len = span_lists(spans, pool.page_size)
        rows, positions = map(host_ints, zip(*token_positions, strict=True))
        upload = self.buffers.upload
        return [
            upload(("batch_indices", index), batch.bucket, rows),
            upload(("positions", index), batch.bucket, positions),
            upload(("indices", index), batch.bucket, indices, self.max_pages(index)),
            upload(("indptr", index), batch.bucket, indptr),
            upload(("last_page_len", index), batch.bucket, last_page_len),
        ]

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        pool = self.model.pools[layer.pool]
        if layer.cache_dtype:
            dtype = self.cache_dtype(layer)
            k, v = to_fp8(k, layer.k_scale, dtype), to_fp8(v, layer.v_scale, dtype)
        if layer.value_dim == layer.head_dim and layer.head_dim in APPEND_HEAD_DIMS:
            rows, positions, *table = self.appends[layer.pool]
            flashinfer.append_paged_kv_cache(
                k, v, rows, positions, self.cache[layer.id], *table, pool.layout
            )
            return
        # The library's append does not take these head sizes.
        slots = self.batch.slots[layer.pool]
        slots = slots.where(slots >= 0, pool.scratch_page * pool.page_size)
        for k_or_v, new in zip(self.views[layer.id], (k, v), strict=True):
            k_or_v[slots // pool.page_size, slots % pool.page_size] = new

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor | None]:
        outputs = self.model.knobs.get("outputs", INTO_OUT)
        result = self.wrapper(layer).run(
            q,
            self.cache[layer.id],
            *((self.sinks[layer.id], layer.scale) if layer.sinks else ()),
            out=None if outputs == ALLOCATED else out,
            return_lse=outputs != WITHOUT_LSE,
            **scale_options(layer),
        )
        if outputs == WITHOUT_LSE:
            return result, None
        return result[0], result[1] * math.log(2)
