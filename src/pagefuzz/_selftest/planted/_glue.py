"""Engine-side glue that wraps any adapter, the base backend or a real library's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz._selftest.planted._base import Base
from pagefuzz.backends._common import GraphBuffers, host_ints
from pagefuzz.backends._loading import load
from pagefuzz.scenario import Row

FA3, FLASHINFER = "fa3", "flashinfer-prefill-fa2"
# Only the common paths of a library, so that a finding is the glue's, and one compile serves.
_PLAIN: dict[str, Any] = {
    "dtypes": ["bfloat16"],
    "head_dims": [128],
    "head_dim_pairs": (),
    "window": False,
    "non_causal": False,
    "softcap": False,
    "sinks": False,
    "alibi": False,
    "masks": (),
    "cache_dtypes": (),
    "latent_dims": (),
    "shared_cache": False,
}


def host_table(rows: Sequence[Row], pool: int, width: int, filler: int) -> Tensor:
    padded = [row.pages[pool] + (filler,) * (width - len(row.pages[pool])) for row in rows]
    return torch.tensor(padded, dtype=torch.int32)


class Glue:
    """Goes before an adapter class in a list of bases, and passes every call on to it."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.caches, self.upload = model, cache, GraphBuffers(model.device).upload
        # What the glue keeps from one replay of a graph to the next.
        self.kept: dict[object, Any] = {}
        self._adapter().__init__(model, cache, limits)

    def _adapter(self) -> Any:
        return super()

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        self._adapter().plan(batch)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._adapter().attend(layer, q, out)
        return out, lse

    def with_rows(self, name: object, batch: Batch, rows: Sequence[Row]) -> Batch:
        """The same queries over other contexts, on the host and on the device alike."""
        tables = (
            host_table(rows, index, batch.page_tables[index].shape[1], pool.scratch_page)
            for index, pool in enumerate(self.model.pools)
        )
        return replace(
            batch,
            rows=tuple(rows),
            kv_lens=self.upload(name, batch.bucket, host_ints(row.kv_len for row in rows)),
            page_tables=tuple(
                self.upload((name, i), batch.bucket, t) for i, t in enumerate(tables)
            ),
        )


class Synchronized:
    """Plans only once the last step has run, so that no race inside a library is blamed on glue."""

    def plan(self, batch: Batch) -> None:
        batch.kv_lens.cpu()
        super().plan(batch)  # type: ignore[misc]


def assembled(planted: Any, library: str | None, declared: Mapping[str, Any]) -> Any:
    """Puts glue on its adapter, with what it declares. A library's knobs keep their defaults."""
    bases: tuple[Any, ...] = (planted,) if hasattr(planted, "supports") else (planted, Base)
    if library:
        adapter: Any = load(library).source
        knobs = {knob: values[:1] for knob, values in adapter.supports.knobs.items()}
        declared = {**_PLAIN, **declared, "knobs": knobs | declared.get("knobs", {})}
        bases = (Synchronized, planted, adapter)
    members = {"supports": replace(bases[-1].supports, **declared)}
    return type(planted.__name__, bases, members) if declared or len(bases) > 1 else planted
