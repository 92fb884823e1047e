"""Guesses that the logits were given the wrong ALiBi bias."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pagefuzz._diagnosis.evidence import MANY_BITS, SOME_BITS, Evidence
from pagefuzz._diagnosis.reading import Guess, Reading
from pagefuzz._diagnosis.scales import MARGIN, zoomed

# The fit runs over asinh(slope / _FINEST): even in octaves, for either sign.
_FINEST, _STEEPEST = 2.0**-16, 32.0


def wrong_biases(evidence: Evidence) -> Iterator[Guess]:
    """A guess with no text is a rival to others, but too vague to be reported itself."""
    if not evidence.layer.alibi or not np.isfinite(evidence.out[evidence.wrong]).all():
        return
    named = evidence.fitting(
        Guess(reading, "option_ignored", text, SOME_BITS) for text, reading in _named(evidence)
    )
    if named:
        widest = max(fit for fit, _ in named)
        yield _common_to([guess for fit, guess in named if fit == widest])
    elif fitted := _fitted(evidence):
        margins = (replace(fitted, slopes=fitted.slopes * MARGIN**side) for side in (-1, 1))
        is_vague = any(evidence.reproduces(each, 0) for each in margins)
        if is_vague or evidence.bits(fitted, fitted=len(evidence.wrong[:3])) < MANY_BITS:
            yield Guess(fitted)
        else:
            text = f"used an ALiBi slope of about {fitted.slopes[0]:.3g}"
            yield Guess(fitted, "option_ignored", f"{text}, not {evidence.truth.slopes[0]:.4g}")


def _named(evidence: Evidence) -> Iterator[tuple[str, Reading]]:
    layer, truth, heads = evidence.layer, evidence.truth, evidence.heads
    slopes = np.array(layer.alibi)
    yield "ignored its ALiBi slope", replace(truth, slopes=0 * truth.slopes)
    for each in (heads // layer.group, heads % layer.group, heads - heads % layer.group, 0 * heads):
        yield f"used the ALiBi slope of head {each[0]}", replace(truth, slopes=slopes[each])
    for other in evidence.call.inputs.layers:
        if other.alibi and len(other.alibi) > heads.max():
            reading = replace(truth, slopes=np.array(other.alibi)[heads])
            yield f"used layer {other.id}'s ALiBi slope", reading
    for text, factor in (
        ("gave its ALiBi slope the wrong sign", -1),
        ("multiplied its ALiBi slope by the scale", truth.scale),
        ("multiplied its ALiBi slope by ln 2", math.log(2)),
        ("multiplied its ALiBi slope by log2(e)", math.log2(math.e)),
    ):
        yield text, replace(truth, slopes=truth.slopes * factor)
    offsets = evidence.positions - (evidence.kv_len - evidence.q_len)
    text = "measured its ALiBi distances from position {}, not {}"
    for origins in (offsets, 0 * offsets + evidence.kv_len - 1):
        yield text.format(origins[0], evidence.positions[0]), replace(truth, origins=origins)


def _common_to(guesses: list[Guess]) -> Guess:
    """Seen from position 0, distances run backwards; and a gentle slope is as good as none."""
    first = guesses[0]
    if len({guess.text for guess in guesses}) == 1:
        return first
    if not first.reading.slopes.any():
        return first._replace(text="ignored its ALiBi slope, or used a gentler one")
    return first._replace(text="used the wrong ALiBi slope, or used the wrong distances")


def _fitted(evidence: Evidence) -> Reading | None:
    """With whatever slope suits each wrong probe."""
    reading = replace(evidence.truth, slopes=evidence.truth.slopes.copy())
    for probe in evidence.wrong:
        reading.slopes[probe] = _fitted_slope(evidence, probe)
        if not evidence.reproduces(reading, probe):
            return None
    return reading


def _fitted_slope(evidence: Evidence, probe: int) -> float:
    unbiased = replace(evidence.truth, slopes=0 * evidence.truth.slopes)
    logits, _, _, values = unbiased.terms(probe, evidence.channels)
    distances = np.abs(np.flatnonzero(evidence.visible[probe]) - evidence.positions[probe])

    def error(point: float) -> float:
        biased = logits - _FINEST * math.sinh(point) * distances
        weights = np.exp(biased - biased.max())
        out = weights @ values / weights.sum()
        return float(np.square(out - evidence.out[probe, evidence.channels]).sum())

    return _FINEST * math.sinh(zoomed(error, math.asinh(_STEEPEST / _FINEST)))
