"""Turns a scenario into the plain `Case` that a script's driver serves."""

import base64
import dataclasses
import io
import lzma
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from msgspec.structs import asdict

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.tokens import NAN, Ints
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.staging import Stage, Staged, tail_slots
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.aims import aims_for
from pagefuzz._repro.order import Attempt, Order
from pagefuzz._repro.standalone.records import Case, Spans, Step
from pagefuzz.backends._protocol import Batch
from pagefuzz.scenario import Layer, Row, Scenario
from pagefuzz.scenario._features import PER_HEAD, features_of
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._types import EVEN_QUERIES

_CPU = torch.device("cpu")
_HOST_FIELDS = [
    field.name
    for field in dataclasses.fields(Batch)
    if "Tensor" not in str(field.type) and field.name != "rows"
]
# A first run loads kernels, which waits for the device and may hide a race.
_RUNS_OF_A_RACE = 3


class CaseBuilder:
    def __init__(self, order: Order, scenario: Scenario) -> None:
        assert order.fixture.failure is not None
        self.order, self.failure, self.scenario = order, order.fixture.failure, scenario
        self.inputs = Inputs(scenario, _CPU)
        self.stage = Stage(self.inputs, _CPU)

    def build(self, adapter: Adapter, attempt: Attempt, reads: Collection[str]) -> Case:
        order, scenario, stage, layers = self.order, self.scenario, self.stage, self.inputs.layers
        supports, data, check = adapter.supports, scenario.data, self.failure.check
        numbered = [*((None, each) for each in stage.captures.values()), *enumerate(stage.steps)]
        steps = [self._step(n, staged, adapter, attempt, reads) for n, staged in numbered]
        if scenario is order.fixture.scenario and (
            aims := aims_for(self.inputs, self.failure, attempt.aimed_queries)
        ):
            step = next(step for step in steps if step.number == self.failure.step)
            step.aims = {self.failure.layer or 0: aims}
        is_drawn, is_guarded = not attempt.exact, attempt.faithful or check == "guards"
        is_strided = any((p.layout, p.storage) != ("NHD", "separate") for p in scenario.pools)
        shares_buffers = scenario.shared_buffers and len(steps) > 1
        has_guards = is_guarded or shares_buffers or scenario.fused_qkv or bool(stage.captures)
        overlap = scenario.overlap and order.device == "cuda"
        owns_caches = hasattr(adapter.source, "allocate_caches")
        is_plain = not (has_guards or overlap or owns_caches or order.fixture.preceded_by)
        is_alone = len(steps) == len(layers) == len(scenario.pools) == 1
        return Case(
            dtype=self.inputs.dtype,
            device=torch.device(order.device),
            seed=attempt.seed,
            check=check,
            knobs=dict(stage.model(supports).knobs),
            limits=stage.limits(),
            pools=[_plain(asdict(pool)) for pool in scenario.pools],
            layers=[_layer(layer, adapter) for layer in layers],
            cacheless_layers=[_layer(x, adapter) for x in scenario.layers if not x.kv_heads],
            steps=steps,
            gain=(0 if data.queries in EVEN_QUERIES else data.gain) if is_drawn else 1,
            value_scale=data.value_scale if is_drawn else 1,
            spiky=is_drawn and data.values == "spiky",
            shifts={x.id: self._shift(x) for x in layers if is_drawn and data.logit_shift},
            is_aimed=any(step.aims for step in steps),
            has_nans=scenario.nan_free_pages or scenario.nan_tails,
            padding_value=torch.nan if scenario.nan_free_pages else 0.5,
            is_class=adapter.is_class,
            arguments=" ".join(adapter.arguments),
            writes=adapter.is_class and hasattr(adapter.source, "write"),
            owns_caches=owns_caches,
            reads=reads,
            per_head=[name for name in PER_HEAD if any(getattr(x, name) for x in layers)],
            logit_error=supports.logit_error,
            tanh_error=supports.tanh_error,
            is_one_call=is_plain and is_alone and check != "inputs",
            cache_layouts={x.id: self._cache_layout(x) for x in layers if is_guarded or is_strided},
            has_guards=has_guards,
            has_graphs=bool(stage.captures),
            capacity=self._capacity() if shares_buffers else 0,
            fused_qkv=scenario.fused_qkv,
            overlap=overlap,
            has_history=bool(order.fixture.preceded_by),
            runs=max(order.runs, _RUNS_OF_A_RACE * overlap),
            timeout=order.timeout,
            checks_out=check == "output" and self.failure.origin == "out",
            checks_allocations=check == "guards" and bool(self.failure.origin),
            checked_layers=[
                layer.id
                for layer in layers
                if check == "output"
                or (check == "lse" and all(each.judges_lse for each in features_of(layer)))
            ],
        )

    def _shift(self, layer: Layer) -> tuple[float, float]:
        q = self.inputs.calls[0][layer.id].q
        return float(q[0, 0, 0]), self.inputs.vectors[layer.id].anchor

    def _cache_layout(self, layer: Layer) -> tuple[object, ...]:
        """The size of its memory, then the strides and the offset of K and of V."""
        pool = self.scenario.pools[layer.pool]
        cache = GuardedCache(self.inputs.vectors[layer.id], pool, torch.device("meta"))
        return cache.memory.numel(), *((x.stride(), x.storage_offset()) for x in cache.actual)

    def _step(
        self,
        number: int | None,
        staged: Staged,
        adapter: Adapter,
        attempt: Attempt,
        reads: Collection[str],
    ) -> Step:
        before = self.stage.steps[number - 1].batch.rows if number else ()
        batch, metadata = _with_arrivals(staged.batch, before), staged.image.metadata
        pools = range(len(self.scenario.pools))
        graph = list(self.stage.captures).index(batch.bucket) if batch.bucket else None
        buffers = f"step {number}" if graph is None else f"graph {graph}"
        changes = [self._changes(number, pool, attempt.exact) for pool in pools]
        return Step(
            number=number,
            graph=graph,
            buffers="shared" if self.scenario.shared_buffers else buffers,
            tokens=staged.shape.tokens,
            q_lens=[row.q_len for row in batch.rows],
            kv_lens=[row.kv_len for row in batch.rows],
            requests=[row.request for row in batch.rows],
            page_tables=[metadata[f"page_tables[{pool}]"].tolist() for pool in pools],
            new_slots=[metadata[f"slots[{pool}]"].tolist() for pool in pools],
            changed_slots=[slots.tolist() for _, slots in changes],
            nan_slots=[self._nan_spans(number, pool) for pool in pools],
            unchecked_slots=[self._unchecked_spans(number, pool, adapter) for pool in pools],
            row_masks={index: row.mask for index, row in enumerate(batch.rows) if row.mask},
            masks={id: metadata[f"masks[{id}]"].int().tolist() for id in batch.masks},
            aims={},
            host={name: getattr(batch, name) for name in _HOST_FIELDS if name in reads},
            tensors={
                layer.id: self._packed(staged, layer, changes[layer.pool][0])
                for layer in self.inputs.layers
                if attempt.exact
            },
        )

    def _changes(self, number: int | None, pool: int, exact: bool) -> tuple[Ints, Ints]:
        """The tokens that a step puts in the pool, and their slots."""
        timeline = self.inputs.timelines[pool]
        before = timeline.steps[number - 1].contents if number else timeline.initial
        after = before if number is None else timeline.steps[number].contents
        if exact:
            changed = (after != before) | (number == 0)
        else:
            # Random values that no row has used yet will serve as any token.
            changed = (after != before) & ((before >= 0) | (before == NAN)) & bool(number)
        changed &= after != NAN
        return after[changed], timeline.slots[changed]

    def _nan_spans(self, number: int | None, pool: int) -> Spans:
        """Of the slots that turn NaN before a step."""
        if number is None:
            return []
        timeline = self.inputs.timelines[pool]
        is_nan = timeline.steps[number].contents == NAN
        if number:
            return _spans(timeline.slots[is_nan & (timeline.steps[number - 1].contents != NAN)])
        size = timeline.pool.pages * timeline.pool.page_size
        everywhere = np.full(size, self.scenario.nan_free_pages)
        everywhere[timeline.slots] = is_nan
        return _spans(np.flatnonzero(everywhere))

    def _unchecked_spans(self, number: int | None, index: int, adapter: Adapter) -> Spans:
        pool, spans = self.scenario.pools[index], Spans()
        if adapter.supports.scratch_page:
            start = pool.scratch_page * pool.page_size
            spans.append((start, start + pool.page_size))
        if adapter.supports.clears_tail and number is not None:
            spans += _spans(tail_slots(self.scenario, self.scenario.steps[number], index))
        return spans

    def _capacity(self) -> int:
        """A size that holds any one tensor of any step, a fused QKV included."""
        sizes = []
        for staged in self.stage.steps:
            sizes += [tensor.numel() for tensor in staged.image.metadata.values()]
            for q, k, v, out in staged.image.layers.values():
                sizes += [q.numel() + k.numel() + v.numel(), out.numel()]
        return max(sizes)

    def exact_elements(self) -> int:
        tokens = sum(staged.shape.tokens for staged in self.stage.steps)
        return sum(
            (len(self.inputs.timelines[layer.pool].slots) * layer.kv_heads + tokens * layer.q_heads)
            * (layer.head_dim + layer.value_dim)
            for layer in self.inputs.layers
        )

    def _packed(self, staged: Staged, layer: Layer, tokens: Ints) -> bytes:
        vectors, file = self.inputs.vectors[layer.id], io.BytesIO()
        tensors = staged.image.layers[layer.id].q, vectors.keys(tokens), vectors.values(tokens)
        torch.save([x.clone(memory_format=torch.contiguous_format) for x in tensors], file)
        return base64.b85encode(lzma.compress(file.getvalue(), preset=1))


def _with_arrivals(batch: Batch, rows_before: Sequence[Row]) -> Batch:
    before, now = (
        [r.request for r in x if r.request is not None] for x in (rows_before, batch.rows)
    )
    arrived, left = (r for r in now if r not in before), (r for r in before if r not in now)
    return dataclasses.replace(batch, arrived=tuple(arrived), left=tuple(left))


def _plain(fields: dict[str, object]) -> Any:
    return SimpleNamespace(**fields)


def _layer(layer: Layer, adapter: Adapter) -> Any:
    fields = asdict(layer) | {"value_dim": layer.value_dim}
    if layer.kv_heads:
        fields["group"] = layer.group
    if not adapter.is_class:
        # A function is not shown the scales that a 16-bit cache ignores.
        fields["k_scale"], fields["v_scale"] = cache_scales(layer)
    return _plain(fields)


def _spans(slots: Ints) -> Spans:
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
