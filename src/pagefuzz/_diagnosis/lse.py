"""A wrong LSE beside a right output."""

import math

import numpy as np

from pagefuzz._diagnosis.row import FailedRow
from pagefuzz._diagnosis.variant import Floats, as_floats
from pagefuzz._verdict import Diagnosis


def _wrong_samples(row: FailedRow) -> tuple[Floats, Floats, Floats]:
    """Their LSEs as returned, as they should be, and the bounds."""
    assert row.lse is not None
    exact, bound = np.array([row.answer(row.correct, each) for each in row.wrong])[..., -1].T
    return row.lse[row.wrong], exact, bound


def misplaced_lse(row: FailedRow) -> Diagnosis | None:
    """It is right, but in another base or for another token or head."""
    call, (actual, exact, bound) = row.call, _wrong_samples(row)
    if (np.abs(actual * math.log(2) - exact) <= bound).all():
        return Diagnosis(kind="lse_base_2", text="the LSE is in base 2")
    if np.isinf(actual).all() and not (call.q_lens * call.kv_lens).all():
        return row.diagnosis("misplaced_lse", f"has the LSE of an empty row, {actual[0]}")
    if call.lse is None or (reference := call.reference()) is None:
        return None
    lse, bound = as_floats(reference.lse), as_floats(reference.lse_bound)
    judged, transposed = ~np.isnan(lse), call.lse.reshape(lse.shape[::-1]).T
    if min(lse.shape) > 1 and (np.abs(transposed - lse) <= bound)[judged].all():
        text = "the LSE is laid out as [q_heads, tokens], not [tokens, q_heads]"
        return Diagnosis(kind="misplaced_lse", text=text)
    # One number matches by chance among many, unless it does so as closely as float32 allows.
    if judged.sum() > 16:
        bound = bound / 64
    sources = [np.argwhere(np.abs(lse - value) <= bound) for value in actual]
    chance = (np.abs(lse - actual[0]) <= 100 * bound).sum() / 100
    if not all(map(len, sources)) or chance ** len(np.unique(actual)) > 0.05:
        return None
    whose = call.name(*sources[0][0].tolist()) if len(sources[0]) == 1 else "another query"
    return row.diagnosis("misplaced_lse", f"has the LSE of {whose}")


def miscomputed_lse(row: FailedRow) -> Diagnosis | None:
    """An LSE is the largest logit plus the log of a sum, and either half can go wrong."""
    actual, exact, bound = _wrong_samples(row)
    rest = -np.log([row.correct.softmax(each, row.channels).weights.max() for each in row.wrong])
    peak = exact - rest
    guesses = {
        "lacks the largest logit, which was subtracted before the sum": rest,
        "is only the largest logit": peak,
        "adds the sum to the largest logit without taking its log": peak + np.exp(rest),
        "has its largest logit in base 2": peak / math.log(2) + rest,
        "has the log of its sum in base 2": peak + rest / math.log(2),
        "has its largest logit unscaled": peak / row.layer.scale + rest,
        "has the wrong sign": -exact,
    }
    fitting = [text for text, lse in guesses.items() if (np.abs(lse - actual) <= bound).all()]
    # An LSE of zeros may simply never have been written.
    if len(fitting) != 1 or not actual.any():
        return None
    return Diagnosis(kind="wrong_lse", text=f"the LSE of {row.subject} {fitting[0]}")
