"""Each call's inputs as the oracle takes them, from a cache that the backend never saw."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.timeline import row_columns
from pagefuzz._data.upload import upload
from pagefuzz._errors import ToolError
from pagefuzz.oracle import Reference, paged_attention
from pagefuzz.oracle._batched import unchecked_reference
from pagefuzz.oracle._cache import store
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._geometry import cache_scales


class Unanswered(ToolError):
    """The oracle's answer for a live token is not finite."""


@dataclass(frozen=True)
class OracleCall:
    step: int
    layer: Layer
    arguments: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float]
    live_tokens: int
    mask: Tensor | None

    def answer(self, supports: Supports, literal: bool) -> Reference:
        layer, (k_scale, v_scale) = self.layer, cache_scales(self.layer)
        options: dict[str, Any] = {
            "window": layer.window,
            "causal": layer.causal,
            "softcap": layer.softcap,
            "sinks": layer.sinks,
            "alibi": layer.alibi,
            "mask": self.mask,
            "k_scale": k_scale,
            "v_scale": v_scale,
        }
        answer = unchecked_reference(
            *self.arguments,
            **options,
            logit_error=supports.logit_error,
            tanh_error=supports.tanh_error,
        )
        if literal:
            out, lse = paged_attention(*self.arguments, **options)
            answer = answer._replace(out=out, lse=lse)
        return answer

    def require_answered(self, answered_tokens: int) -> None:
        """NaN in the oracle's answer means "not judged", so it must not spread to live tokens."""
        if answered_tokens != self.live_tokens:
            raise Unanswered(
                f"the oracle answered {answered_tokens} of {self.live_tokens} tokens "
                f"in step {self.step}, layer {self.layer.id}"
            )


def oracle_calls(inputs: Inputs, steps: int) -> Iterator[OracleCall]:
    """In order. The caches are updated in place, so use each call before taking the next."""
    device = inputs.device
    caches = {}
    for layer in inputs.layers:
        timeline = inputs.timelines[layer.pool]
        shape = (len(timeline.pages), timeline.pool.page_size, layer.kv_heads)
        dtype = inputs.vectors[layer.id].cache_dtype
        caches[layer.id] = [
            torch.full((*shape, dim), torch.nan, dtype=dtype, device=device)
            for dim in (layer.head_dim, layer.value_dim)
        ]
    for step in range(steps):
        q_lens, kv_lens, requests = row_columns(inputs.scenario.steps[step])
        judged_lens = torch.from_numpy(np.where(requests < 0, 0, kv_lens))
        q_indptr = torch.from_numpy(np.concatenate([[0], q_lens.cumsum()]))
        for layer in inputs.layers:
            state, call = inputs.timelines[layer.pool].steps[step], inputs.calls[step][layer.id]
            live = np.flatnonzero(state.written_cells >= 0)
            arrays = (live, state.written_cells[live], state.loaded_cells, state.cell_pages)
            tokens, written, loaded, table = (upload(array, device) for array in arrays)
            k_cache, v_cache = caches[layer.id]
            writes = (
                (loaded, call.loaded_k, call.loaded_v),
                (written, call.k[tokens], call.v[tokens]),
            )
            for cells, *halves in writes:
                k, v = inputs.vectors[layer.id].stored(*halves)
                store(k_cache, cells, k)
                store(v_cache, cells, v)
            arguments = (call.q, k_cache, v_cache, table, judged_lens, q_indptr, layer.scale)
            yield OracleCall(step, layer, arguments, len(live), call.mask)
