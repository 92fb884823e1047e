"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import cache, partial
from itertools import accumulate, product
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_with_path
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

struct_type = cache(partial(make_dataclass, "struct", frozen=True))


class struct:
    def __new__(cls, **fields):
        return struct_type(tuple(sorted(fields)))(**fields)


Batch = Bucket = Layer = Limits = Model = Pool = Row = struct


class KVCache(namedtuple("KVCache", "k v")):
    def load(self, pages, slots, k, v):
        self.k[pages, slots], self.v[pages, slots] = k, v

    def read(self):
        return self


FOUND = [
    'fa3 0.35.0: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130',
    'What it did: row 0, head 0 left its output unwritten.',
    'It passes without any one of: a graph replay; spare columns in the page table; schedule other than 0; a window.',
    'Only the graph is wrong: the same steps pass when run eagerly.',
]
CASE = struct(
    dtype=torch.float16, device=torch.device('cuda'), seed=0, check='output',
    knobs={'num_splits': 0, 'schedule': 2, 'allocates_out': 0},
    limits=struct(max_rows=1, max_kv_len=2), pools=[struct(page_size=16, pages=2)],
    layers=[struct(id=0, q_heads=1, kv_heads=1, head_dim=64, scale=0.125, pool=0, window=1,
                   causal=True, window_right=None, softcap=None, sinks=None, alibi=None,
                   latent=False, value_dim=64, group=1)],
    steps=[
        struct(
            number=None, graph=0, buffers='graph 0', tokens=1, q_lens=[1], kv_lens=[1],
            requests=[None], page_tables=[[[0]]], changed_slots=[[]], aims={},
            host={
                'bucket': struct(rows=1, tokens=1, max_q_len=1), 'max_q_len': 1, 'max_kv_len': 2,
                'is_capture': True,
            },
        ),
        struct(
            number=0, graph=0, buffers='graph 0', tokens=1, q_lens=[1], kv_lens=[1], requests=[0],
            page_tables=[[[1]]], changed_slots=[[]], aims={0: {(0, 0): {16: 5.9, 26: 1.2}}},
            host={
                'bucket': struct(rows=1, tokens=1, max_q_len=1), 'max_q_len': 1, 'max_kv_len': 2,
                'is_capture': False,
            },
        ),
    ],
)


# The code under test
class Unsupported(Exception):
    """Raise it, with the reason, to refuse a scenario. Refusals are counted and shown."""


def attention_layers(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.kv_heads]


def window_left(layer: Layer) -> int:
    """Keys to the left of the query, or -1 for no window."""
    return layer.window - 1 if layer.window else -1


def window_size(layer: Layer) -> tuple[int, int]:
    """As FlashAttention takes it."""
    return window_left(layer), -1 if layer.window_right is None else layer.window_right


def per_head(
    model: Model, field: Literal["sinks", "alibi"], dtype: torch.dtype = torch.float32
) -> dict[int, Tensor]:
    """By layer id, for the layers that have it."""
    return {
        layer.id: torch.tensor(values, dtype=dtype, device=model.device)
        for layer in attention_layers(model)
        if (values := getattr(layer, field))
    }


NO_AOT, AOT, AOT_FOR_LIVE_ROWS = range(3)
SPLITS_IN_GRAPHS = 32


class ScheduleKey(NamedTuple):
    """What a schedule depends on, under the library's names. Layers that agree share one."""

    num_heads_q: int
    num_heads_kv: int
    headdim: int
    headdim_v: int
    page_size: int
    causal: bool
    window_size: tuple[int, int]
    has_softcap: bool


class FlashAttention3:
    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.cache, self.knobs, self.dtype = cache, model.knobs, model.dtype
        for layer in model.layers:
            if layer.sinks and tuple(torch.tensor(layer.sinks).bfloat16().tolist()) != layer.sinks:
                raise Unsupported("sinks must be exact in bfloat16, the only dtype it takes")
        self.sinks = per_head(model, "sinks", model.dtype)
        self.schedule_keys = {
            layer.id: ScheduleKey(
                num_heads_q=layer.q_heads,
                num_heads_kv=layer.kv_heads,
                headdim=layer.head_dim - layer.value_dim if layer.latent else layer.head_dim,
                headdim_v=layer.value_dim,
                page_size=model.pools[layer.pool].page_size,
                causal=layer.causal,
                window_size=window_size(layer),
                has_softcap=layer.softcap is not None,
            )
            for layer in attention_layers(model)
        }
        # Up to four vectors of rows, each padded to a multiple of 4, and a semaphore.
        size = 4 * (limits.max_rows + 3) + 1
        self.schedule_buffers = {
            shape: torch.zeros(size, dtype=torch.int32, device=model.device)
            for shape in self.schedule_keys.values()
            if self.knobs["schedule"] != NO_AOT
        }

    def plan(self, batch: Batch) -> None:
        self.batch, self.num_splits = batch, self.knobs["num_splits"]
        max_kv_len = batch.max_kv_len
        if self.knobs["schedule"] == AOT_FOR_LIVE_ROWS and batch.bucket:
            self.num_splits = self.num_splits or SPLITS_IN_GRAPHS
            if not batch.is_capture:
                max_kv_len = max(row.kv_len for row in batch.rows)
        self.schedules = {}
        for shape, buffer in self.schedule_buffers.items():
            schedule = get_scheduler_metadata(
                batch_size=len(batch.rows),
                max_seqlen_q=batch.max_q_len,
                max_seqlen_k=max_kv_len,
                cache_seqlens=batch.kv_lens,
                qkv_dtype=self.dtype,
                cu_seqlens_q=batch.q_indptr,
                num_splits=self.num_splits,
                **shape._asdict(),
            )
            self.schedules[shape] = buffer.zero_()[: len(schedule)].copy_(schedule)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        batch, (k, v), q_v = self.batch, self.cache[layer.id], None
        if layer.latent:
            # It adds q_v·v to q·k, so q and k keep only the channels that V lacks.
            q_v, q, k = q[..., : layer.value_dim], *(x[..., layer.value_dim :] for x in (q, k))
        result, lse = flash_attn_varlen_func(
            q,
            k,
            v,
            q_v=q_v,
            max_seqlen_q=batch.max_q_len,
            cu_seqlens_q=batch.q_indptr,
            max_seqlen_k=batch.max_kv_len,
            seqused_k=batch.kv_lens,
            softmax_scale=layer.scale,
            causal=layer.causal,
            window_size=window_size(layer),
            softcap=layer.softcap or 0.0,
            block_table=batch.page_tables[layer.pool],
            return_softmax_lse=True,
            out=None if self.knobs["allocates_out"] else out,
            scheduler_metadata=self.schedules.get(self.schedule_keys[layer.id]),
            num_splits=self.num_splits,
            s_aux=self.sinks.get(layer.id),
            fa_version=3,
        )
        return result, lse.T


# The driver
FLOAT32_ROUNDING = 2.0**-24
LSE_SLACK = 0.002
MERGE_ROUNDINGS = 16


def capture(device, work):
    """Warms `work` up and captures it. Each replay returns the captured call's result, refilled."""
    stream, anchor = _capture_context()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin(anchor.pool())
        try:
            result = work()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay():
        graph.replay()
        return result

    return replay


@cache
def _capture_context():
    """A side stream, and a graph that keeps one memory pool alive for all later ones."""
    stream, anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, anchor


def reference(case, step, layer, head, tokens, q, k, v):
    """The output and LSE of one head of one row in float64, and the error allowed in each."""
    q, k, v, kv_len = q[tokens, head].cpu().double(), k.cpu().double(), v.cpu().double(), len(k)
    queries, keys = torch.arange(kv_len - len(q), kv_len)[:, None], torch.arange(kv_len)
    first, last = 0 * queries, 0 * queries + kv_len - 1
    last = queries
    first = first.clip(min=queries + 1 - layer.window)
    seen = (first <= keys) & (keys <= last)
    logits, magnitudes, hidden = layer.scale * q @ k.T, layer.scale * q.abs() @ k.abs().T, ~seen
    largest = magnitudes.masked_fill_(hidden, 0).amax(-1, keepdim=True)
    delta = largest * float((2 * layer.head_dim**0.5 + layer.head_dim / 2) * FLOAT32_ROUNDING)
    logits.masked_fill_(hidden, -torch.inf)
    lse = logits.logsumexp(-1, keepdim=True)
    weights, counts = (logits - lse).exp(), seen.sum(-1, keepdim=True).double()
    unit = max(torch.finfo(case.dtype).eps / 2, 2**-20)  # in float32, for an approximate exp
    underflow = unit * torch.finfo(case.dtype).tiny
    out, magnitude = weights @ v, v.abs()
    rounding = torch.add(4 * unit, counts, alpha=FLOAT32_ROUNDING) * weights
    out_bound = rounding.add_(weights.clamp(max=underflow), alpha=2) @ magnitude
    spread = (weights @ magnitude.square_()).addcmul_(out, out, value=-1).clamp_(min=0).sqrt_()
    out_bound.addcmul_(delta, spread).add_(4 * underflow * max(1.0, 1.0))
    out_bound.addcmul_(lse.abs(), out.abs(), value=MERGE_ROUNDINGS * FLOAT32_ROUNDING)
    lse_bound = 2 * delta + LSE_SLACK
    return (out, lse, out_bound, lse_bound)


def canary(tensor):
    """A number that FP8 holds too, or a valid page id, length and offset."""
    return 448 if tensor.is_floating_point() else 1


def batch_inputs(case, step):
    """The tensors that all layers share."""
    ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
    shared = {"q_indptr": ints([0, *accumulate(step.q_lens)])}
    shared |= {"kv_lens": ints(step.kv_lens), "page_tables": tuple(map(ints, step.page_tables))}
    return shared


@torch.no_grad()
def main(case, adapter, earlier=()):
    torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
    generator = torch.Generator(case.device).manual_seed(case.seed)
    prepared = prepare(case, generator)
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    model = Model(dtype=case.dtype, device=case.device, layers=layers, pools=pools, knobs=knobs)
    caches = {}
    for layer in case.layers:
        pool = case.pools[layer.pool]
        dtype = case.dtype
        shape = (pool.pages, pool.page_size, layer.kv_heads)
        k_cache = torch.zeros(*shape, layer.head_dim, dtype=dtype, device=case.device)
        v_cache = torch.zeros(*shape, layer.value_dim, dtype=dtype, device=case.device)
        caches[layer.id] = k_cache, v_cache
    adapter = adapter(model, {x: KVCache(*caches[x]) for x in caches}, case.limits)
    buffers = {}
    graphs = {}
    for step, drawn, inputs, contents in prepared:
        for layer in case.layers:
            load(case, layer, caches[layer.id], contents[layer.id])
        given = staged(case, step, inputs, buffers)
        shared = given['batch']
        masks = {}
        rows = []
        for number, (request, kv_len) in enumerate(zip(step.requests, step.kv_lens, strict=True)):
            row = {"request": request, "q_len": step.q_lens[number], "kv_len": kv_len}
            rows.append(struct(is_padding=request is None, **row))
        rows = tuple(rows)
        batch = Batch(rows=rows, masks=masks, **shared, **step.host)
        adapter.plan(batch)
        if step.number is None:
            work = partial(forward, case, step, adapter, caches, given)
            graphs[step.graph] = capture(case.device, work)
            continue
        results = graphs[step.graph]()
        torch.cuda.synchronize()
        check_step(case, step, drawn, inputs, given, caches, results)
    print("passed")


def prepare(case, generator):
    drawn = {}
    for step in case.steps:
        for layer in case.layers:
            pool = case.pools[layer.pool]
            randn = partial(torch.randn, generator=generator, dtype=case.dtype, device=case.device)
            q = randn(step.tokens, layer.q_heads, layer.head_dim)
            k = randn(pool.pages * pool.page_size, layer.kv_heads, layer.head_dim)  # by slot
            v = randn(pool.pages * pool.page_size, layer.kv_heads, layer.value_dim)
            if layer.id in drawn:
                kept = k.new_ones(len(k), dtype=torch.bool)
                kept[step.changed_slots[layer.pool]] = False
                k[kept], v[kept] = (half[kept] for half in drawn[layer.id][1:])
            for (token, head), logits in step.aims.get(layer.id, {}).items():  # {slot: logit}
                aimed = list(logits), head // layer.group  # a random query would hide a lost key
                k[aimed] = 4 * k[aimed].sign()  # so that other keys weigh little
                wanted = torch.tensor(list(logits.values())).double() / layer.scale
                q[token, head] = k[aimed].cpu().double().pinverse() @ wanted
            drawn[layer.id] = q, k, v
        given = {'batch': batch_inputs(case, step)}
        contents = {}  # of the caches, before the step
        for layer in case.layers:
            q, k, v = drawn[layer.id]
            inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
            given[layer.id] = inputs
            contents[layer.id] = (k, v)
        yield step, dict(drawn), given, contents


def load(case, layer, cache, contents):
    for half, held in zip(cache, contents, strict=True):
        half.copy_(held.view(half.shape))


def staged(case, step, inputs, buffers):
    """Copies each tensor between canaries, to the same address in steps with the same `buffers`."""

    def place(path, tensor):
        key, size = (step.buffers, path), tensor.numel()
        if key not in buffers:
            buffers[key] = tensor.new_empty(512 + size + 512)
        memory = buffers[key].fill_(canary(tensor))[512:]
        return memory[: tensor.numel()].view(tensor.shape).copy_(tensor)

    given = tree_map_with_path(place, inputs)
    return given


def forward(case, step, adapter, caches, given):
    results = {}
    for layer in case.layers:
        inputs = given[layer.id]
        result = adapter.attend(layer, inputs["q"], inputs["out"])
        result = result[0] if isinstance(result, tuple | list) else result
        result = inputs["out"] if result is None else result
        results[layer.id] = result.clone()  # the next layer may reuse it
    return results


def check_step(case, step, drawn, inputs, given, caches, results):
    for layer in case.layers:
        pool, (q, k, v), result = case.pools[layer.pool], drawn[layer.id], results.get(layer.id)
        for row, head in product(range(len(step.q_lens)), range(layer.q_heads)):
            if None in step.requests and step.requests[row] is None:
                continue  # padding may return anything
            pages, size, kv = step.page_tables[layer.pool][row], pool.page_size, head // layer.group
            keys = [page * size + n for page in pages for n in range(size)][: step.kv_lens[row]], kv
            tokens = slice(sum(step.q_lens[:row]), sum(step.q_lens[: row + 1]))
            right, _, bound, _ = reference(case, step, layer, head, tokens, q, k[keys], v[keys])
            found = result[tokens, head].cpu().reshape(right.shape)
            excess = ((found - right).abs() / bound).nan_to_num(nan=torch.inf)
            if excess[at := torch.unravel_index(excess.argmax(), excess.shape)] > 1:
                text = f"{found[at]:.6g}, not {right[at]:.6g} +- {bound[at]:.2g}"
                text += f", in step {step.number}, layer {layer.id}"
                raise SystemExit(f"FAILED {case.check}: row {row}, query {at[-2]}, head {head}: {text}")


if __name__ == "__main__":
    main(CASE, FlashAttention3)
