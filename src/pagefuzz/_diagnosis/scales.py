"""Fits the scale that the logits were given."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pagefuzz._diagnosis.evidence import MANY_BITS, Evidence
from pagefuzz._diagnosis.reading import Guess

_SCALE_OCTAVES = 9
_ZOOMS = 10
_SAME_SCALE = 0.004
# A scale counts as measured if one that is this much off does not fit.
MARGIN = 1.1


def wrong_scales(evidence: Evidence, named_only: bool) -> Iterator[Guess]:
    """A guess with no text is a rival to others, but too vague to be reported itself."""
    truth = evidence.truth
    if not np.isfinite(evidence.out[0]).all():
        return
    scale = fitted_scale(evidence)
    reading = replace(truth, scale=scale)
    if not evidence.reproduces(reading, 0):
        return
    margins = (replace(truth, scale=scale * MARGIN**side) for side in (-1, 1))
    named = [(s, name) for s, name in _named_scales(evidence) if abs(s / scale - 1) < _SAME_SCALE]
    if named_only and not named:
        return
    if any(evidence.fit(each) for each in margins):
        yield Guess(reading, "wrong_scale")
    elif named:
        text = f"used a scale of {named[0][0]:.4g}{named[0][1]}, not {truth.scale:.4g}"
        yield Guess(replace(truth, scale=named[0][0]), "wrong_scale", text)
    elif evidence.bits(reading, fitted=1) >= MANY_BITS:
        digits = 3 if abs(scale / truth.scale - 1) > 0.02 else 5
        text = f"used a scale of about {scale:.{digits}g}, not {truth.scale:.{digits + 1}g}"
        yield Guess(reading, "wrong_scale", text)


def _named_scales(evidence: Evidence) -> Iterator[tuple[float, str]]:
    layer = evidence.layer
    dims = (layer.head_dim, layer.value_dim, 2 ** (layer.head_dim - 1).bit_length())
    for dim in dims:
        yield dim**-0.5, f" (1/√{dim})"
    for other in evidence.call.inputs.layers:
        yield other.scale, f" (layer {other.id}'s)"
    yield 1.0, ""
    yield layer.scale**2, " (the scale applied twice)"
    yield layer.scale * math.log2(math.e), " (the scale times log2(e))"
    yield layer.scale * math.log(2), " (the scale times ln 2)"


def fitted_scale(evidence: Evidence) -> float:
    truth = evidence.truth
    probes = evidence.wrong[: 3 if len(evidence.span) < 2**12 else 1]
    plain = replace(truth, scale=1.0, softcap=None, slopes=0 * truth.slopes)
    terms = [plain.terms(probe, evidence.channels) for probe in probes]
    biases = [replace(truth, scale=0.0).terms(probe, evidence.channels)[0] for probe in probes]

    def distance(octave: float) -> float:
        total = 0.0
        for probe, (dots, _, _, values), bias in zip(probes, terms, biases, strict=True):
            logits = dots * truth.scale * 2**octave
            if truth.softcap:
                logits = truth.softcap * np.tanh(logits / truth.softcap)
            logits = logits + bias
            weights = np.exp(logits - logits.max())
            mass = weights.sum() + np.exp(truth.sinks[probe] - logits.max())
            out = evidence.out[probe, evidence.channels]
            total += np.square(weights @ values / mass - out).sum() / np.square(out).sum()
            if evidence.lse is not None:
                lse = logits.max() + np.log(mass)
                total += (lse - evidence.lse[probe]) ** 2
        return float(np.nan_to_num(total, nan=np.inf))

    return float(truth.scale * 2 ** zoomed(distance, _SCALE_OCTAVES))


def zoomed(distance: Callable[[float], float], reach: float) -> float:
    """The point from `-reach` to `reach` with the least distance, found on ever finer grids."""
    points = np.linspace(-reach, reach, 37)
    for _ in range(_ZOOMS):
        nearest, gap = min(points, key=distance), points[1] - points[0]
        points = np.linspace(nearest - gap, nearest + gap, 9)
    return float(nearest)
