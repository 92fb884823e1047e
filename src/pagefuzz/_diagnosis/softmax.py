"""Guesses that the right keys were read, but went through the softmax wrongly."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.masks import units
from pagefuzz._diagnosis.reading import Guess
from pagefuzz._verdict import Diagnosis

_LOG2_E = math.log2(math.e)
# A guess that changes one number must leave no more than this share of the error.
_LEFT_OVER = 0.1


def wrong_caps(evidence: Evidence) -> Iterator[Guess]:
    cap, truth = evidence.layer.softcap, evidence.truth
    if not cap:
        return
    readings = {"ignored the soft cap": replace(truth, softcap=None)}
    for other in evidence.call.inputs.layers:
        if other.softcap and other.softcap != cap:
            text = f"used layer {other.id}'s soft cap, {other.softcap:g}"
            readings[text] = replace(truth, softcap=other.softcap)
    yield from (Guess(reading, "option_ignored", text) for text, reading in readings.items())
    for text, reading in (
        ("applied the soft cap before the scale", replace(truth, softcap=cap * truth.scale)),
        (
            "did not multiply by the soft cap after the tanh",
            replace(truth, scale=truth.scale / cap, softcap=1.0),
        ),
    ):
        yield Guess(reading, "wrong_scale", text)


def wrong_sinks(evidence: Evidence) -> Iterator[Guess]:
    layer, truth, heads = evidence.layer, evidence.truth, evidence.heads
    if not layer.sinks:
        return
    sinks = np.array(layer.sinks)
    mappings = (heads // layer.group, heads % layer.group, 0 * heads)
    others = {f"used the sink of head {each[0]}": sinks[each] for each in mappings}
    others["multiplied its sink by the scale"] = truth.sinks * truth.scale
    others["ignored its sink"] = truth.sinks - np.inf
    readings = {text: replace(truth, sinks=each) for text, each in others.items()}
    fits = {text: evidence.fit(reading) for text, reading in readings.items()}
    texts = [text for text, fit in fits.items() if fit == max(fits.values())]
    # A light sink is as good as none.
    text = texts[0] if len(texts) == 1 else "ignored its sink, or used a lighter one"
    if len(texts) == 1 or "ignored its sink" in texts:
        yield Guess(readings[texts[-1]], "option_ignored", text)
    # As when each split adds it. Without this rival, its weight would pass for keys of zeros.
    doubled = replace(truth, sinks=truth.sinks + math.log(2))
    yield Guess(doubled, "counted_twice", "counted its sink twice")


def equal_weights(evidence: Evidence) -> Iterator[Guess]:
    """As when every logit is clamped to one value, or the query is lost."""
    if evidence.visible[0].sum() > 1:
        reading = replace(evidence.truth, scale=0.0, slopes=0 * evidence.truth.slopes)
        yield Guess(reading, "equal_weights", "gave all its keys the same weight")


def zero_filled_keys(evidence: Evidence) -> Iterator[Guess]:
    """A load that is masked gives zeros, whose logit is 0 unless that is masked too."""
    truth, error = evidence.truth, np.linalg.norm(evidence.errors[0])
    for extra in sorted({-evidence.kv_len % unit for unit in (16, *units(evidence))} - {0}):
        reading = replace(truth, sinks=np.logaddexp(truth.sinks, math.log(extra)))
        if np.linalg.norm(evidence.misfit(reading, 0)) <= _LEFT_OVER * error:
            keys = f"{extra} key{'s' * (extra > 1)}"
            text = f"gave weight to {keys} of zeros, as if it did not mask its last tile's logits"
            yield Guess(reading, "saw_masked_keys", text)


def unfinished_lse(evidence: Evidence) -> Diagnosis | None:
    """An LSE is the largest logit plus the log of a sum, and either half can go wrong."""
    assert evidence.lse is not None
    truth, actual = evidence.truth, evidence.lse[evidence.wrong]
    answers = [evidence.answer(truth, probe) for probe in evidence.wrong]
    exact, bound = (np.array([each[-1] for each in half]) for half in zip(*answers, strict=True))
    peak = np.array([truth.terms(probe, evidence.channels)[0].max() for probe in evidence.wrong])
    rest = exact - peak
    guesses = {
        "lacks the largest logit, which was subtracted before the sum": rest,
        "is only the largest logit": peak,
        "adds the sum to the largest logit without taking its log": peak + np.exp(rest),
        "has its largest logit in base 2": peak * _LOG2_E + rest,
        "has the log of its sum in base 2": peak + rest * _LOG2_E,
        "has its largest logit unscaled": peak / truth.scale + rest,
        "has the wrong sign": -exact,
    }
    fitting = [text for text, lse in guesses.items() if (np.abs(lse - actual) <= bound).all()]
    # Zeros may never have been written.
    if len(fitting) != 1 or not actual.any():
        return None
    return Diagnosis(kind="wrong_lse", text=f"the LSE of {evidence.subject} {fitting[0]}")
