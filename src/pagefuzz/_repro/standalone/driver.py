"""Serves a case to an adapter as an engine would."""

import faulthandler
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_with_path

from pagefuzz._harness.device import capture
from pagefuzz._repro.case import Case, Step
from pagefuzz._repro.standalone.checks import (
    Canaries,
    canary,
    check_guards,
    check_inputs,
    check_layer,
)
from pagefuzz._repro.standalone.data import (
    QKV,
    batch_inputs,
    batch_of,
    draw,
    layer_inputs,
    model_of,
    unwritten,
)
from pagefuzz.backends._protocol import KVCache
from pagefuzz.backends._ranks import over_ranks
from pagefuzz.backends._scaled import ScaledKVCache
from pagefuzz.scenario import Layer, Pool


@torch.no_grad()
def main(case: Case, adapter: Any, earlier: Sequence[Case] = ()) -> None:
    if case.has_history:
        for other in earlier:  # the failure needs what these leave behind in the process
            with suppress(Exception, SystemExit):
                run(other, adapter)
    if case.runs > 1:
        for _ in range(case.runs):  # it may not fail every time
            run(case, adapter)
    else:
        run(case, adapter)
    print("passed")


def run(case: Case, adapter: Any) -> None:
    torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
    generator = torch.Generator(case.device).manual_seed(case.seed)
    if case.check == "hang":
        faulthandler.dump_traceback_later(case.timeout, exit=True)
    if case.is_one_call:
        run_one_call(case, adapter, generator)
    else:
        run_steps(case, adapter, generator)
    if case.check == "hang":
        faulthandler.cancel_dump_traceback_later()


def run_one_call(case: Case, adapter: Any, generator: torch.Generator) -> None:
    """The usual shrunk case, which needs no loops."""
    (step,), (layer,), (pool,) = case.steps, case.layers, case.pools
    q, k, v = draw(case, step, layer, pool, generator, {})
    if case.cache_layouts or layer.cache_dtype or layer.latent:
        cache: Any = new_cache(case, layer, pool)
        load(case, layer, cache, unwritten(step, layer, k, v) if case.writes else (k, v))
    elif case.writes:
        cache = unwritten(step, layer, k, v)
        cache = [half.unflatten(0, (-1, pool.page_size)) for half in cache]
    else:
        cache = [half.unflatten(0, (-1, pool.page_size)).clone() for half in (k, v)]
    inputs = layer_inputs(case, step, layer, q, k, v)
    if case.is_class:
        model = model_of(case)
        adapter = adapter(model, {layer.id: KVCache(*cache)}, case.limits)
        shared = batch_inputs(case, step)
        batch = batch_of(case, step, shared, {layer.id: inputs})
        adapter.plan(batch)
    result = attend(case, step, layer, adapter, cache, inputs)
    if case.device.type == "cuda":
        torch.cuda.synchronize()
    check_layer(case, step, layer, pool, q, k, v, cache, inputs, result)


def run_steps(case: Case, adapter: Any, generator: torch.Generator) -> None:
    prepared = prepare(case, generator)
    if case.overlap:
        prepared = iter(list(prepared))  # uploads wait for the device, so all are made first
    if case.is_class:
        model = model_of(case)
    caches: dict[int, Any] = dict(adapter.allocate_caches(model)) if case.owns_caches else {}
    for layer in case.layers:
        if layer.shares_cache is not None:
            caches[layer.id] = caches[layer.shares_cache]
        elif layer.token_scales and not case.owns_caches:
            caches[layer.id] = ScaledKVCache(layer, case.pools[layer.pool], case.dtype, case.device)
        elif case.has_token_scales and not case.owns_caches:
            caches[layer.id] = KVCache(*new_cache(case, layer, case.pools[layer.pool]))
        elif not case.owns_caches:
            caches[layer.id] = new_cache(case, layer, case.pools[layer.pool])
    if case.owns_caches or (case.is_class and case.has_token_scales):
        adapter = adapter(model, caches, case.limits)
    elif case.is_class:
        adapter = adapter(model, {x: KVCache(*caches[x]) for x in caches}, case.limits)
    if case.has_buffers:
        buffers: dict[Any, Tensor] = {}
    if case.has_graphs:
        graphs = {}
    if case.checks_last:
        unchecked = []
    for step, drawn, inputs, contents in prepared:
        for layer in case.layers:
            load(case, layer, caches[layer.id], contents[layer.id])
        if case.overlap:
            torch.cuda._sleep(100_000_000)  # the device is busy, so the host runs ahead of it
        given = staged(case, step, inputs, buffers) if case.has_buffers else deepcopy(inputs)
        if case.is_class:
            batch = batch_of(case, step, given["batch"], given)
            adapter.plan(batch)
        if step.number is None:
            work = partial(forward, case, step, adapter, caches, given)
            graphs[step.graph] = capture(case.device, work)
            continue
        if step.graph is not None:
            results = graphs[step.graph]()
        elif case.checks_allocations:
            with Canaries(case.device) as canaries:
                results = forward(case, step, adapter, caches, given)
            canaries.check()
        else:
            results = forward(case, step, adapter, caches, given)
        if case.device.type == "cuda" and not case.overlap:
            torch.cuda.synchronize()
        if case.checks_last:
            unchecked.append((step, drawn, inputs, *deepcopy((given, caches, results))))
        else:
            check_step(case, step, drawn, inputs, given, caches, results)
    if case.overlap:
        torch.cuda.synchronize()
    if case.checks_last:
        for step, drawn, inputs, given, caches, results in unchecked:
            check_step(case, step, drawn, inputs, given, caches, results)


def prepare(case: Case, generator: torch.Generator) -> Iterator[tuple[Step, Any, Any, Any]]:
    drawn: dict[int, QKV] = {}
    for step in case.steps:
        for layer in case.layers:
            pool = case.pools[layer.pool]
            drawn[layer.id] = draw(case, step, layer, pool, generator, drawn)
        given: dict[Any, Any] = {"batch": batch_inputs(case, step)} if case.is_class else {}
        contents: dict[int, Sequence[Tensor]] = {}  # of the caches, before the step
        for layer in case.layers:
            q, k, v = drawn[layer.id]
            given[layer.id] = layer_inputs(case, step, layer, q, k, v)
            contents[layer.id] = unwritten(step, layer, k, v) if case.writes else (k, v)
        yield step, dict(drawn), given, contents


def new_cache(case: Case, layer: Layer, pool: Pool) -> tuple[Tensor, Tensor]:
    dtype = getattr(torch, layer.cache_dtype) if layer.cache_dtype else case.dtype
    shape = (pool.pages, pool.page_size, layer.kv_heads)
    if case.cache_layouts:
        size, (k_strides, k_offset), (v_strides, v_offset) = case.cache_layouts[layer.id]
        memory = torch.full([size], 448, dtype=dtype, device=case.device)
        k_cache = memory.as_strided((*shape, layer.head_dim), k_strides, k_offset)
        v_cache = memory.as_strided((*shape, layer.value_dim), v_strides, v_offset)
    else:
        k_cache = torch.zeros(*shape, layer.head_dim, dtype=dtype, device=case.device)
        if layer.latent:
            v_cache = k_cache[..., : layer.value_dim]
        else:
            v_cache = torch.zeros(*shape, layer.value_dim, dtype=dtype, device=case.device)
    return k_cache, v_cache


def load(case: Case, layer: Layer, cache: Any, contents: Sequence[Tensor]) -> None:
    if case.owns_caches or layer.token_scales:
        size = case.pools[layer.pool].page_size
        slots = torch.arange(len(contents[0]), device=case.device)
        dtype = getattr(torch, layer.cache_dtype) if layer.cache_dtype else case.dtype
        cache.load(slots // size, slots % size, *(x.to(dtype, copy=True) for x in contents))
    else:
        for half, held in zip(cache, contents, strict=True):
            half.copy_(held.view(half.shape))


def staged(case: Case, step: Step, inputs: Any, buffers: dict[Any, Tensor]) -> Any:
    """Copies each tensor between canaries, to the same address in steps with the same `buffers`."""

    def place(path: Any, tensor: Tensor) -> Tensor:
        key, size = (step.buffers, path), case.capacity if case.capacity else tensor.numel()
        if key not in buffers:
            buffers[key] = tensor.new_empty(512 + size + 512)
        memory = buffers[key].fill_(canary(tensor))[512:]
        return memory[: tensor.numel()].view(tensor.shape).copy_(tensor)

    given = tree_map_with_path(place, inputs)
    if case.fused_qkv:
        for layer in case.layers:
            parts = [inputs[layer.id][name].flatten(1) for name in "qkv"]
            views = place(layer.id, torch.cat(parts, 1)).split([x.shape[1] for x in parts], 1)
            for name, view in zip("qkv", views, strict=True):
                given[layer.id][name] = view.view(inputs[layer.id][name].shape)
    return given


def forward(case: Case, step: Step, adapter: Any, caches: Any, given: Any) -> dict[int, Any]:
    results = {}
    for layer in case.layers:
        result = attend(case, step, layer, adapter, caches[layer.id], given[layer.id])
        if case.check == "output" or (case.check == "lse" and result is not None):
            results[layer.id] = result.clone()  # the next layer may reuse it
    return results


def attend(case: Case, step: Step, layer: Layer, adapter: Any, cache: Any, inputs: Any) -> Any:
    """Calls the adapter for one layer, and returns the output or the LSE if that is checked."""
    if case.is_class:
        if case.writes and layer.shares_cache is None:
            adapter.write(layer, inputs["k"], inputs["v"])
        result = adapter.attend(layer, inputs["q"], inputs["out"])
    else:
        arguments = vars(layer) | inputs | {"k_cache": cache[0], "v_cache": cache[1]}
        if layer.token_scales:
            arguments |= {x: getattr(cache, x) for x in ("k_scale_cache", "v_scale_cache")}
        if step.host or case.knobs:
            arguments |= step.host | case.knobs
        if "cp_size" in case.arguments and not layer.cp_size:
            arguments |= {"cp_size": 1, "cp_rank": 0}
        if layer.cp_size:
            on_rank = partial(attend_on_rank, case, adapter, arguments)
            result = over_ranks(on_rank, layer.cp_size, cache[0], cache[1], inputs["out"])
        else:
            result = adapter(**{name: arguments.get(name) for name in case.arguments.split()})
    if case.check == "lse":
        result = result[1] if isinstance(result, tuple | list) else None
    elif case.check == "output":
        result = result[0] if isinstance(result, tuple | list) else result
        result = inputs["out"] if result is None else result
    return result


def attend_on_rank(case: Case, adapter: Any, given: Any, rank: int, k: Tensor, v: Tensor) -> Any:
    given = given | {"cp_rank": rank, "k_cache": k, "v_cache": v}
    result = adapter(**{name: given.get(name) for name in case.arguments.split()})
    return (given["out"], result[1]) if "out" in case.arguments.split() else result


def check_step(
    case: Case, step: Step, drawn: Any, inputs: Any, given: Any, caches: Any, results: Any
) -> None:
    if case.check == "inputs":
        check_inputs(step, inputs, given)
    elif case.check == "guards" and not case.checks_allocations:
        if case.owns_caches or case.has_token_scales:
            check_guards(step, given)
        else:
            check_guards(step, {"inputs": given, "caches": caches})
    elif case.check in ("output", "lse", "cache"):
        for layer in case.layers:
            pool, (q, k, v), result = case.pools[layer.pool], drawn[layer.id], results.get(layer.id)
            check_layer(case, step, layer, pool, q, k, v, caches[layer.id], given[layer.id], result)
