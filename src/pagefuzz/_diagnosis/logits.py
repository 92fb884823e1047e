"""Guesses that the right keys were read, but an option of the logits was applied wrongly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pagefuzz._diagnosis.row import MANY_BITS, SOME_BITS, FailedRow
from pagefuzz._diagnosis.scales import MARGIN, least_squares
from pagefuzz._diagnosis.variant import Guess, Variant
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import OPTIONS, Feature

# Slopes are fitted as asinh(slope / _FINEST_SLOPE): evenly in octaves, and of either sign.
_FINEST_SLOPE, _STEEPEST_SLOPE = 2.0**-16, 32.0


def other_values(row: FailedRow, option: Feature) -> Iterator[tuple[Any, Layer | None]]:
    """Off, then each other layer's value, with that layer."""
    own = getattr(row.layer, option.field)
    if own is not False and option.is_on(row.layer):
        yield option.off, None
    for other in row.other_layers():
        if (value := getattr(other, option.field)) and value != own and option.is_on(other):
            yield value, other


def wrong_options(row: FailedRow) -> Iterator[Guess]:
    for option in OPTIONS:
        if option.per_head:
            yield from _wrong_per_head(row, option) if option.is_on(row.layer) else ()
            continue
        for value, other in other_values(row, option):
            text = f"ignored the {option.noun}"
            if other:
                text = f"used layer {other.id}'s {option.noun}, {value:g}"
            yield Guess(row.correct.with_layer(**{option.field: value}), "option_ignored", text)


def _wrong_per_head(row: FailedRow, option: Feature) -> Iterator[Guess]:
    """At most one guess, which says what all those that fit have in common."""
    noun, is_bias = option.noun, option.field == "alibi"
    named = [
        (row.correct.with_layer(**{option.field: values}), text)
        for values, text in _other_head_values(row, option)
    ]
    for positions in (row.offsets, 0 * row.offsets + row.kv_len - 1) if is_bias else ():
        text = f"measured its ALiBi distances from position {positions[0]}, not {row.positions[0]}"
        named.append((replace(row.correct, positions=positions), text))
    fits = row.best_fitting(
        Guess(variant, "option_ignored", text, SOME_BITS * is_bias) for variant, text in named
    )
    if not fits:
        yield from _fitted_slopes(row) if is_bias else ()
    elif len({guess.text for guess in fits}) == 1:
        yield fits[0]
    elif not option.is_on(fits[0].variant.layer):
        yield fits[0]._replace(text=f"ignored its {noun}, or used a lighter one")
    else:
        # Seen from position 0, distances run backwards, as with a slope of the wrong sign.
        text = f"used the wrong {noun}{', or used the wrong distances' * is_bias}"
        yield fits[0]._replace(text=text)


def _other_head_values(row: FailedRow, option: Feature) -> Iterator[tuple[Any, str]]:
    layer, noun = row.layer, option.noun
    for values, other in other_values(row, option):
        if other is None:
            yield values, f"ignored its {noun}"
        elif len(values) > row.heads.max():
            yield values, f"used layer {other.id}'s {noun}"
    own, heads = np.array(getattr(layer, option.field)), np.arange(layer.q_heads)
    for each in (heads // layer.group, heads % layer.group, heads - heads % layer.group, 0 * heads):
        yield tuple(own[each]), f"used the {noun} of head {each[row.heads[0]]}"
    if option.limits and option.limits[0] >= 0:
        yield tuple(-own), f"gave its {noun} the wrong sign"
    factors = {"the scale": layer.scale, "ln 2": math.log(2), "log2(e)": math.log2(math.e)}
    for name, factor in factors.items():
        yield tuple(own * factor), f"multiplied its {noun} by {name}"


def _fitted_slopes(row: FailedRow) -> Iterator[Guess]:
    """Fits a slope to each wrong head by least squares."""
    if not np.isfinite(row.out[row.wrong]).all():
        return

    def all_heads(point: float) -> Variant:
        slope = _FINEST_SLOPE * math.sinh(point)
        return row.correct.with_layer(alibi=(slope,) * row.layer.q_heads)

    due, reach = np.array(row.layer.alibi), math.asinh(_STEEPEST_SLOPE / _FINEST_SLOPE)
    slopes = due.copy()
    for head in dict.fromkeys(row.heads[row.wrong]):
        samples = [sample for sample in row.wrong if row.heads[sample] == head]
        point = least_squares(row, all_heads, reach, samples)
        if not row.reproduces(all_heads(point), samples[0]):
            return
        slopes[head] = _FINEST_SLOPE * math.sinh(point)
    fitted, *near = (row.correct.with_layer(alibi=tuple(slopes * MARGIN**n)) for n in (0, -1, 1))
    is_vague = any(row.reproduces(each, 0) for each in near)
    if is_vague or row.bits(fitted, free_parameters=len(row.wrong[:3])) < MANY_BITS:
        yield Guess(fitted)
    else:
        head = row.heads[0]
        text = f"used an ALiBi slope of about {slopes[head]:.3g}, not {due[head]:.4g}"
        yield Guess(fitted, "option_ignored", text)


def wrong_softmax(row: FailedRow) -> Iterator[Guess]:
    layer, with_layer = row.layer, row.correct.with_layer
    if cap := layer.softcap:
        text = "applied the soft cap before the scale"
        yield Guess(with_layer(softcap=cap * layer.scale), "wrong_scale", text)
        text = "did not multiply by the soft cap after the tanh"
        yield Guess(with_layer(scale=layer.scale / cap, softcap=1.0), "wrong_scale", text)
    sinks = np.array(layer.sinks or [-np.inf] * layer.q_heads)
    if layer.sinks:  # As when each split adds it.
        doubled = with_layer(sinks=tuple(sinks + math.log(2)))
        yield Guess(doubled, "counted_twice", "counted its sink twice")
    if row.visible[0].sum() > 1:  # As when every logit is clamped, or the query is lost.
        flat = with_layer(scale=0.0, alibi=None)
        yield Guess(flat, "equal_weights", "gave all its keys the same weight")
    # A masked load gives keys and values of zero, which act as sinks with a logit of 0.
    for extra in sorted({-row.kv_len % tile for tile in (16, *row.tiles)} - {0}):
        padded = with_layer(sinks=tuple(np.logaddexp(sinks, math.log(extra))))
        # This changes only one number, so it must fit closely.
        if row.residual(padded) <= 0.1:
            keys = f"{extra} key{'s' * (extra > 1)}"
            text = f"gave weight to {keys} of zeros, as if it did not mask its last tile's logits"
            yield Guess(padded, "saw_masked_keys", text)
