"""Answers that are right, but for another token or head, or in another base."""

import math

import numpy as np

from pagefuzz._diagnosis.call import Call, Floats, as_floats
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._harness.answers import call_at
from pagefuzz._verdict import Diagnosis
from pagefuzz.oracle import Reference

_LARGEST_CALL = 2**25
_LARGEST_HISTORY = 2**23
_MOST_LSES_FOR_ONE_MATCH = 16


def _right_answers(call: Call) -> Reference | None:
    """For the whole call, if they are cheap enough to compute again."""
    layer = call.layer
    keys = np.minimum(call.kv_lens, (layer.window or call.kv_lens) + call.q_lens)
    cost = (keys * (call.q_lens * layer.q_heads * 16 + call.slot_elements)).sum()
    held = sum(
        len(call.inputs.timelines[each.pool].slots) * each.kv_heads * each.head_dim
        for each in call.inputs.layers
    )
    if cost > _LARGEST_CALL or held > _LARGEST_HISTORY:
        return None
    return call_at(call.inputs, call.step, layer).answer(call.recording.supports, literal=False)


def misplaced_output(evidence: Evidence) -> Diagnosis | None:
    """Every wrong head holds the right answer of another."""
    exact = _right_answers(evidence.call)
    if exact is None:
        return None
    out, bound = as_floats(exact.out), as_floats(exact.out_bound)
    sources = []
    for probe in evidence.wrong:
        near = np.abs(out[..., 0] - evidence.out[probe, 0]) <= bound[..., 0]
        cells = np.argwhere(near)
        misfits = (np.abs(out[near] - evidence.out[probe]) / bound[near])[:, evidence.channels]
        whole = (np.abs(out[near] - evidence.out[probe]) <= bound[near]).all(1)
        matches = [
            (int(token), int(head))
            for (token, head), misfit in zip(cells[whole], misfits[whole], strict=True)
            if evidence.is_close(misfit, probe)
        ]
        if not matches:
            return None
        sources.append(matches)
    whose = evidence.call.name(*sources[0][0]) if len(sources[0]) == 1 else "another query"
    return Diagnosis(kind="wrong_query", text=f"{evidence.subject} returned the answer for {whose}")


def wrong_lse(evidence: Evidence) -> Diagnosis | None:
    """For a row whose output is right."""
    actual, wrong = evidence.lse, evidence.wrong
    if actual is None:
        return None
    answers = [evidence.answer(evidence.truth, probe) for probe in wrong]
    exact, bound = (np.array([each[-1] for each in half]) for half in zip(*answers, strict=True))
    if (np.abs(actual[wrong] * math.log(2) - exact) <= bound).all():
        return Diagnosis(kind="lse_base_2", text="the LSE is in base 2")
    call = evidence.call
    if np.isinf(actual[wrong]).all() and not (call.q_lens * call.kv_lens).all():
        text = f"{evidence.subject} has the LSE of an empty row, {actual[0]}"
        return Diagnosis(kind="misplaced_lse", text=text)
    return _misplaced_lse(evidence, actual[wrong])


def _misplaced_lse(evidence: Evidence, actual: Floats) -> Diagnosis | None:
    call, exact = evidence.call, _right_answers(evidence.call)
    if exact is None or call.lse is None:
        return None
    lse, bound = as_floats(exact.lse), as_floats(exact.lse_bound)
    judged = ~np.isnan(lse)
    as_given = call.lse.reshape(lse.shape[::-1]).T
    if min(lse.shape) > 1 and (np.abs(as_given - lse) <= bound)[judged].all():
        text = "the LSE is laid out as [q_heads, tokens], not [tokens, q_heads]"
        return Diagnosis(kind="misplaced_lse", text=text)
    # One number matches by chance among many, unless it does so as closely as float32 allows.
    if judged.sum() > _MOST_LSES_FOR_ONE_MATCH:
        bound = bound / 64
    sources = [np.argwhere(np.abs(lse - value) <= bound) for value in actual]
    chance = (np.abs(lse - actual[0]) <= 100 * bound).sum() / 100
    if not all(map(len, sources)) or chance ** len(np.unique(actual)) > 0.05:
        return None
    whose = call.name(*sources[0][0].tolist()) if len(sources[0]) == 1 else "another query"
    return Diagnosis(kind="misplaced_lse", text=f"{evidence.subject} has the LSE of {whose}")
