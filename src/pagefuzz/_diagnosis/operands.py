"""Guesses that the right positions were read, but with the wrong head, query or layout."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pagefuzz._diagnosis.call import as_floats, evenly
from pagefuzz._diagnosis.evidence import MANY_BITS, Evidence
from pagefuzz._diagnosis.reading import Guess, Reading
from pagefuzz._harness.frames import FLOAT_CANARY
from pagefuzz.scenario._geometry import cache_owner, cache_scales

_LARGEST_POOL = 2**23
_MOST_QUERIES = 256
# With so few candidates, one weight that matches is no accident.
_FEW_CANDIDATES = 8


def _pass_cost(evidence: Evidence) -> int:
    return len(evidence.span) * (evidence.layer.head_dim // 4 + len(evidence.channels)) // 2


def wrong_kv_heads(evidence: Evidence) -> Iterator[Guess]:
    truth, count = evidence.truth, evidence.layer.kv_heads
    halves = {"": ("k_heads", "v_heads"), "keys from ": ("k_heads",), "values from ": ("v_heads",)}
    for what, fields in halves.items() if count > 1 else ():

        def using(heads: np.ndarray, fields: tuple[str, ...] = fields) -> Reading:
            return replace(truth, **dict.fromkeys(fields, heads))  # type: ignore[arg-type]

        heads = truth.k_heads.copy()
        for probe in evidence.wrong:
            others = (head for head in range(count) if evidence.affords(_pass_cost(evidence)))
            head = next(
                (h for h in others if evidence.reproduces(using(0 * heads + h), probe)), None
            )
            if head is None:
                break
            heads[probe] = head
        else:
            text = f"read {what}KV head {heads[0]}, not {truth.k_heads[0]}"
            yield Guess(using(heads), "wrong_kv_head", text)


def wrong_queries(evidence: Evidence) -> Iterator[Guess]:
    call, truth = evidence.call, evidence.truth
    given = call.recording.stage.steps[call.step].image.layers[call.layer.id].q
    if not given.is_contiguous():
        packed = given.as_strided(given.shape, call.q.contiguous().stride()).cpu()
        q = as_floats(packed[evidence.tokens, evidence.heads])
        yield Guess(replace(truth, q=q), "wrong_query", "read its query as if q were contiguous")
    earlier = {
        f"step {step}": call.inputs.calls[step][call.layer.id].q for step in range(call.step)
    }
    if bucket := call.scenario.steps[call.step].bucket:
        earlier["the capture"] = call.recording.stage.captures[bucket].image.layers[call.layer.id].q
    for when, old in list(earlier.items())[-3:]:
        if len(old) > evidence.tokens.max() and evidence.affords(_pass_cost(evidence)):
            q = as_floats(old.cpu()[evidence.tokens, evidence.heads])
            yield Guess(replace(truth, q=q), "wrong_query", f"used the query of {when}")
    yield from _other_queries(evidence)


def _other_queries(evidence: Evidence) -> Iterator[Guess]:
    call, truth = evidence.call, evidence.truth
    q, sources = truth.q.copy(), list[list[tuple[int, int]]]()
    for probe in evidence.wrong:
        candidates = _neighbours(evidence, probe)
        vectors = {each: as_floats(call.q[each]) for each in candidates}
        matches = (
            each
            for each, vector in vectors.items()
            if evidence.affords(_pass_cost(evidence))
            and evidence.reproduces(replace(truth, q=0 * q + vector), probe)
        )
        found = list(matches) if not sources else [m for m in [next(matches, None)] if m]
        if not found:
            return
        q[probe] = vectors[found[0]]
        sources.append(found)
    whose = f"the query of {call.name(*sources[0][0])}" if len(sources[0]) == 1 else "another query"
    bits = 0 if len(candidates) <= _FEW_CANDIDATES else MANY_BITS
    yield Guess(replace(truth, q=q), "wrong_query", f"used {whose}", bits)


def _neighbours(evidence: Evidence, probe: int) -> list[tuple[int, int]]:
    """Queries that an index which is wrong on one axis, or transposed, would reach."""
    token, head = int(evidence.tokens[probe]), int(evidence.heads[probe])
    count, heads = evidence.call.q.shape[:2]
    start = int(evidence.call.starts[evidence.row])
    likely = [evidence.row, start, token - start, token - 1, token + 1]
    likely += [start + (token - start) % 2**bits for bits in range(1, 9)]
    nearby = np.arange(count) if len(evidence.span) < 2**10 else np.arange(0)
    tokens = [*likely, *evenly(nearby, _MOST_QUERIES // 4).tolist()]
    cells = [*((each, head) for each in tokens), *((token, each) for each in range(heads))]
    cells.append(divmod(head * count + token, heads))
    cells = [cell for cell in dict.fromkeys(cells) if 0 <= cell[0] < count]
    return [cell for cell in cells if cell != (token, head)][:_MOST_QUERIES]


def wrong_layouts(evidence: Evidence) -> Iterator[Guess]:
    call, layer, own = evidence.call, evidence.layer, evidence.own
    if not evidence.affords(len(own.slots) * call.slot_elements):
        return

    def guess(k: Tensor, v: Tensor, text: str) -> Guess:
        return Guess(evidence.holding(k, v), "wrong_layout", text)

    if layer.head_dim == layer.value_dim:
        yield guess(own.v, own.k, "swapped K and V")
        yield guess(own.k, own.k, "read K in place of V")
        yield guess(own.v, own.v, "read V in place of K")._replace(bits=MANY_BITS)
    if layer.latent:
        text = f"took V from the last {layer.value_dim} channels of K, not the first"
        yield guess(own.k, own.k[..., -layer.value_dim :], text)
    for other in call.inputs.layers:
        alike = (other.head_dim, other.value_dim) == (layer.head_dim, layer.value_dim)
        if (
            other.id == cache_owner(other) != cache_owner(layer)
            and other.pool == layer.pool
            and alike
            and other.kv_heads >= layer.kv_heads
        ):
            scales = zip(cache_scales(layer), cache_scales(other), strict=True)
            k, v = (
                half if ours == theirs else half.float() * (ours / theirs)
                for half, (ours, theirs) in zip(
                    call.vectors_in(own.slots, other), scales, strict=True
                )
            )
            yield guess(k, v, f"read layer {other.id}'s cache")
    yield from _lost_channels(evidence)
    for k, v, text in _restrided(evidence):
        yield guess(k, v, text)._replace(bits=MANY_BITS * (v is own.v))


def _lost_channels(evidence: Evidence) -> Iterator[Guess]:
    layer, own = evidence.layer, evidence.own
    whole = {layer.head_dim // unit * unit for unit in (8, 16, 32, 64)}
    texts = {
        kept: f"summed q·k over the first {kept} of {layer.head_dim} channels"
        for kept in sorted(whole | {64, 128, layer.value_dim})
        if 0 < kept < layer.head_dim
    }
    for kept, text in texts.items():
        q = evidence.truth.q * (np.arange(layer.head_dim) < kept)
        yield Guess(replace(evidence.truth, q=q), "wrong_layout", text)
    # Engines often attend to the cached context and to the new tokens by separate paths.
    cached = evidence.kv_len - evidence.q_len
    sides = {"cached": np.s_[:cached], "new": np.s_[cached:]} if cached else {}
    for (kept, text), (side, keys) in product(texts.items(), sides.items()):
        if evidence.affords(own.k.numel()):
            k = own.k.clone()
            k[keys, :, kept:] = 0
            yield Guess(evidence.holding(k, own.v), "wrong_layout", f"{text} for its {side} keys")


def _restrided(evidence: Evidence) -> Iterator[tuple[Tensor, Tensor, str]]:
    call, own = evidence.call, evidence.own
    cache, size = call.cache, call.pool.page_size
    if len(cache.memory) > _LARGEST_POOL:
        return
    memory = torch.full((len(cache.memory),), FLOAT_CANARY, dtype=call.inputs.dtype)
    views = cache.views(memory)
    for view, vectors in zip(
        views, call.vectors_in(np.arange(call.pool.pages * size)), strict=True
    ):
        view.copy_(vectors.view(view.shape))
    pages, slots = map(torch.from_numpy, np.divmod(own.slots, size))

    def read(view: Tensor, strides: tuple[int, ...]) -> Tensor | None:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
        fits = view.storage_offset() + last < len(memory)
        if strides == view.stride() or not fits or not evidence.affords(own.k.numel()):
            return None
        return view.as_strided(view.shape, strides)[pages, slots]

    layout = call.pool.layout
    for (manner, k_strides), (_, v_strides) in zip(
        _strides(views.k, views.v, layout), _strides(views.v, views.k, layout), strict=True
    ):
        k, v = read(views.k, k_strides), read(views.v, v_strides)
        if k is not None and v is not None:
            yield k, v, f"read the cache {manner.format('the other half')}"
        if k is not None:
            yield k, own.v, f"read K {manner.format('V')}"
        if v is not None:
            yield own.k, v, f"read V {manner.format('K')}"


def _strides(view: Tensor, other: Tensor, layout: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    size, heads, dim = view.shape[1:]
    for order, packed_pages, packed_heads in product(("NHD", "HND"), (False, True), (False, True)):
        pitch = dim if packed_heads else min(view.stride()[1:3])
        inner = (heads * pitch, pitch) if order == "NHD" else (pitch, size * pitch)
        page = size * heads * pitch if packed_pages else view.stride(0)
        faults = ["contiguous"] * (packed_pages or packed_heads)
        faults += [f"{order}, not {layout}"] * (order != layout)
        yield f"as if it were {' and '.join(faults)}", (page, *inner, 1)
    yield "with the strides of {}", other.stride()
    for axis, name in enumerate(("page", "slot", "head")):
        strides = (*view.stride()[:axis], other.stride(axis), *view.stride()[axis + 1 :])
        yield f"with the {name} stride of {{}}", strides
