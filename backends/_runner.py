"""What every engine's model runner does between a scheduled batch and its attention backend.

An engine has its own order of rows and its own padding. So a step's live tokens are gathered into
that order, padded as the engine pads, and their outputs are put back where pagefuzz expects them.
"""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Supports
from pagefuzz.backends._common import attention_layers, to_fp8
from pagefuzz.backends._interpreter import prepare_interpreter
from pagefuzz.backends._protocol import AdapterMistake
from pagefuzz.scenario import Bucket, Row

# Longer rows are prefills, unless they carry a tree.
MAX_DRAFT_ROW = 16


def kernel_traits(backend: str) -> dict[str, Any]:
    """Fields of `Supports` that no engine declares, since they belong to the kernel's library."""
    if "triton" in backend or "flex" in backend:
        # Without groups, vLLM's Triton decode kernel rounds each product in q.k.
        return {"compiles_on": ["dtype", "shapes"], "logit_error": 2**-8 * ("mla" in backend)}
    traits: dict[str, Any] = {"compiles_on": [], "tanh_error": 2**-11}  # the hardware's tanh.approx
    if "flashinfer" in backend:
        sizes = ["dtype", "head_dim", "page_size", "group"]
        traits["compiles_on"] = [*sizes, "window", "softcap", "sinks", "fp8", "masks"]
    elif backend in ("flash_attn", "fa3"):
        traits["limits_with"] = {
            "sinks": {"dtypes": ["bfloat16"], "q_heads": range(1, 65)},
            "cache_dtypes": {"dtypes": ["bfloat16"], "head_dims": range(16, 257, 16)},
        }
    return traits


def named_adapter(name: str, runner: type, supports: Supports) -> type:
    """The class's name is its backend's. A repro script rebuilds a class of two bases by name."""
    return type(name, (runner, Runner), {"supports": supports})


def unknown_backend(engine: str, name: str, names: Collection[str]) -> AdapterMistake:
    return AdapterMistake(f"{engine} has no backend {name!r}; it has {', '.join(sorted(names))}")


def draft_row_in_graphs(limits: Limits) -> int | None:
    """The tokens a row of the graphs that can serve to verify drafts."""
    lengths = (each.max_q_len for each in limits.buckets if each.tokens >= 2 * each.rows)
    return min((length for length in lengths if length <= MAX_DRAFT_ROW), default=None)


class TokenOrder(NamedTuple):
    # For each of the engine's tokens, the step's token; and the other way round.
    gather: Tensor
    scatter: Tensor


class Runner:
    # The scheduler runs no further ahead, and the engine's pinned buffers rely on that.
    STEPS_IN_FLIGHT = 1

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.device = model, limits, model.device
        self.layers = attention_layers(model)
        prepare_interpreter(self.layers)
        self.orders: dict[Bucket | None, TokenOrder] = {}
        # For the buckets whose attention the engine keeps out of its graphs, by layer.
        self.piecewise_inputs: dict[Bucket, dict[int, tuple[Tensor, ...]]] = {}
        self.piecewise_outputs: dict[Bucket, dict[int, Tensor]] = {}
        # Each request's row in the engine's tables.
        self.request_rows: dict[int | None, int] = {}
        self.in_flight: deque[torch.Event] = deque()
        # Set by `prepare` if the step's attention reads new tokens before they are cached.
        self.reads_new_tokens = False

    def capture(self, batch: Batch) -> int | None:
        """Prepares the engine's own capture batch and returns its tokens, if it has the graph."""
        raise NotImplementedError

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        raise NotImplementedError

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        """Builds the metadata for these live rows. Returns the tokens, with the padding."""
        raise NotImplementedError

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        """Each tensor is `[tokens, channels]`. A layer that shares a cache gets no K and V."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> None:
        self.batch, bucket = batch, batch.bucket
        if batch.is_capture:
            assert bucket
            self._plan_capture(batch, bucket)
            return
        self._wait_for_old_steps()
        rows = self.ordered([row for row in batch.rows if not row.is_padding])
        self._assign_request_rows(rows)
        order = self._token_order(batch, rows, self.prepare(batch, rows))
        if bucket and bucket not in self.piecewise_inputs:
            for static, new in zip(self.orders[bucket], order, strict=True):
                static.copy_(new)
        else:
            self.orders[bucket] = order
        if bucket in self.piecewise_inputs:
            # Attention runs eagerly, and the graph that follows only hands over its output.
            for layer in self.layers:
                inputs = self.piecewise_inputs[bucket][layer.id]
                self._attend(layer, inputs, self.piecewise_outputs[bucket][layer.id])

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_kv = k, v

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        inputs = (q, *self.new_kv) if layer.shares_cache is None else (q,)
        if (bucket := self.batch.bucket) in self.piecewise_inputs:
            self.piecewise_inputs[bucket][layer.id] = inputs
            return self.piecewise_outputs[bucket][layer.id]
        return self._attend(layer, inputs, out)

    def upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def _plan_capture(self, batch: Batch, bucket: Bucket) -> None:
        if tokens := self.capture(batch):
            self.orders[bucket] = TokenOrder(
                *(self.upload([0] * n) for n in (tokens, bucket.tokens))
            )
            return
        self.piecewise_inputs[bucket] = {}
        self.piecewise_outputs[bucket] = {
            layer.id: torch.empty(
                (bucket.tokens, layer.q_heads, layer.value_dim),
                dtype=self.model.dtype,
                device=self.device,
            )
            for layer in self.layers
        }

    def _wait_for_old_steps(self) -> None:
        if self.device.type == "cuda":
            # This event follows the last step's work.
            self.in_flight.append(torch.Event(self.device))
            self.in_flight[-1].record()
            if len(self.in_flight) == self.STEPS_IN_FLIGHT:
                self.in_flight.popleft().synchronize()

    def _assign_request_rows(self, rows: Sequence[Row]) -> None:
        """A request that stays keeps its row, and a new one gets a row that another has left."""
        self.staying = self.request_rows.keys() & {row.request for row in rows}
        self.request_rows = {request: self.request_rows[request] for request in self.staying}
        taken = set(self.request_rows.values())
        free = (index for index in count() if index not in taken)
        self.request_rows |= {
            row.request: next(free) for row in rows if row.request not in self.staying
        }

    def _token_order(self, batch: Batch, rows: Sequence[Row], tokens: int) -> TokenOrder:
        starts = accumulate((row.q_len for row in batch.rows), initial=0)
        start_of = {row.request: start for row, start in zip(batch.rows, starts, strict=False)}
        live = np.concatenate([start_of[row.request] + np.arange(row.q_len) for row in rows])
        scatter = np.full(len(batch.slots[0]), -1)
        scatter[live] = np.arange(len(live))
        # The engine's padding gets the junk of the step's own padding, if there is any.
        junk = np.flatnonzero(scatter < 0) if len(live) < len(scatter) else live
        gather = np.concatenate([live, np.resize(junk, tokens - len(live))])
        return TokenOrder(self.upload(gather), self.upload(scatter.clip(min=0)))

    def _attend(self, layer: Layer, inputs: Sequence[Tensor], out: Tensor) -> Tensor:
        order, (q, *new_kv) = self.orders[self.batch.bucket], inputs
        if layer.cache_dtype and self.reads_new_tokens:
            # Otherwise a token would have two right values: as it came, and as it was cached.
            fp8, scales = getattr(torch, layer.cache_dtype), (layer.k_scale, layer.v_scale)
            new_kv = [
                (to_fp8(tokens, scale, fp8).float() * scale).to(q.dtype)
                for tokens, scale in zip(new_kv, scales, strict=False)
            ]
        flat = [each.flatten(1) for each in (q, *new_kv)]
        if q.is_contiguous():
            flat = [each.index_select(0, order.gather) for each in flat]
        else:
            fused = torch.cat(flat, 1).index_select(0, order.gather)
            flat = list(fused.split([each.shape[1] for each in flat], 1))
        result = self.forward(layer, *flat).view(-1, *out.shape[1:])
        return torch.index_select(result, 0, order.scatter, out=out)
