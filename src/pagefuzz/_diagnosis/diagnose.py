"""Tries every guess on the worst row, and reports what those that fit have in common."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from pagefuzz._diagnosis import masks, operands, softmax, tables
from pagefuzz._diagnosis.alibi import wrong_biases
from pagefuzz._diagnosis.blanks import blank
from pagefuzz._diagnosis.call import Call, Flags
from pagefuzz._diagnosis.evidence import LARGEST_ROW, Evidence, Fit
from pagefuzz._diagnosis.fp8 import wrong_cache_scales, wrong_cache_types
from pagefuzz._diagnosis.given_masks import wrong_masks
from pagefuzz._diagnosis.keysets import MASKED, MISSED, agreed, may_be_any_weight
from pagefuzz._diagnosis.merges import wrong_merge
from pagefuzz._diagnosis.misplaced import misplaced_output, wrong_lse
from pagefuzz._diagnosis.reading import Guess
from pagefuzz._diagnosis.scales import wrong_scales
from pagefuzz._diagnosis.scans import Scans, pool_sample
from pagefuzz._diagnosis.sparse import sparse_keys
from pagefuzz._harness.recording import Recording
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario import Layer

# An LSE is one number, which some guess or other matches if it is only a little off.
_TELLING_LSE_ERROR = 25.0
# The same goes for a very short vector.
_FEWEST_CHANNELS = 8
_SECOND_TRY_KEYS = 4096


def diagnose(
    recording: Recording, check: str, step: int, layer: Layer, by_head_ratio: Tensor
) -> Diagnosis | None:
    """`by_head_ratio` is `[tokens, q_heads]`, and above 1 where `check` failed."""
    call, ratios = Call(recording, step, layer), by_head_ratio.cpu().numpy()
    token, head = _clearest(call, ratios)
    if call.kv_lens[call.row_of(token)] * call.slot_elements > LARGEST_ROW:
        return None
    # Wrong guesses overflow and divide by zero, and then fail to fit.
    with np.errstate(all="ignore"):
        evidence = Evidence(call, token, head, ratios > 1)
        if 0 not in evidence.wrong:
            return None
        if check == "lse" and evidence.errors[:, :-1].max() <= 1:
            return _of_lse(evidence)
        return _of_output(evidence, ratios > 1)


def _clearest(call: Call, ratios: np.ndarray) -> tuple[int, int]:
    """The worst head; or, if it is NaN or zeros, the worst of its row that holds a value."""
    token, head = map(int, np.unravel_index(ratios.argmax(), ratios.shape))
    row = call.row_of(token)
    start, end = int(call.starts[row]), int(call.ends[row])
    out = call.out[start:end]
    telling = ratios[start:end] * (out.isfinite().all(-1) & (out != 0).any(-1)).numpy()
    if telling.max() > 1:
        offset, head = map(int, np.unravel_index(telling.argmax(), telling.shape))
        token = start + offset
    return token, head


def _of_lse(evidence: Evidence) -> Diagnosis | None:
    if found := wrong_lse(evidence):
        return found
    if evidence.errors[0, -1] < _TELLING_LSE_ERROR:
        return None
    found, any_fit = _by_readings(evidence)
    return found if any_fit else softmax.unfinished_lse(evidence)


def _of_output(evidence: Evidence, failed: Flags) -> Diagnosis | None:
    out = evidence.out[0]
    if (found := blank(evidence, failed)) or not np.isfinite(out).all() or not out.any():
        return found
    if len(out) < _FEWEST_CHANNELS:
        return None
    found, any_fit = _by_readings(evidence)
    if any_fit or (found := wrong_merge(evidence)):
        return found
    if len(set(evidence.tokens[evidence.wrong])) == 1 or len(evidence.span) > _SECOND_TRY_KEYS:
        return None
    # Each query may have a wrong mask of its own.
    token, head = int(evidence.tokens[0]), int(evidence.heads[0])
    found = _by_readings(Evidence(evidence.call, token, head, failed, one_token=True))[0]
    return found if found and found.kind in (MISSED, MASKED) else None


def _by_readings(evidence: Evidence) -> tuple[Diagnosis | None, bool]:
    """The diagnosis, and whether any guess fits."""
    stale = list(tables.stale_metadata(evidence))
    slips = evidence.fitting(masks.slipped_edges(evidence))
    on_keys = slips + evidence.fitting(chain(stale, _key_guesses(evidence)))
    lookups = list(tables.wrong_tables(evidence))
    on_keys += evidence.fitting(lookups)
    evidence.renew_budget()
    on_operands = evidence.fitting(_operand_guesses(evidence))
    if not on_keys and not on_operands:
        halves = (tables.one_half(evidence, guess) for guess in stale + lookups)
        on_operands = evidence.fitting(chain.from_iterable(halves))
    if not on_keys and not on_operands:
        found = misplaced_output(evidence) if evidence.errors[0, :-1].max() > 1 else None
        return found, found is not None

    widest = max(fit for fit, _ in on_keys + on_operands)

    def kept(fits: list[tuple[Fit, Guess]]) -> list[Guess]:
        return [guess for fit, guess in fits if fit == widest]

    if kept(on_operands):
        return _of_operands(evidence, kept(on_operands), kept(on_keys)), True
    if all(may_be_any_weight(evidence, guess.reading) for guess in kept(on_keys)):
        return None, False
    return agreed(evidence, kept(on_keys), kept(slips)), True


def _key_guesses(evidence: Evidence) -> Iterator[Guess]:
    yield from wrong_masks(evidence)
    yield from masks.named_masks(evidence)
    yield from masks.rounded_edges(evidence)
    yield from masks.unmasked_logits(evidence)
    scans, pool = Scans(evidence), pool_sample(evidence)
    yield from scans.guesses()
    yield from scans.foreign_pages(pool)
    yield from scans.foreign_slots(pool)
    yield from sparse_keys(evidence, pool)


def _operand_guesses(evidence: Evidence) -> Iterator[Guess]:
    yield from softmax.wrong_caps(evidence)
    yield from softmax.wrong_sinks(evidence)
    yield from wrong_biases(evidence)
    yield from softmax.equal_weights(evidence)
    yield from softmax.zero_filled_keys(evidence)
    # A wrong K scale is a wrong scale too, and the more exact account of it.
    of_cache = wrong_cache_scales(evidence)
    yield from wrong_scales(evidence, named_only=of_cache is not None)
    yield from filter(None, [of_cache])
    yield from wrong_cache_types(evidence)
    yield from operands.wrong_kv_heads(evidence)
    yield from operands.wrong_layouts(evidence)
    yield from operands.wrong_queries(evidence)


def _of_operands(evidence: Evidence, guesses: list[Guess], rivals: list[Guess]) -> Diagnosis | None:
    if guesses[0].kind in ("option_ignored", "equal_weights"):
        # A sink or a cap that makes no difference is also what any huge scale would give,
        # and equal weights are what any tiny one would.
        guesses = [guess for guess in guesses if guess.text]
    kinds = {guess.kind for guess in guesses}
    guess = guesses[0]
    # Wrong strides land on foreign slots, so there the two accounts are one.
    if len(kinds) > 1 or (rivals and kinds != {"wrong_layout"}):
        return None
    if not guess.text or (guess.bits and evidence.bits(guess.reading) < guess.bits):
        return None
    if not evidence.confirms(guess.reading):
        return None
    return Diagnosis(kind=guess.kind, text=f"{evidence.subject} {guess.text}")
