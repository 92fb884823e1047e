"""A plain kernel with a hook at each stage, and the diagnosis of what it then returns."""

from functools import partial
from types import SimpleNamespace

import building
import torch
from msgspec.structs import replace

from pagefuzz import Supports
from pagefuzz._diagnosis.diagnose import diagnose
from pagefuzz._harness.run import run_scenario
from pagefuzz.backends._function import FunctionAdapter
from pagefuzz.scenario import Data

PLAIN = Data(queries="plain")
SUPPORTS = Supports(graphs=True, window=True, softcap=True, sinks=True, scratch_page=True)
_ARGUMENTS = (
    "q k_cache v_cache page_table kv_lens q_indptr scale out window causal softcap sinks "
    "alibi mask k_scale v_scale"
)


def unchanged(value, row):
    return value


def kernel(call, **hooks):
    """Each hook takes (value, row) and returns the value to go on with."""

    def hook(name, value):
        return hooks.get(name, unchanged)(value, row)

    lse = torch.zeros(call.q.shape[:2])
    size, group = call.k_cache.shape[1], call.q.shape[1] // call.k_cache.shape[2]
    for number, kv_len in enumerate(call.kv_lens.tolist()):
        start, end = call.q_indptr[number : number + 2].tolist()
        row = SimpleNamespace(number=number, call=call)
        row.kv_len = kv_len = hook("kv_len", kv_len)
        keys = row.keys = hook("keys", torch.arange(kv_len))
        pages = hook("pages", call.page_table[number].long())
        slots = hook("slots", pages[keys // size] * size + keys % size)
        heads = hook("kv_heads", torch.arange(call.q.shape[1]) // group)
        k, v = (
            hook(name, cache)[slots // size, slots % size][:, heads].float()
            for name, cache in (("k_cache", call.k_cache), ("v_cache", call.v_cache))
        )
        k, v = k * hook("k_scale", call.k_scale), v * hook("v_scale", call.v_scale)
        q = hook("q", call.q[start:end].float())
        logits = torch.einsum("qhd,khd->hqk", q, k) * hook("scale", call.scale)
        if cap := hook("softcap", call.softcap):
            logits = cap * torch.tanh(logits / cap)
        positions = hook("positions", torch.arange(kv_len - (end - start), kv_len))[:, None]
        hidden = (keys > positions) & (keys < kv_len) & hook("causal", call.causal)
        if window := hook("window", call.window):
            hidden |= keys <= positions - window
        if call.mask is not None:
            hidden = ~hook("mask", call.mask[start:end])[:, keys]
        if call.alibi is not None:
            distances = (keys - hook("origins", positions)).abs()
            logits = logits - hook("alibi", call.alibi)[:, None, None] * distances
        logits = hook("logits", logits.masked_fill(hidden, -torch.inf))
        total = logits.logsumexp(-1)
        if (sinks := hook("sinks", call.sinks)) is not None:
            total = total.logaddexp(sinks[:, None])
        weights = hook("weights", (logits - total[..., None]).exp())
        if (out := hook("out", torch.einsum("hqk,khd->qhd", weights, v))) is not None:
            call.out[start:end, :, : out.shape[-1]] = out
        lse[start:end] = total.T
    return (call.out, hooks["lse"](lse, None)) if "lse" in hooks else call.out


def _run(factory, scenario):
    device, in_turn = torch.device("cpu"), partial(diagnose, leads=set())
    return run_scenario(factory, SUPPORTS, scenario, device, explain=True, diagnose=in_turn)


def _first_diagnosis(verdict):
    assert verdict.failures[0].check in ("output", "lse"), verdict.failures[0]
    return verdict.failures[0].diagnosis


def verdict_of(scenario, **hooks):
    def attention(**arguments):
        return kernel(SimpleNamespace(**arguments), **hooks)

    return _run(partial(FunctionAdapter, attention, _ARGUMENTS.split()), scenario)


def diagnosis_of(factory, scenario):
    return _first_diagnosis(_run(factory, scenario))


def diagnosis(scenario, **hooks):
    return _first_diagnosis(verdict_of(scenario, **hooks))


def said(scenario, **hooks):
    found = diagnosis(scenario, **hooks)
    return found and (found.kind, found.text)


def batch(*lengths, page_size=16, data=None, dtype="float16", pool_fields=(), **layer_fields):
    """One eager step of (q_len, kv_len) rows, whose pages follow on from page 1."""
    rows, used = [], 1
    for request, (q_len, kv_len) in enumerate(lengths):
        count = -(-kv_len // page_size)
        rows.append(building.row(request, q_len, kv_len, range(used, used + count)))
        used += count
    return building.scenario(
        building.eager(*rows),
        layers=[building.layer(**{"q_heads": 4, "head_dim": 64} | layer_fields)],
        pools=[building.pool(page_size, used + 3, **dict(pool_fields))],
        data=data or Data(),
        dtype=dtype,
    )


def masked(scenario, *masks):
    """Gives each row of the one step a mask, written as lines with spaces between them."""
    rows = zip(scenario.steps[0].rows, masks, strict=True)
    step = building.eager(*(replace(row, mask=tuple(mask.split())) for row, mask in rows))
    return replace(scenario, steps=(step,))


def without(*spans):
    """A `keys` hook that drops each (first, last) span."""

    def drop(keys, row):
        for first, last in spans:
            keys = keys[(keys < first) | (keys > last)]
        return keys

    return drop


def always(value):
    return lambda _, row: value
