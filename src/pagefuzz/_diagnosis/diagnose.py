"""Tries every guess on the worst row, and reports what those that fit have in common."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from pagefuzz._diagnosis import logits, masks, operands, precision, tables
from pagefuzz._diagnosis.key_errors import fits_any_weight, key_diagnosis
from pagefuzz._diagnosis.key_search import searched_keys
from pagefuzz._diagnosis.lse import miscomputed_lse, misplaced_lse
from pagefuzz._diagnosis.merges import wrong_merge
from pagefuzz._diagnosis.outputs import misplaced_output, zeros_or_nans
from pagefuzz._diagnosis.recorded import RecordedCall
from pagefuzz._diagnosis.row import LARGEST_ROW, FailedRow
from pagefuzz._diagnosis.scales import wrong_scales, wrong_token_scales
from pagefuzz._diagnosis.variant import Flags, Guess
from pagefuzz._diagnosis.wording import MASKED, MISSED
from pagefuzz._harness.recording import Recording
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario import Layer

Guesser = Callable[[FailedRow], Iterator[Guess]]
# The guessers that explained the last wrong call of a run.
Leads = set[Guesser]
# The kernel attended to other keys.
_OF_KEYS: tuple[Guesser, ...] = (
    masks.misapplied_mask,
    masks.misread_mask,
    masks.misread_selection,
    masks.lost_ranks,
    masks.wrong_options,
    masks.tile_edges,
    masks.finite_mask_values,
    searched_keys,
)
# It attended to the right keys, and computed something else.
_OF_OPERANDS: tuple[Guesser, ...] = (
    logits.wrong_options,
    logits.wrong_softmax,
    wrong_scales,
    wrong_token_scales,
    operands.wrong_kv_heads,
    operands.wrong_layouts,
    operands.wrong_rotations,
    masks.weighed_empty_ranks,
    operands.wrong_queries,
    precision.rounded_logits,
)
# Some guess would fit by chance if an LSE is only a little off, or the head size is tiny.
_LEAST_LSE_ERROR, _FEWEST_CHANNELS = 25.0, 8
_MOST_KEYS_FOR_A_SECOND_TRY = 4096


def diagnose(
    run: Recording,
    check: str,
    step: int,
    layer: Layer,
    by_head_ratio: Tensor,
    leads: Leads | None = None,
) -> Diagnosis | None:
    """`by_head_ratio` is `[tokens, q_heads]`, and above 1 where `check` failed."""
    call, ratios = RecordedCall(run, step, layer), by_head_ratio.cpu().numpy()
    leads = set() if leads is None else leads
    token, head = _worst_head(call, ratios)
    if call.kv_lens[call.row_of(token)] * call.slot_elements > LARGEST_ROW:
        return None
    # Wrong guesses overflow and divide by zero, and then fail to fit.
    with np.errstate(all="ignore"):
        row = FailedRow(call, token, head, ratios > 1)
        if 0 not in row.wrong:
            return None
        if check == "lse" and row.errors[:, :-1].max() <= 1:
            return _of_lse(row, leads)
        return _of_output(row, ratios > 1, leads)


def _worst_head(call: RecordedCall, ratios: np.ndarray) -> tuple[int, int]:
    """(token, head). NaN and zeros tell little, so its row's other wrong heads come first."""
    token, head = divmod(int(ratios.argmax()), ratios.shape[1])
    start, end = int(call.starts[call.row_of(token)]), int(call.ends[call.row_of(token)])
    out = call.out[start:end]
    with_values = ratios[start:end] * (out.isfinite().all(-1) & (out != 0).any(-1)).numpy()
    if with_values.max() <= 1:
        return token, head
    offset, head = divmod(int(with_values.argmax()), ratios.shape[1])
    return start + offset, head


def _of_lse(row: FailedRow, leads: Leads) -> Diagnosis | None:
    if (found := misplaced_lse(row)) or row.errors[0, -1] < _LEAST_LSE_ERROR:
        return found
    found, any_fit = _by_guessing(row, leads)
    return found if any_fit else miscomputed_lse(row)


def _of_output(row: FailedRow, failed: Flags, leads: Leads) -> Diagnosis | None:
    out, found = row.out[0], zeros_or_nans(row, failed)
    if found or not np.isfinite(out).all() or not out.any() or len(out) < _FEWEST_CHANNELS:
        return found
    found, any_fit = _by_guessing(row, leads)
    if any_fit or (found := wrong_merge(row)):
        return found
    if len(set(row.tokens[row.wrong])) > 1 and len(row.keys) <= _MOST_KEYS_FOR_A_SECOND_TRY:
        # Each query may have a wrong mask of its own.
        token, head = int(row.tokens[0]), int(row.heads[0])
        found, _ = _by_guessing(FailedRow(row.call, token, head, failed, one_token=True), leads)
    return found if found and found.kind in (MISSED, MASKED) else precision.rounded_sums(row)


def _by_guessing(row: FailedRow, leads: Leads) -> tuple[Diagnosis | None, bool]:
    """The diagnosis, and whether any guess fits.

    A defect often strikes every call of a run, and trying all guesses on each would take minutes.
    """
    if leads and (found := _best_guess(row, leads)[0]):
        return found, True
    leads.clear()
    row.renew_budget()
    found, any_fit = _best_guess(row, leads)
    if any_fit:
        return found, True
    found = misplaced_output(row)
    return found, found is not None


def _best_guess(row: FailedRow, leads: Leads) -> tuple[Diagnosis | None, bool]:
    """Asks only the `leads`, if there are any, and adds the guessers that fit to them."""

    def guesses(*guessers: Guesser) -> Iterator[Guess]:
        asked = (each for each in guessers if each in leads or not leads)
        return (guess._replace(guesser=each) for each in asked for guess in each(row))

    # Fetching other slots spends the row's budget, so the likelier guesses are made first.
    stale, off_by_one = list(guesses(tables.stale_metadata)), list(guesses(masks.off_by_one))
    of_keys = row.best_fitting(chain(off_by_one, stale, guesses(*_OF_KEYS)))
    lookups = list(guesses(tables.wrong_tables))
    of_keys = row.best_fitting(of_keys + lookups)
    row.renew_budget()
    others = row.best_fitting(guesses(*_OF_OPERANDS))
    leads.update(guess.guesser for guess in of_keys + others)
    if not of_keys and not others:
        others = row.best_fitting(tables.k_or_v_alone(row, stale + lookups))
    if not of_keys and not others:
        return None, False

    keys_fit, others_fit = (row.fit(each[0].variant) if each else 0 for each in (of_keys, others))
    if others_fit >= keys_fit:
        return _operand_diagnosis(row, others, also_keys=others_fit == keys_fit), True
    if all(fits_any_weight(row, guess.variant) for guess in of_keys):
        return None, False
    edges = [guess for guess in off_by_one if row.fit(guess.variant) == keys_fit]
    return key_diagnosis(row, of_keys, edges), True


def _operand_diagnosis(row: FailedRow, guesses: list[Guess], also_keys: bool) -> Diagnosis | None:
    if guesses[0].kind in ("option_ignored", "equal_weights"):
        # A sink or a cap that makes no difference is also what any huge scale would give,
        # and equal weights are what any tiny one would.
        guesses = [guess for guess in guesses if guess.text]
    kinds, (variant, kind, text, min_bits, _) = {guess.kind for guess in guesses}, guesses[0]
    # Wrong strides land on foreign slots, so those two do not contradict each other.
    if len(kinds) > 1 or (also_keys and kind != "wrong_layout") or not text:
        return None
    if (min_bits and row.bits(variant) < min_bits) or not row.fits_all_channels(variant):
        return None
    return row.diagnosis(kind, text)
