"""Guesses that the logits, or the numbers in the cache, were given the wrong scale."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from pagefuzz._diagnosis.row import MANY_BITS, FailedRow
from pagefuzz._diagnosis.variant import Guess, Variant
from pagefuzz.scenario._geometry import cache_scales

# A fitted number is reported only if one that is off by this factor does not fit too.
MARGIN = 1.1
_OCTAVES, _SAME_SCALE = 9, 0.004
_CACHE_SCALES = ("k_scale", "v_scale")


def wrong_scales(row: FailedRow) -> Iterator[Guess]:
    # A wrong K scale is a wrong scale too, and says more about it.
    of_cache = _wrong_cache_scales(row)
    yield from filter(None, [_wrong_scale(row, named_only=of_cache is not None), of_cache])


def wrong_token_scales(row: FailedRow) -> Iterator[Guess]:
    """At most one guess, which says what all those that fit have in common."""
    if not row.layer.token_scales:
        return
    halves = row.kv.k.double(), row.kv.v.double()
    own = [half.abs().amax(-1, keepdim=True) for half in halves]
    largest = 127 if row.layer.token_scales == "int8" else 448
    first_of_page = torch.from_numpy(row.keys - row.keys % row.call.pool.page_size)
    sources: dict[str, list[Tensor]] = {
        "no scales": [torch.full_like(each, largest) for each in own],
        "the scales of KV head 0": [each[:, :1] for each in own],
        "the scales of each page's first slot": [each[first_of_page] for each in own],
        "the scales of position 0": [each[:1] for each in own],
        "the other half's scales": own[::-1],
    }
    guesses = []
    for (source, used), which in product(sources.items(), ("K", "V", "K and V")):
        k, v = (
            half * used[n] / own[n] if "KV"[n] in which else half for n, half in enumerate(halves)
        )
        text = f"used {source} for {which}"
        guesses.append(Guess(row.correct.holding(k, v), "wrong_scale", text))
    if fits := row.best_fitting(guesses):
        alike = {each.text.partition(" for ")[0] for each in fits}
        text = alike.pop() if len(alike) == 1 else "used the wrong token scales"
        yield fits[0] if len(fits) == 1 else fits[0]._replace(text=text)


def _wrong_scale(row: FailedRow, named_only: bool) -> Guess | None:
    fitted = fitted_scale(row)
    scale, due, with_layer = fitted.layer.scale, row.layer.scale, row.correct.with_layer
    named = [(s, name) for s, name in _named_scales(row) if abs(s / scale - 1) < _SAME_SCALE]
    if not row.reproduces(fitted, 0) or (named_only and not named):
        return None
    if any(row.fit(with_layer(scale=scale * MARGIN**side)) for side in (-1, 1)):
        return Guess(fitted, "wrong_scale")
    if named:
        text = f"used a scale of {named[0][0]:.4g}{named[0][1]}, not {due:.4g}"
        return Guess(with_layer(scale=named[0][0]), "wrong_scale", text)
    if row.bits(fitted, free_parameters=1) < MANY_BITS:
        return None
    digits = 3 if abs(scale / due - 1) > 0.02 else 5
    text = f"used a scale of about {scale:.{digits}g}, not {due:.{digits + 1}g}"
    return Guess(fitted, "wrong_scale", text)


def _named_scales(row: FailedRow) -> Iterator[tuple[float, str]]:
    layer = row.layer
    for dim in (layer.head_dim, layer.value_dim, 2 ** (layer.head_dim - 1).bit_length()):
        yield dim**-0.5, f" (1/√{dim})"
    for other in row.other_layers():
        yield other.scale, f" (layer {other.id}'s)"
    yield 1.0, ""
    yield layer.scale**2, " (the scale applied twice)"
    yield layer.scale * math.log2(math.e), " (the scale times log2(e))"
    yield layer.scale * math.log(2), " (the scale times ln 2)"


def fitted_scale(row: FailedRow) -> Variant:
    def scaled(octaves: float) -> Variant:
        return row.correct.with_layer(scale=row.layer.scale * 2**octaves)

    return scaled(least_squares(row, scaled, _OCTAVES, row.wrong))


def least_squares(
    row: FailedRow, variant_at: Callable[[float], Variant], reach: float, samples: list[int]
) -> float:
    """The point from `-reach` to `reach` whose variant is nearest, on ever finer grids."""

    @cache
    def distance(point: float) -> float:
        variant, total = variant_at(point), 0.0
        for sample in samples[: 3 if len(row.keys) < 2**12 else 1]:
            weights, values, lse = variant.softmax(sample, row.channels)
            out = row.out[sample, row.channels]
            total += np.square(weights @ values - out).sum() / np.square(out).sum()
            total += 0 if row.lse is None else (lse - row.lse[sample]) ** 2
        return math.inf if math.isnan(total) else total

    points = np.linspace(-reach, reach, 37)
    for _ in range(10):
        nearest, gap = min(points, key=distance), points[1] - points[0]
        points = np.linspace(nearest - gap, nearest + gap, 9)
    return float(nearest)


def _wrong_cache_scales(row: FailedRow) -> Guess | None:
    """Says only what every pair of scales that fits agrees on."""
    layer, due = row.layer, cache_scales(row.layer)

    def using(k_scale: float, v_scale: float) -> Variant:
        variant = row.correct.with_layer(scale=layer.scale * k_scale / due[0])
        return replace(variant, v_scale=v_scale / due[1])

    names = [_named_cache_scales(row, half) for half in range(2)]
    fits = {pair: row.fit(using(*pair)) for pair in product(*names) if pair != due}
    best = max(fits.values(), default=None)
    pairs = [pair for pair, fit in fits.items() if fit and fit == best]
    if not pairs:
        return None
    used = pairs[0]
    wrong = [h for h in range(2) if all(due[h] != used[h] == pair[h] for pair in pairs)]
    if any(row.fit(using(used[0] * MARGIN**side, used[1])) for side in (-1, 1)):
        wrong = [half for half in wrong if half]  # Nothing shows what the K scale was.
    if not wrong:
        return Guess(using(*used))
    fields = [_CACHE_SCALES[half] for half in wrong]
    own = " and ".join(f"its {field} of {getattr(layer, field):g}" for field in fields)
    if not layer.cache_dtype:
        return Guess(using(*used), "wrong_scale", f"applied {own} to a cache that is not quantized")
    if all(used[half] == 1 for half in wrong):
        return Guess(using(*used), "option_ignored", f"ignored {own}")
    text = ", and ".join(
        f"a {_CACHE_SCALES[h]} of {used[h]:g}{names[h][used[h]]}, not {due[h]:g}" for h in wrong
    )
    return Guess(using(*used), "wrong_scale", f"used {text}")


def _named_cache_scales(row: FailedRow, half: int) -> dict[float, str]:
    """A scale that has two sources is given no name."""
    layer, field, other_field = row.layer, _CACHE_SCALES[half], _CACHE_SCALES[1 - half]
    own = getattr(layer, field)
    sources = [(getattr(layer, other_field), f" (its {other_field})")]
    sources += [(own**2, " (applied twice)"), (1 / own, " (the inverse)")]
    owners = (other for other in row.other_layers() if other.shares_cache is None)
    sources += [(getattr(other, field), f" (layer {other.id}'s)") for other in owners]
    names = {own: "", 1.0: ""}
    for scale, name in sources if layer.cache_dtype else ():
        names[scale] = "" if scale in names else name
    return names
