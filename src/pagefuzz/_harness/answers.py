"""Each call's inputs as the oracle takes them, from a cache that the backend never saw."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.upload import upload
from pagefuzz._errors import ToolError
from pagefuzz.oracle import Reference, paged_attention
from pagefuzz.oracle._batched import evaluate
from pagefuzz.oracle._call import Call
from pagefuzz.scenario import Layer, Supports
from pagefuzz.scenario._features import options_of
from pagefuzz.scenario._geometry import cache_scales


class Unanswered(ToolError):
    """The oracle's answer for a live token is not finite."""


@dataclass(frozen=True)
class OracleCall:
    """One layer in some steps, as one batch. Each step has its own copy of the pages."""

    steps: range
    call: Call
    live_tokens: int

    @property
    def layer(self) -> Layer:
        return self.call.layer

    def answer(self, supports: Supports, literal: bool) -> Reference:
        call = self.call
        answer = evaluate(call, supports.logit_error, supports.tanh_error)
        if not literal:
            return answer
        out, lse = paged_attention(
            *(call.q, call.k_cache, call.v_cache, call.page_table),
            kv_lens=torch.from_numpy(call.kv_lens),
            q_indptr=torch.from_numpy(call.q_indptr),
            scale=call.layer.scale,
            mask=call.mask,
            k_scale=call.k_scale,
            v_scale=call.v_scale,
            **options_of(call.layer),
        )
        return answer._replace(out=out, lse=lse)

    def require_answered(self, answered_tokens: int) -> None:
        """NaN in the oracle's answer means "not judged", so it must not spread to live tokens."""
        if answered_tokens != self.live_tokens:
            raise Unanswered(
                f"the oracle answered {answered_tokens} of {self.live_tokens} tokens "
                f"in layer {self.layer.id}, from step {self.steps[0]} on"
            )


def calls_by_step(inputs: Inputs, steps: int) -> Iterator[OracleCall]:
    for step in range(steps):
        for layer in inputs.layers:
            yield call_at(inputs, step, layer)


def call_at(inputs: Inputs, step: int, layer: Layer) -> OracleCall:
    return _call(inputs, range(step, step + 1), layer, inputs.calls[step][layer.id].q)


def calls_by_stretch(inputs: Inputs) -> Iterator[OracleCall]:
    for layer in inputs.layers:
        for stretch, q in zip(inputs.stretches, inputs.queries[layer.id], strict=True):
            yield _call(inputs, stretch, layer, q)


def _call(inputs: Inputs, steps: range, layer: Layer, q: Tensor) -> OracleCall:
    timeline = inputs.timelines[layer.pool]
    states = [timeline.steps[step] for step in steps]
    q_lens, kv_lens, requests = timeline.columns(steps)
    table = np.zeros((len(q_lens), max(s.cell_pages.shape[1] for s in states)), dtype=np.int32)
    first_row = 0
    for number, state in enumerate(states):
        rows, width = state.cell_pages.shape
        table[first_row:][:rows, :width] = state.cell_pages + number * len(timeline.pages)
        first_row += rows + 1
    origins = upload(np.concatenate([state.origins for state in states]), inputs.device)
    k_cache, v_cache = (
        half.index_select(0, origins).unflatten(0, (-1, timeline.pool.page_size))
        for half in inputs.stored[layer.id]
    )
    call = Call(
        *(layer, q, k_cache, v_cache, upload(table, q.device)),
        np.where(requests < 0, 0, kv_lens),
        np.concatenate([[0], q_lens.cumsum()]),
        inputs.calls[steps[0]][layer.id].mask,
        *cache_scales(layer),
    )
    return OracleCall(steps, call, int(q_lens[requests >= 0].sum()))
