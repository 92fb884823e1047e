"""Engine-side glue that wraps any adapter: derived batches, in static buffers for graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz.scenario import Bucket, Row


def host_table(rows: Sequence[Row], pool: int, width: int, filler: int) -> Tensor:
    padded = [row.pages[pool] + (filler,) * (width - len(row.pages[pool])) for row in rows]
    return torch.tensor(padded, dtype=torch.int32)


class Uploads:
    """Device copies of host tensors. Within a bucket each keeps its address, as a graph needs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._static: dict[object, Tensor] = {}

    def put(self, name: object, bucket: Bucket | None, values: Tensor) -> Tensor:
        if bucket and (name, bucket) in self._static:
            return self._static[name, bucket].copy_(values)
        self._static[name, bucket] = values.to(self.model.device, copy=True)
        return self._static[name, bucket]

    def with_rows(self, name: object, batch: Batch, rows: Sequence[Row]) -> Batch:
        """The same queries over other contexts, on the host and on the device alike."""
        tables = (
            host_table(rows, index, batch.page_tables[index].shape[1], pool.scratch_page)
            for index, pool in enumerate(self.model.pools)
        )
        lengths = torch.tensor([row.kv_len for row in rows], dtype=torch.int32)
        return replace(
            batch,
            rows=tuple(rows),
            kv_lens=self.put(name, batch.bucket, lengths),
            page_tables=tuple(self.put((name, i), batch.bucket, t) for i, t in enumerate(tables)),
        )


class Glue:
    """Goes before an adapter class in a list of bases, and passes every call on to it."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.caches, self.uploads = model, cache, Uploads(model)
        self._adapter().__init__(model, cache, limits)

    def _adapter(self) -> Any:
        return super()

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        self._adapter().plan(batch)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._adapter().attend(layer, q, out)
        return out, lse
