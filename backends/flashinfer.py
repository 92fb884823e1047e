"""FlashInfer's paged decode and prefill wrappers, with its own cache append."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, chain
from typing import Any

import flashinfer
import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports, Unsupported

WORKSPACE_BYTES = 512 * 2**20

COMMON = Supports(
    devices=["cuda"],
    head_dims=(64, 128, 256),
    graphs=True,
    window=True,
    softcap=True,
    scratch_page=True,
    compiles_on=["dtype", "head_dim", "window", "softcap"],
    tanh_error=2**-11,  # the hardware's tanh.approx
)


@cache
def workspace(device: torch.device) -> Tensor:
    # The docs ask for zeros on first use; after that it stays as the last call left it.
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def host_ints(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def page_lists(batch: Batch, pool: int, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """(indptr, indices, last_page_len): the page table as a sparse matrix, on the host."""
    return (
        host_ints(accumulate((len(row.pages[pool]) for row in batch.rows), initial=0)),
        host_ints(chain.from_iterable(row.pages[pool] for row in batch.rows)),
        host_ints(row.kv_len and (row.kv_len - 1) % page_size + 1 for row in batch.rows),
    )


class Paged:
    """One wrapper for each layer and bucket, since a wrapper holds one plan."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.layers = [layer for layer in model.layers if layer.kv_heads]
        self.cache = {
            layer.id: tuple(
                half.transpose(1, 2) if model.pools[layer.pool].layout == "HND" else half
                for half in cache[layer.id]
            )
            for layer in self.layers
        }
        self.wrappers: dict[object, Any] = {}
        self.buffers: dict[object, Tensor] = {}

    def new_wrapper(self, layout: str, **graph_buffers: Tensor) -> Any:
        raise NotImplementedError

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError

    def ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.model.device)

    def most_pages(self, pool: int) -> int:
        return self.batch.page_tables[pool].numel() + 1

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        tables = [page_lists(batch, i, pool.page_size) for i, pool in enumerate(self.model.pools)]
        self.appends = [self.plan_append(index, *table) for index, table in enumerate(tables)]
        for layer in self.layers:
            pool = self.model.pools[layer.pool]
            if (layer.id, batch.bucket) not in self.wrappers:
                rows = len(batch.rows)
                sizes = {
                    "qo_indptr": rows + 1,
                    "paged_kv_indptr": rows + 1,
                    "paged_kv_indices": self.most_pages(layer.pool),
                    "paged_kv_last_page_len": rows,
                }
                buffers = {name: self.ints(size) for name, size in sizes.items() if batch.bucket}
                self.wrappers[layer.id, batch.bucket] = self.new_wrapper(pool.layout, **buffers)
            try:
                self.plan_wrapper(
                    self.wrappers[layer.id, batch.bucket],
                    layer,
                    *tables[layer.pool],
                    layer.q_heads,
                    layer.kv_heads,
                    layer.head_dim,
                    pool.page_size,
                    window_left=layer.window - 1 if layer.window else -1,
                    logits_soft_cap=layer.softcap,
                    sm_scale=layer.scale,
                    q_data_type=self.model.dtype,
                    kv_data_type=self.model.dtype,
                )
            except RuntimeError as error:
                if "workspace buffer" not in str(error):
                    raise
                raise Unsupported("the plan needs a workspace of over 512 MiB") from error

    def plan_append(
        self, index: int, indptr: Tensor, indices: Tensor, last: Tensor
    ) -> list[Tensor]:
        """The append cannot skip a token, so padding goes to one more row, on the scratch page."""
        batch, spare_row = self.batch, len(self.batch.rows)
        places = [
            (spare_row, 0) if row.is_padding else (number, position)
            for number, row in enumerate(batch.rows)
            for position in range(row.kv_len - row.q_len, row.kv_len)
        ]
        places += [(spare_row, 0)] * (len(batch.slots[index]) - len(places))
        on_host = [
            *map(host_ints, zip(*places, strict=True)),
            torch.cat([indices, host_ints([self.model.pools[index].scratch_page])]),
            torch.cat([indptr, indptr[-1:] + 1]),
            torch.cat([last, host_ints([1])]),
        ]
        if not batch.bucket:
            return [values.to(self.model.device, non_blocking=True) for values in on_host]
        static = []
        for number, values in enumerate(on_host):
            key = (batch.bucket, index, number)
            if key not in self.buffers:
                self.buffers[key] = self.ints(
                    self.most_pages(index) if number == 2 else len(values)
                )
            self.buffers[key][: len(values)].copy_(values, non_blocking=True)
            static.append(self.buffers[key])
        return static

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        rows, positions, *table = self.appends[layer.pool]
        layout = self.model.pools[layer.pool].layout
        flashinfer.append_paged_kv_cache(
            k, v, rows, positions, self.cache[layer.id], *table, layout
        )

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        wrapper = self.wrappers[layer.id, self.batch.bucket]
        result, lse_base_2 = wrapper.run(q, self.cache[layer.id], out=out, return_lse=True)
        return result, lse_base_2 * math.log(2)


class TensorCoreDecode(Paged):
    supports = replace(
        COMMON, max_q_len=1, padding=["no_context", "dummy_page"], padding_tokens=False
    )
    tensor_cores = True

    def new_wrapper(self, layout: str, **graph_buffers: Tensor) -> Any:
        graph_buffers.pop("qo_indptr", None)
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace(self.model.device),
            layout,
            use_cuda_graph=bool(graph_buffers),
            use_tensor_cores=self.tensor_cores,
            backend="fa2",
            **{f"{name}_buffer": buffer for name, buffer in graph_buffers.items()},
        )

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        wrapper.plan(*arguments, **options)


class Decode(TensorCoreDecode):
    supports = replace(TensorCoreDecode.supports, groups=(1, 2, 3, 4, 6, 8, 16))
    tensor_cores = False


class PrefillFA2(Paged):
    supports = replace(COMMON, non_causal=True)
    kernels = "fa2"

    def new_wrapper(self, layout: str, **graph_buffers: Tensor) -> Any:
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(self.model.device),
            layout,
            use_cuda_graph=bool(graph_buffers),
            backend=self.kernels,
            **{f"{name}_buf": buffer for name, buffer in graph_buffers.items()},
        )

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        qo_indptr = host_ints(accumulate((row.q_len for row in self.batch.rows), initial=0))
        wrapper.plan(qo_indptr, *arguments, causal=layer.causal, **options)


class PrefillFA3(PrefillFA2):
    kernels = "fa3"
