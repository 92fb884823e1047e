"""The five public reports as faulty glue on real kernels. A library is imported on first use."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model
from pagefuzz._selftest.planted._catalog import (
    MISPLACED,
    MISWRITTEN,
    WRONG_PAGES,
    Family,
    Planted,
    Threshold,
    register,
    summary_of,
)
from pagefuzz._selftest.planted._chunked import CHUNK_KNOB, ChunkedContext
from pagefuzz._selftest.planted._glue import Glue
from pagefuzz._selftest.planted._wrong_glue import (
    STALE_LENGTHS,
    WIDER_WINDOW,
    HolesClosed,
    MergeByHead,
    MergeInBase2,
    PoolOfLayer0,
    StaleAppend,
    TemporaryLengths,
    UnrefreshedTable,
    WindowAsLeftWindow,
)
from pagefuzz.backends._registry import PLANTED_PREFIX
from pagefuzz.scenario import Bucket, Row

# By the suffix of a name: the registered backend, and its module and class.
_LIBRARIES = {
    "fa3": ("fa3", "flash_attn.fa3", "FlashAttention3"),
    "flashinfer": ("flashinfer-prefill-fa2", "flashinfer.prefill", "PrefillFA2"),
}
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


class Waiting:
    """Plans only once the last step has run, so that no race inside a library is blamed on glue."""

    def plan(self, batch: Batch) -> None:
        batch.kv_lens.cpu()
        super().plan(batch)  # type: ignore[misc]


class StaleFlashInferAppend(StaleAppend):
    # The stale buffers go to FlashInfer's own append, with the table as a sparse matrix.
    __doc__ = StaleAppend.__doc__

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        token_positions, *tables = self.on_host[batch.bucket]
        self.appends = []
        for pool, table in enumerate(tables):
            rows, width = table.shape
            last_page_lens = torch.full((rows,), self.model.pools[pool].page_size)
            on_host = (
                *token_positions.unbind(1),
                table.flatten(),
                torch.arange(rows + 1) * width,
                last_page_lens,
            )
            self.appends.append(
                [
                    self.uploads.put((pool, i), batch.bucket, each.int())
                    for i, each in enumerate(on_host)
                ]
            )

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self._adapter().write(layer, k, v)


class PlannedOnlyForCapture(Glue):
    """A graph's wrapper keeps the lengths and pages that it was planned with for its capture."""

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        self.captured: set[tuple[int, Bucket | None]] = set()

    def plan_wrapper(self, wrapper: Any, layer: Layer, *arguments: Any, **options: Any) -> None:
        if not self.batch.bucket or (layer.id, self.batch.bucket) not in self.captured:
            self.captured.add((layer.id, self.batch.bucket))
            self._adapter().plan_wrapper(wrapper, layer, *arguments, **options)


class PagesBehindWindowDropped(HolesClosed):
    """Drops the pages behind the window from a row's table, which shifts every later position."""

    def evicted_pages(self, row: Row, pool: int) -> int:
        layers = (layer for layer in self.model.layers if layer.kv_heads and layer.pool == pool)
        window = max(layer.window or row.kv_len for layer in layers)
        return max(0, row.kv_len - row.q_len + 1 - window) // self.model.pools[pool].page_size


def _glued(library: str, glue: type[Glue], declared: dict[str, Any]) -> type:
    _, module, name = _LIBRARIES[library]
    adapter = getattr(importlib.import_module(f"pagefuzz.backends.{module}"), name)
    defaults = {knob: values[:1] for knob, values in adapter.supports.knobs.items()}
    knobs = defaults | (CHUNK_KNOB if issubclass(glue, ChunkedContext) else {})
    supports = replace(adapter.supports, knobs=knobs, **_PLAIN | declared)
    return type(f"{glue.__name__}{name}", (Waiting, glue, adapter), {"supports": supports})


def _plant(
    name: str,
    glue: type[Glue],
    kinds: tuple[str, ...] = (),
    threshold: Threshold = Threshold(),  # noqa: B008
    **declared: Any,
) -> None:
    library = name.rpartition("-")[2]
    entry = Planted(
        name=PLANTED_PREFIX + name,
        summary=summary_of(glue),
        family=None if glue is ChunkedContext else Family.SOURCES,
        kinds=kinds,
        threshold=threshold,
        cuda_only=True,
        wraps=_LIBRARIES[library][0],
    )
    register(entry, partial(_glued, library, glue, declared))


_TWO_STEPS, _PREFILL = Threshold(steps=2), Threshold(q_len=2)
_LATENT = [(192, 128)]

# FA3 gets windows only with heads of 64: past that, `fa3-window-sees-future-key` is its own fault.
_plant("rtp-llm-980-fa3", StaleAppend, MISWRITTEN, _TWO_STEPS, scratch_page=True)
_plant("trtllm-17643-pool-fa3", PoolOfLayer0, WRONG_PAGES)
_plant("atom-1412-lengths-fa3", TemporaryLengths, STALE_LENGTHS)
_plant("atom-1412-table-fa3", UnrefreshedTable, ("stale_metadata", *MISPLACED))
_plant(
    "vllm-ascend-5704-lse-layout-fa3",
    MergeByHead,
    ("wrong_merge", "misplaced_lse"),
    _PREFILL,
    head_dim_pairs=_LATENT,
)
_plant(
    "trtllm-16714-holes-fa3",
    PagesBehindWindowDropped,
    WRONG_PAGES,
    Threshold(kv_len=3),
    window=True,
    head_dims=[64],
)
_plant("correct-chunked-merge-fa3", ChunkedContext, head_dim_pairs=_LATENT)

_plant("rtp-llm-980-flashinfer", StaleFlashInferAppend, MISWRITTEN, _TWO_STEPS)
_plant("trtllm-17643-pool-flashinfer", PoolOfLayer0, (*WRONG_PAGES, *MISWRITTEN))
_plant("atom-1412-plan-flashinfer", PlannedOnlyForCapture, STALE_LENGTHS)
_plant(
    "vllm-ascend-5704-log-base-flashinfer", MergeInBase2, ("wrong_merge", "lse_base_2"), _PREFILL
)
_plant(
    "trtllm-16714-window-flashinfer",
    WindowAsLeftWindow,
    WIDER_WINDOW,
    Threshold(kv_len=2),
    window=True,
)
_plant("correct-chunked-merge-flashinfer", ChunkedContext, window=True)
