"""Guesses that the right positions were read, but with the wrong head, query or layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, get_args

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from pagefuzz._data.rotary import turned_back
from pagefuzz._diagnosis.row import MANY_BITS, FailedRow, evenly_spaced
from pagefuzz._diagnosis.variant import Floats, Guess, Variant, as_floats
from pagefuzz._harness.buffers import FLOAT_CANARY
from pagefuzz.oracle._quantization import dequantized
from pagefuzz.scenario._geometry import cache_owner, scales_by_head
from pagefuzz.scenario._types import CacheDType, RotaryKind

_LARGEST_POOL = 2**23
_MOST_QUERIES = 256
# With so few candidates, one weight that matches is no accident.
_FEW_CANDIDATES = 8


def _affords_a_pass(row: FailedRow) -> bool:
    return row.affords(len(row.keys) * (row.layer.head_dim // 4 + len(row.channels)) // 2)


def _substituted(
    row: FailedRow, fields: Sequence[str], candidates: Callable[[int], Mapping[str, Any]]
) -> Iterator[tuple[Variant, list[str]]]:
    """Gives each wrong sample the first of its candidates for these fields that reproduces it.

    If all have one, yields that variant and the names of up to two that suit sample 0.
    """

    def using(values: Floats) -> Variant:
        return replace(row.correct, **dict.fromkeys(fields, values))  # type: ignore[arg-type]

    chosen, names = getattr(row.correct, fields[0]).copy(), list[str]()
    for sample in row.wrong:
        matches = (
            (name, value)
            for name, value in candidates(sample).items()
            if _affords_a_pass(row) and row.reproduces(using(0 * chosen + value), sample)
        )
        if not (found := dict(islice(matches, 1 if names else 2))):
            return
        chosen[sample], names = next(iter(found.values())), names or list(found)
    yield using(chosen), names


def wrong_kv_heads(row: FailedRow) -> Iterator[Guess]:
    heads = {f"KV head {head}": head for head in range(row.layer.kv_heads)}
    halves = {"": ("k_heads", "v_heads"), "keys from ": ("k_heads",), "values from ": ("v_heads",)}
    for what, fields in halves.items() if len(heads) > 1 else ():
        for variant, (name, *_) in _substituted(row, fields, lambda _: heads):
            text = f"read {what}{name}, not {row.correct.k_heads[0]}"
            yield Guess(variant, "wrong_kv_head", text)


def wrong_queries(row: FailedRow) -> Iterator[Guess]:
    call, correct = row.call, row.correct
    given = call.strided_q
    if not given.is_contiguous():
        packed = given.as_strided(given.shape, call.q.contiguous().stride()).cpu()
        q = as_floats(packed[row.tokens, row.heads])
        yield Guess(replace(correct, q=q), "wrong_query", "read its query as if q were contiguous")
    for earlier in call.earlier_batches:
        if len(earlier.q) > row.tokens.max() and _affords_a_pass(row):
            q = as_floats(earlier.q.cpu()[row.tokens, row.heads])
            yield Guess(replace(correct, q=q), "wrong_query", f"used the query {earlier.when}")
    bits = MANY_BITS * (len(_nearby_queries(row, 0)) > _FEW_CANDIDATES)
    for variant, names in _substituted(row, ["q"], partial(_nearby_queries, row)):
        whose = f"the query of {names[0]}" if len(names) == 1 else "another query"
        yield Guess(variant, "wrong_query", f"used {whose}", bits)


def wrong_rotations(row: FailedRow) -> Iterator[Guess]:
    layer, own = row.layer, row.positions
    if not layer.rotary:
        return
    given = turned_back(layer, row.call.q[row.tokens], torch.from_numpy(own))
    # As if it were first, first among the new tokens, last, or off by one.
    wrong = (0 * own, row.offsets, 0 * own + row.kv_len - 1, own + 1, own - 1)
    ways = [(layer, at, f"as for position {at[0]}, not {own[0]}") for at in wrong]
    for kind in (each for each in get_args(RotaryKind) if each != layer.rotary):
        ways.append((structs.replace(layer, rotary=kind), own, f"in the {kind} way"))
    for how, positions, text in ways:
        # With quarter turns, three turns back are one turn forward.
        q = given
        for _ in range(3):
            q = turned_back(how, q, torch.from_numpy(positions))
        variant = replace(row.correct, q=as_floats(q[np.arange(len(q)), row.heads]))
        yield Guess(variant, "wrong_query", f"rotated its query {text}")


def _nearby_queries(row: FailedRow, sample: int) -> dict[str, Floats]:
    """Queries that an index which is wrong on one axis, or transposed, would reach."""
    token, head = int(row.tokens[sample]), int(row.heads[sample])
    count, heads = row.call.q.shape[:2]
    start = int(row.call.starts[row.index])
    likely = [row.index, start, token - start, token - 1, token + 1]
    likely += [start + (token - start) % 2**bits for bits in range(1, 9)]
    nearby = np.arange(count) if len(row.keys) < 2**10 else np.arange(0)
    tokens = [*likely, *evenly_spaced(nearby, _MOST_QUERIES // 4).tolist()]
    cells = [*((each, head) for each in tokens), *((token, each) for each in range(heads))]
    cells.append(divmod(head * count + token, heads))
    cells = [cell for cell in cells if 0 <= cell[0] < count and cell != (token, head)]
    return {row.call.name(*cell): as_floats(row.call.q[cell]) for cell in cells[:_MOST_QUERIES]}


def wrong_layouts(row: FailedRow) -> Iterator[Guess]:
    call, layer, own = row.call, row.layer, row.kv
    if not row.affords(len(own.slots) * call.slot_elements):
        return

    def guess(k: Tensor, v: Tensor, text: str) -> Guess:
        return Guess(row.correct.holding(k, v), "wrong_layout", text)

    if layer.head_dim == layer.value_dim:
        yield guess(own.v, own.k, "swapped K and V")
        yield guess(own.k, own.k, "read K in place of V")
        yield guess(own.v, own.v, "read V in place of K")._replace(min_bits=MANY_BITS)
    if layer.latent:
        text = f"took V from the last {layer.value_dim} channels of K, not the first"
        yield guess(own.k, own.k[..., -layer.value_dim :], text)
    if layer.cache_dtype:
        vectors = call.inputs.vectors[layer.id]
        stored = vectors.stored(own.k, own.v)
        for name in (each for each in get_args(CacheDType) if each != layer.cache_dtype):
            misread = (half.view(getattr(torch, name)) for half in stored)
            k, v = map(dequantized, misread, vectors.scales)
            yield guess(k, v, f"read its {layer.cache_dtype} cache as {name}")
    for other in row.other_layers():
        alike = all(
            getattr(other, f) == getattr(layer, f) for f in ("pool", "head_dim", "value_dim")
        )
        is_another = other.id == cache_owner(other) != cache_owner(layer)
        if alike and is_another and other.kv_heads >= layer.kv_heads:
            heads = slice(layer.kv_heads)
            ratios = np.divide(scales_by_head(layer), scales_by_head(other)[heads])
            ratios = torch.from_numpy(ratios).float().T[..., None]
            k, v = (each[:, heads] for each in call.vectors_in(own.slots, other))
            yield guess(
                k.float() * ratios[0], v.float() * ratios[1], f"read layer {other.id}'s cache"
            )
    yield from _lost_channels(row)
    for k, v, text in _with_other_strides(row):
        yield guess(k, v, text)._replace(min_bits=MANY_BITS * (v is own.v))


def _lost_channels(row: FailedRow) -> Iterator[Guess]:
    layer, own = row.layer, row.kv
    whole = {layer.head_dim // unit * unit for unit in (8, 16, 32, 64)}
    texts = {
        kept: f"summed q·k over the first {kept} of {layer.head_dim} channels"
        for kept in sorted(whole | {64, 128, layer.value_dim})
        if 0 < kept < layer.head_dim
    }
    for kept, text in texts.items():
        q = row.correct.q * (np.arange(layer.head_dim) < kept)
        yield Guess(replace(row.correct, q=q), "wrong_layout", text)
    # Engines often attend to the cached context and to the new tokens by separate paths.
    cached = row.kv_len - row.q_len
    sides = {"cached": np.s_[:cached], "new": np.s_[cached:]} if cached else {}
    for (kept, text), (side, keys) in product(texts.items(), sides.items()):
        if row.affords(own.k.numel()):
            k = own.k.clone()
            k[keys, :, kept:] = 0
            yield Guess(
                row.correct.holding(k, own.v), "wrong_layout", f"{text} for its {side} keys"
            )


def _with_other_strides(row: FailedRow) -> Iterator[tuple[Tensor, Tensor, str]]:
    call, own = row.call, row.kv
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
        if strides == view.stride() or not fits or not row.affords(own.k.numel()):
            return None
        return view.as_strided(view.shape, strides)[pages, slots]

    layout = call.pool.layout
    for (how, k_strides), (_, v_strides) in zip(
        _strides(views.k, views.v, layout), _strides(views.v, views.k, layout), strict=True
    ):
        k, v = read(views.k, k_strides), read(views.v, v_strides)
        if k is not None and v is not None:
            yield k, v, f"read the cache {how.format('the other half')}"
        if k is not None:
            yield k, own.v, f"read K {how.format('V')}"
        if v is not None:
            yield own.k, v, f"read V {how.format('K')}"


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
