"""The adapter of an indexer: a class with a method for each stage that it has."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pagefuzz._spelling import did_you_mean
from pagefuzz.backends._protocol import AdapterMistake, Batch, Limits, Model
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._indexer import STAGES

if TYPE_CHECKING:
    from torch import Tensor

_SHARED = (
    *("page_table", "page_size", "kv_lens", "q_indptr", "max_q_len", "max_kv_len"),
    *("token_rows", "lengths", "k"),
)
_OPERANDS = ("q", "weights", "k_cache", "k_scale_cache")
_ARGUMENTS = {"logits": _OPERANDS, "topk": ("logits", *_OPERANDS), "slots": ("selected",)}
# In place of "topk", for one that computes its own logits.
FUSED = "fused topk"


@dataclass(frozen=True, kw_only=True)
class IndexerBatch(Batch):
    # All of the step's metadata, by name.
    tensors: Mapping[str, Tensor]


class Indexer:
    """Subclass it with any of `logits`, `topk` and `slots`. See docs/indexer.md."""

    supports = Supports(
        indexer=STAGES, sparse=True, token_scales=["float8_e4m3fn"], kv_heads=[1], strided_q=False
    )
    _names: dict[str, list[str]]

    def __init_subclass__(cls) -> None:
        methods = {stage: getattr(cls, stage) for stage in STAGES if hasattr(cls, stage)}
        if not methods:
            raise AdapterMistake(f"{cls.__name__} has none of the methods {', '.join(STAGES)}")
        if not cls.supports.indexer:
            raise AdapterMistake("narrow an Indexer with @pagefuzz.supports(...)")
        cls.supports, cls._names = replace(cls.supports, indexer=list(methods)), {}
        for stage, method in methods.items():
            _self, *cls._names[stage] = inspect.signature(method).parameters
            known = (*_ARGUMENTS[stage], *_SHARED)
            for name in (each for each in cls._names[stage] if each not in known):
                hint = f"{did_you_mean(name, known) or '.'} The arguments are {', '.join(known)}."
                raise AdapterMistake(f"pagefuzz passes `{stage}` no argument {name!r}{hint}")

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        self.model, self.cache, self.limits = model, cache, limits

    def plan(self, batch: IndexerBatch) -> None:
        self.batch = batch

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> dict[str, Tensor]:
        """Each stage gets right inputs, whatever the one before it gave."""
        import torch

        batch, cache = self.batch, self.cache[layer.id]
        given = {
            **vars(batch),
            **{name: batch.tensors[name] for name in ("token_rows", "lengths")},
            **{x: batch.tensors[f"{x}[{layer.id}]"] for x in ("weights", "logits", "selected")},
            "q": q.clamp(-448, 448).to(torch.float8_e4m3fn),
            "k_cache": cache.k[:, :, 0],
            "k_scale_cache": cache.k_scale_cache[:, :, 0],
            "page_table": batch.page_tables[layer.pool],
            "page_size": self.model.pools[layer.pool].page_size,
            "k": layer.topk,
        }
        results = {}
        for stage, names in self._names.items():
            result = getattr(self, stage)(**{name: given[name] for name in names})
            is_fused = stage == "topk" and "logits" not in names
            # The next stage may use the same workspace.
            results[FUSED if is_fused else stage] = (
                result.clone() if torch.is_tensor(result) else result
            )
        return results
