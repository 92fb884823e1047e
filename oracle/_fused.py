# mypy: disable-error-code="untyped-decorator"
"""The batched oracle as one Triton kernel, for calls so small that launches are most of the cost.

Tests hold the two equal.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pagefuzz.oracle import _batched, _bound
from pagefuzz.oracle._bound import Reference, logit_rounding, rounding_units
from pagefuzz.oracle._call import Call
from pagefuzz.oracle._quantization import dequantized
from pagefuzz.scenario import Supports
from pagefuzz.scenario._features import features_of
from pagefuzz.scenario._geometry import ceil_div

# A layer with any other feature goes to the batched oracle, so a new one needs nothing here.
_FEATURES = {
    *("window", "chunk", "causal", "window_right", "softcap", "sinks", "alibi"),
    *("cache_dtype", "token_scales", "cp_size", "rotary", "latent", "shares_cache"),
}
# One program reads all of a query's keys in turn, and each block of values needs the logits anew.
_MOST_KEYS, _MOST_CACHED, _MOST_PRODUCTS = 2**13, 2**24, 2**31
_LINES, _KEYS, _CHANNELS, _VALUES = map(tl.constexpr, (16, 64, 32, 64))
_FLOAT32_ROUNDING = tl.constexpr(_bound.FLOAT32_ROUNDING)


def evaluate(call: Call, declared: Supports) -> Reference:
    layer, asked, (_, page_size, _, value_dim) = call.layer, call.queries, call.v_cache.shape
    if not _is_for_the_kernel(call):
        return _batched.evaluate(call, declared)
    # A line is one head of one query. A program takes consecutive lines of a row and KV head.
    lines = call.q_indptr * layer.group
    counts = -((lines[:-1] - lines[1:]) // _LINES.value)
    rows = np.arange(len(counts)).repeat(counts)
    starts = lines[rows] + (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * _LINES.value
    reals = _reals(call, declared)
    packed = np.concatenate([reals.view(np.int64), rows, starts, lines, *asked])

    q, mask = call.q.to(torch.float64, memory_format=torch.contiguous_format), call.mask
    k, v = dequantized(call.k_cache, call.k_scale), dequantized(call.v_cache, call.v_scale)
    answers = q.new_full((len(q), layer.q_heads, 2 * value_dim + 2), torch.nan)
    _attend[len(rows), layer.kv_heads, ceil_div(value_dim, _VALUES.value)](
        *(answers, q, k, v, call.page_table.contiguous()),
        torch.from_numpy(packed).to(q.device, non_blocking=True),
        q.view(torch.bool) if mask is None else mask,
        *(0 if mask is None else mask.shape[1], call.page_table.shape[1], page_size),
        *(len(lines), len(asked.token), layer.group, layer.head_dim, value_dim),
        num_stages=1,
        num_warps=8,
    )
    out, lse, out_bound, lse_bound = answers.split_with_sizes([value_dim, 1, value_dim, 1], -1)
    if declared.fp8_queries and layer.cache_dtype:
        # As in `bounded`, δ counts twice, and the constant once.
        lse_bound.mul_(2).sub_(float(reals[7]))
    return Reference(out, lse.squeeze(-1), out_bound, lse_bound.squeeze(-1))


def worst_ratios(actual: Tensor, exact: Tensor, bound: Tensor) -> Tensor:
    """As the batched one. `exact` and `bound` are of one `Reference`."""
    (tokens, heads, channels), actual = actual.shape, actual.contiguous()
    assert exact.stride() == bound.stride()
    ratios = exact.new_empty(tokens, heads)
    _worst_ratios[(ceil_div(tokens * heads, _LINES.value),)](
        ratios, actual, exact, bound, tokens * heads, heads, channels, *exact.stride()
    )
    return ratios


def _is_for_the_kernel(call: Call) -> bool:
    layer, asked = call.layer, call.queries
    keys = asked.last - asked.first + 1
    return (
        all(each.field in _FEATURES for each in features_of(layer))
        and layer.token_scales != "int4"
        and 0 < keys.max(initial=0) <= _MOST_KEYS
        and max(call.k_cache.numel(), call.v_cache.numel(), call.q.numel()) <= _MOST_CACHED
        and keys.sum() * layer.q_heads * (layer.head_dim + layer.value_dim) <= _MOST_PRODUCTS
    )


def _reals(call: Call, declared: Supports) -> np.ndarray:
    """The kernel's eight constants, and then each head's sink and slope."""
    layer, softcap = call.layer, call.layer.softcap or 0.0
    dtype, roundings, logit_error = _batched.arithmetic(layer, call.q.dtype, declared)
    unit, underflow = rounding_units(dtype)
    of_weights = roundings * unit
    return np.array(
        [
            *(layer.scale, softcap, logit_rounding(layer.head_dim, 1.0) + logit_error),
            *(declared.tanh_error * softcap, of_weights, underflow, max(1.0, float(call.v_scale))),
            _bound.lse_error(0.0) + unit * declared.rounded_sum,
            *(layer.sinks or [-math.inf] * layer.q_heads),
            *(layer.alibi or [0.0] * layer.q_heads),
        ]
    )


@triton.jit
def _real(numbers: tl.tensor) -> tl.tensor:
    return tl.load(numbers).to(tl.float64, bitcast=True)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def _products(
    q: tl.tensor, k: tl.tensor, head_dim: tl.tensor, with_magnitudes: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """q·k and |q|·|k|, from where each line's query and each key start."""
    products = tl.zeros((_LINES, _KEYS), tl.float64)
    magnitudes = tl.zeros((_LINES, _KEYS), tl.float64)
    for start in range(0, head_dim, _CHANNELS):
        channel = start + tl.arange(0, _CHANNELS)
        queries = tl.load(q[:, None] + channel[None, :], channel[None, :] < head_dim, 0)
        keys = tl.load(k[None, :] + channel[:, None], channel[:, None] < head_dim, 0)
        products = tl.dot(queries, keys, products, out_dtype=tl.float64)
        if with_magnitudes:
            magnitudes = tl.dot(tl.abs(queries), tl.abs(keys), magnitudes, out_dtype=tl.float64)
    return products, magnitudes


@triton.jit
def _logits(
    products: tl.tensor, key: tl.tensor, rules: tl.tuple, mask_width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From scale·q·k, with minus infinity for hidden keys. Also which keys are seen."""
    position, first, last, mask, softcap, slope = rules
    seen = (first[:, None] <= key[None, :]) & (key[None, :] <= last[:, None])
    if mask_width > 0:
        seen &= tl.load(mask[:, None] + key[None, :], seen, 0) != 0
    if softcap > 0:
        products = _tanh(products / softcap) * softcap
    products -= slope[:, None] * tl.abs(position[:, None] - key[None, :]).to(tl.float64)
    return tl.where(seen, products, -math.inf), seen


@triton.jit(do_not_specialize=range(15))
def _attend(
    answers: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    packed: tl.tensor,
    mask: tl.tensor,
    mask_width: tl.int32,
    table_width: tl.int32,
    page_size: tl.int32,
    row_ends: tl.int32,
    queries: tl.int32,
    group: tl.int32,
    head_dim: tl.int32,
    value_dim: tl.int32,
) -> None:
    programs, kv_head, kv_heads = tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    heads, scale, softcap = kv_heads * group, _real(packed), _real(packed + 1)
    plan = packed + 8 + 2 * heads
    row, start = tl.load(plan + tl.program_id(0)), tl.load(plan + programs + tl.program_id(0))
    # Spare lines and keys repeat the last, so memory that the row does not own is never read.
    line = tl.minimum(start + tl.arange(0, _LINES), tl.load(plan + 2 * programs + row + 1) - 1)
    query, head = plan + 2 * programs + row_ends + line // group, kv_head * group + line % group
    token, position, kv_len = tl.load(query), tl.load(query + queries), tl.load(query + 2 * queries)
    first, last = tl.load(query + 3 * queries), tl.load(query + 4 * queries)
    slope = _real(packed + 8 + heads + head)
    rules = position, first, last, mask + token * mask_width, softcap, slope
    first_key, last_key = tl.min(first).to(tl.int32), tl.max(last).to(tl.int32)
    q, table = q + (token * heads + head) * head_dim, table + row * table_width

    top, zeros = _real(packed + 8 + head), tl.zeros((_LINES,), tl.float64)
    total, count, largest, uncapped = zeros + (top > -math.inf), zeros, zeros, zeros
    for block in range(first_key, last_key + 1, _KEYS):
        key = block + tl.arange(0, _KEYS)
        held = tl.minimum(key, last_key)
        slot = tl.load(table + held // page_size) * page_size + held % page_size
        products, magnitudes = _products(
            q, k + (slot * kv_heads + kv_head) * head_dim, head_dim, True
        )
        logits, seen = _logits(products * scale, key, rules, mask_width)
        count += tl.sum(seen.to(tl.float64), 1)
        largest = tl.maximum(largest, tl.max(tl.where(seen, magnitudes * scale, 0), 1))
        uncapped = tl.maximum(uncapped, tl.max(tl.where(seen, tl.abs(products * scale), 0), 1))
        before, top = top, tl.maximum(top, tl.max(logits, 1))
        base = tl.where(top > -math.inf, top, 0)
        total = total * tl.exp(before - base) + tl.sum(tl.exp(logits - base[:, None]), 1)

    of_weights, underflow = _real(packed + 4), _real(packed + 5)
    channel = tl.program_id(2) * _VALUES + tl.arange(0, _VALUES)[None, :]
    out = tl.zeros((_LINES, _VALUES), tl.float64)
    bound, squares = out, out
    for block in range(first_key, last_key + 1, _KEYS):
        key = block + tl.arange(0, _KEYS)
        held = tl.minimum(key, last_key)
        slot = tl.load(table + held // page_size) * page_size + held % page_size
        vector = slot * kv_heads + kv_head
        products, _ = _products(q, k + vector * head_dim, head_dim, False)
        logits, _ = _logits(products * scale, key, rules, mask_width)
        weights = tl.exp(logits - top[:, None]) * (1 / total)[:, None]
        rounding = (of_weights + count * _FLOAT32_ROUNDING)[:, None] * weights
        rounding += 2 * tl.minimum(weights, underflow)
        values = tl.load(v + vector[:, None] * value_dim + channel, channel < value_dim, 0)
        out = tl.dot(weights, values, out, out_dtype=tl.float64)
        bound = tl.dot(rounding, tl.abs(values), bound, out_dtype=tl.float64)
        squares = tl.dot(weights, values * values, squares, out_dtype=tl.float64)

    lse = top + tl.log(total)
    delta = largest * _real(packed + 2) + 4 * _FLOAT32_ROUNDING * tl.abs(slope) * kv_len
    if softcap > 0:
        delta += _real(packed + 3) * _tanh(uncapped / softcap)
    growth = tl.exp(tl.minimum(delta, 600))
    spread = tl.maximum(squares + out * out * (2**-48 - 1), 0)
    bound += (growth - 1 / growth)[:, None] / 2 * tl.sqrt(spread)
    bound += 4 * underflow * _real(packed + 6)
    bound += 16 * _FLOAT32_ROUNDING * tl.abs(lse[:, None] * out)
    answers += (token * heads + head) * (2 * value_dim + 2)
    tl.store(answers[:, None] + channel, out, channel < value_dim)
    tl.store(answers[:, None] + value_dim + 1 + channel, bound, channel < value_dim)
    tl.store(answers + value_dim, lse)
    tl.store(answers + 2 * value_dim + 1, 2 * delta + _real(packed + 7))


@triton.jit(do_not_specialize=range(10))
def _worst_ratios(
    ratios: tl.tensor,
    actual: tl.tensor,
    exact: tl.tensor,
    bound: tl.tensor,
    lines: tl.int32,
    heads: tl.int32,
    channels: tl.int32,
    by_token: tl.int64,
    by_head: tl.int64,
    by_channel: tl.int64,
) -> None:
    line = tl.minimum(tl.program_id(0) * _LINES + tl.arange(0, _LINES), lines - 1).to(tl.int64)
    worst = tl.zeros((_LINES, _VALUES), tl.float64)
    for start in range(0, channels, _VALUES):
        channel = tl.minimum(start + tl.arange(0, _VALUES), channels - 1)[None, :]
        place = (line // heads * by_token + line % heads * by_head)[:, None] + channel * by_channel
        got = tl.load(actual + line[:, None] * channels + channel).to(tl.float64)
        ratio = tl.abs(got - tl.load(exact + place)) / tl.load(bound + place)
        worst = tl.maximum(worst, tl.where(ratio < math.inf, ratio, math.inf))
    tl.store(ratios + line, tl.max(worst, 1))
