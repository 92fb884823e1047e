"""Makes the tensors of a case."""

import base64
import io
import lzma
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pagefuzz._data.rotary import cos_sin, turned_back
from pagefuzz._repro.case import Case, Step
from pagefuzz._repro.standalone.stand_ins import struct
from pagefuzz.backends._protocol import Batch, Model
from pagefuzz.oracle._quantization import quantized, to_be_rounded, with_token_scales
from pagefuzz.scenario import Layer, Pool

QKV = tuple[Tensor, Tensor, Tensor]


def draw(
    case: Case,
    step: Step,
    layer: Layer,
    pool: Pool,
    generator: torch.Generator,
    drawn: dict[int, QKV],
) -> QKV:
    """A step's Q, and the K and V that each slot holds after it. `drawn` has the latest ones."""
    randn = partial(torch.randn, generator=generator, dtype=case.dtype, device=case.device)
    q = randn(step.tokens, layer.q_heads, layer.head_dim)
    k = randn(pool.pages * pool.page_size, layer.kv_heads, layer.head_dim)  # by slot
    v = randn(pool.pages * pool.page_size, layer.kv_heads, layer.value_dim)
    if case.spiky:
        v = (v == v.amax(-1, keepdim=True)) + v / 1024  # so that the output counts the keys seen
    if case.gain != 1 or case.value_scale != 1:
        q, v = q * case.gain, v * case.value_scale
    if layer.latent and not case.gain:
        k[..., : layer.value_dim] = v
    if case.shifts:
        q[..., 0], k[..., 0] = case.shifts[layer.id]  # adds the same to every logit
    if layer.token_scales:
        k = with_token_scales(k, layer.token_scales, not case.shifts)
        v = with_token_scales(v, layer.token_scales, True)
    if step.tensors:
        packed = io.BytesIO(lzma.decompress(base64.b85decode(step.tensors[layer.id])))
        changed = step.changed_slots[layer.pool]
        q, k[changed], v[changed] = torch.load(packed, case.device)
    if layer.head_scales:
        layer = with_scales_of(layer, slice(None), case.device)
    if layer.cache_dtype:
        # From here on, K and V are the numbers that the cache stores.
        k, v = as_stored(layer, k, layer.k_scale), as_stored(layer, v, layer.v_scale)
    if len(case.steps) > 1 and layer.id in drawn:
        kept = k.new_ones(len(k), dtype=torch.bool)
        kept[step.changed_slots[layer.pool]] = False
        k[kept], v[kept] = (half[kept] for half in drawn[layer.id][1:])
    if case.has_nans:
        for start, stop in step.nan_slots[layer.pool]:
            k[start:stop] = v[start:stop] = torch.nan
    if layer.latent:
        v = k[..., : layer.value_dim]  # V is the first channels of K
    if layer.shares_cache is not None:
        k, v = drawn[layer.shares_cache][1:]
    if case.is_aimed:
        for (token, head), logits in step.aims.get(layer.id, {}).items():  # {slot: logit}
            aimed: Any = list(logits), head // layer.group  # a random query would hide a lost key
            if case.shifts:
                aimed += (slice(1, None),)
            k[aimed] = 4 * k[aimed].sign()  # so that other keys weigh little
            wanted = torch.tensor(list(logits.values())).double() / layer.scale
            if layer.head_scales:
                layer = with_scales_of(layer, head // layer.group, "cpu")
            if layer.cache_dtype:
                k[aimed] = as_stored(layer, k[aimed], layer.k_scale)
                wanted /= layer.k_scale
            if layer.token_scales:
                k[aimed[:2]] = with_token_scales(k[aimed[:2]], layer.token_scales)
            if case.shifts:
                q[token, head, 1:] = k[aimed].cpu().double().pinverse() @ wanted
            else:
                q[token, head] = k[aimed].cpu().double().pinverse() @ wanted
    if case.fp8_queries and layer.cache_dtype:
        q = as_stored(layer, q, 1.0)
    return q, k, v


def with_scales_of(layer: Any, heads: int | slice, device: Any) -> Any:
    """The layer with one KV head's `k_scale` and `v_scale`, or with `[heads, 1]` of each."""
    pairs = torch.tensor((layer.head_scales * layer.kv_heads)[: layer.kv_heads], device=device)
    k, v = pairs[heads].tolist() if isinstance(heads, int) else pairs[heads].split(1, -1)
    return type(layer)(**vars(layer) | {"k_scale": k, "v_scale": v})


def as_stored(layer: Any, vectors: Tensor, scale: float) -> Tensor:
    return quantized(vectors, getattr(torch, layer.cache_dtype), scale).to(vectors.dtype)


def unwritten(step: Step, layer: Layer, k: Tensor, v: Tensor) -> list[Tensor]:
    # Until the adapter writes them, the new tokens' slots are wrong.
    new = k.new_tensor([n for n in step.new_slots[layer.pool] if n >= 0], dtype=torch.long)
    return [half.index_put((new,), -half[new]) for half in (k, v)]


def layer_inputs(
    case: Case, step: Step, layer: Layer, q: Tensor, k: Tensor, v: Tensor
) -> dict[str, Tensor]:
    """The tensors that the adapter is given for one layer, but for the cache."""
    inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
    if not case.is_class:
        ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
        inputs |= {"kv_lens": ints(step.kv_lens), "q_indptr": ints([0, *accumulate(step.q_lens)])}
        inputs["page_table"] = ints(step.page_tables[layer.pool])
    if case.per_head and not case.is_class:
        for name in case.per_head:
            if getattr(layer, name):
                inputs[name] = torch.tensor(getattr(layer, name), device=case.device)
    if layer.head_scales:
        layer = with_scales_of(layer, slice(None), case.device)
    if layer.head_scales and not case.is_class:
        inputs |= {x: getattr(layer, x)[:, 0].contiguous() for x in ("k_scale", "v_scale")}
    if case.writes or case.fused_qkv:
        new_slots = torch.tensor(step.new_slots[layer.pool], device=case.device)
        inputs["k"], inputs["v"] = k[new_slots], v[new_slots]
        if layer.cache_dtype:
            inputs["k"] *= layer.k_scale
            inputs["v"] *= layer.v_scale
        if case.off_grid and (layer.cache_dtype or layer.token_scales):
            inputs["k"] = to_be_rounded(layer, inputs["k"], layer.k_scale)
            inputs["v"] = to_be_rounded(layer, inputs["v"], layer.v_scale)
        if -1 in step.new_slots[layer.pool]:
            inputs["k"][new_slots < 0] = inputs["v"][new_slots < 0] = case.padding_value
    if layer.rotary:
        rows = zip(step.q_lens, step.kv_lens, strict=True)
        places = [p for q_len, kv_len in rows for p in range(kv_len - q_len, kv_len)]
        positions = torch.tensor(places + [0] * (len(q) - len(places)), device=case.device)
        for name in inputs.keys() & {"q", "k"}:
            inputs[name] = turned_back(layer, inputs[name], positions)
    if step.masks:
        inputs["mask"] = torch.tensor(step.masks[layer.id], dtype=torch.bool, device=case.device)
    if layer.topk:
        lists = step.selected[layer.id]
        inputs["selected"] = torch.tensor(lists, dtype=torch.int32, device=case.device)
    return inputs


def batch_inputs(case: Case, step: Step) -> dict[str, Any]:
    """The tensors that all layers share."""
    ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
    shared: dict[str, Any] = {"q_indptr": ints([0, *accumulate(step.q_lens)])}
    shared |= {"kv_lens": ints(step.kv_lens), "page_tables": tuple(map(ints, step.page_tables))}
    if "slots" in case.reads:
        shared["slots"] = tuple(map(ints, step.new_slots))
    if "block_tables" in case.reads:
        spans = zip(shared["page_tables"], [p.pages_per_block for p in case.pools], strict=True)
        shared["block_tables"] = tuple(table[:, ::span] // span for table, span in spans)
    return shared


def batch_of(case: Case, step: Step, shared: dict[str, Any], inputs: dict[Any, Any]) -> Batch:
    """`inputs` has each layer's, by its id."""
    masks = {x.id: inputs[x.id]["mask"] for x in case.layers} if step.masks else {}
    if "selected" in case.reads:
        shared = shared | {"selected": {x: inputs[x]["selected"] for x in step.selected}}
    rows = rows_of(case, step) if "rows" in case.reads else ()
    return Batch(rows=rows, masks=masks, **shared, **step.host)


def rows_of(case: Case, step: Step) -> tuple[Any, ...]:
    rows = []
    for number, (request, kv_len) in enumerate(zip(step.requests, step.kv_lens, strict=True)):
        row: dict[str, Any] = {"request": request, "q_len": step.q_lens[number], "kv_len": kv_len}
        if "pages" in case.reads:
            tables = zip(step.page_tables, case.pools, strict=True)
            row["pages"] = tuple(tuple(t[number][: -(-kv_len // p.page_size)]) for t, p in tables)
        if "mask" in case.reads:
            row["mask"] = step.row_masks.get(number)
        if "spans" in case.reads:
            row["spans"] = tuple(range(*each) for each in step.row_spans[number])
        rows.append(struct(is_padding=request is None, **row))
    return tuple(rows)


def model_of(case: Case) -> Model:
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    if case.cacheless_layers:
        layers = tuple(sorted([*layers, *case.cacheless_layers], key=lambda each: each.id))
    fields: dict[str, Any] = {"layers": layers, "pools": pools, "knobs": knobs}
    if case.has_rotary or "cos_sin" in case.reads:
        positions = torch.arange(case.limits.max_kv_len, device=case.device)
        fields["cos_sin"] = {x.id: cos_sin(x, positions) for x in layers if x.rotary}
    return Model(dtype=case.dtype, device=case.device, **fields)
