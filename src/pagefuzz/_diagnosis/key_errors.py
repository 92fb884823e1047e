"""Which keys were missed, repeated or wrongly seen, by what all the guesses that fit agree on."""

from dataclasses import replace
from functools import reduce

import msgspec
import numpy as np

from pagefuzz._data.tokens import DECOY_PERIOD, Ints
from pagefuzz._diagnosis.row import SOME_BITS, FailedRow
from pagefuzz._diagnosis.variant import Guess, Variant
from pagefuzz._diagnosis.wording import FOREIGN, MASKED, MISSED, TWICE, KeyClaim, listed, sentence
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._types import EVICTED

_FEW = 3
# How many keys the bisection in `_needed` may compute again, in all.
_TRIM_KEYS = 2**19


def key_diagnosis(
    row: FailedRow, guesses: list[Guess], off_by_one: list[Guess]
) -> Diagnosis | None:
    """`guesses` all fit, and differ only in the slots they read. `off_by_one` are among them."""
    variants = {guess.variant.fingerprint(): guess.variant for guess in guesses}
    errors = {key: _errors(row, variant) for key, variant in variants.items()}
    fewest = min(errors, key=lambda key: sum(map(len, errors[key].values())))
    simplest = variants[fewest]
    if not row.fits_all_channels(simplest):
        return None
    claims = [
        claim
        for kind, items in errors[fewest].items()
        if (claim := _claim(row, simplest, kind, items, [each[kind] for each in errors.values()]))
    ]
    kinds = [claim.kind for claim in claims]
    if not claims or _is_chance(row, simplest, kinds, bool(off_by_one)):
        return None
    # One of its own slots that was read in place of another is a wrong page too.
    read_elsewhere = all(len(guess.variant.reads) > 1 for guess in guesses)
    is_swap = kinds == [TWICE, MISSED] or (kinds == [MASKED, MISSED] and read_elsewhere)
    kind = FOREIGN if is_swap else kinds[0]
    text = f"{row.subject} {sentence(row, claims, _most_repeats(simplest))}"
    if off_by_one and len(claims) == 1 and not len(claims[0].items) and kind != FOREIGN:
        edge = _errors(row, off_by_one[0].variant)[kind]
        text += f" ({listed('position', edge)} fits, but so do others)"

    def claims_no_more(guess: Guess) -> bool:
        own = errors[guess.variant.fingerprint()]
        return all(each in kinds for each in (FOREIGN, MASKED, TWICE) if len(own[each]))

    causes = [guess for guess in guesses if guess.text and claims_no_more(guess)]
    if cause := _cause(causes, bool(off_by_one)):
        is_alone = not off_by_one and all(other.kind == cause.kind for other in causes)
        kind = cause.kind if cause.kind and is_alone else kind
        text += f"; this is {'' if is_alone else 'also '}the answer for {cause.text}"
    return _located(row, Diagnosis(kind=kind, text=text), claims)


def fits_any_weight(row: FailedRow, variant: Variant) -> bool:
    """Whether it only repeats keys, so often that some count or other would fit any weight."""
    if len(variant.reads) > 1 or ((variant.reads[0].counts[0] > 0) != row.visible[0]).any():
        return False
    extra = _most_repeats(variant) - 1
    pads_a_tile = any(-row.kv_len % tile == extra for tile in row.tiles)
    return extra > 1 and not pads_a_tile and row.lse is None


def _slots_read(variant: Variant) -> Ints:
    return np.sort(np.concatenate([kv.slots.repeat(counts[0]) for kv, counts, _ in variant.reads]))


def _most_repeats(variant: Variant) -> int:
    return int(np.unique(_slots_read(variant), return_counts=True)[1].max(initial=0))


def _errors(row: FailedRow, variant: Variant) -> dict[str, Ints]:
    """What sample 0 read wrongly, by kind: slots for foreign reads, and positions otherwise."""
    held = row.call.held_pages(row.index)
    owned = np.flatnonzero(held[row.keys[: row.kv_len] // row.call.pool.page_size] != EVICTED)
    own_slots, slots = row.kv.slots[owned], _slots_read(variant)
    times = slots.searchsorted(own_slots, side="right") - slots.searchsorted(own_slots)
    due = row.visible[0, owned] > 0
    return {
        FOREIGN: np.unique(slots[~np.isin(slots, own_slots)]),
        MASKED: owned[~due & (times > 0)],
        TWICE: owned[due & (times > 1)],
        MISSED: owned[due & (times == 0)],
    }


def _claim(
    row: FailedRow, simplest: Variant, kind: str, items: Ints, of_each: list[Ints]
) -> KeyClaim | None:
    """`items` are the simplest variant's errors of this kind, and `of_each` every variant's."""
    if not all(map(len, of_each)):
        return None
    shown = reduce(np.intersect1d, of_each, _needed(row, simplest, kind, items))
    # Junk repeats in a large pool, so a slot far from the row's table could be any of its copies.
    pool = row.call.pool
    if kind == FOREIGN and pool.pages * pool.page_size > DECOY_PERIOD and len(shown) < _FEW:
        elsewhere = shown[~np.isin(shown, row.kv.slots)]
        shown = shown[:0] if (row.call.tokens_in(elsewhere) < 0).any() else shown
    # An error that leaves no trace in the output is not claimed.
    if not len(shown) and _fits_without(row, simplest, kind, items):
        return None
    is_all = len(shown) == len(items) == 1 or all(len(each) == len(shown) for each in of_each)
    return KeyClaim(kind, shown, is_all)


def _fits_without(row: FailedRow, variant: Variant, kind: str, items: Ints) -> bool:
    """Whether the heads of sample 0's token still fit when these errors are undone."""
    slots = items if kind == FOREIGN else row.kv.slots[items]
    reads = [
        read._replace(counts=np.where(np.isin(read.kv.slots, slots), 0, read.counts))
        for read in variant.reads
    ]
    if kind != FOREIGN:
        reads[0].counts[:, items] = row.visible[:, items]
    undone = replace(variant, reads=tuple(reads))
    samples = [sample for sample in row.wrong if row.tokens[sample] == row.tokens[0]]
    return all(row.error_ratios(undone, sample).max() <= 1 for sample in samples)


def _needed(row: FailedRow, variant: Variant, kind: str, items: Ints) -> Ints:
    """Leaves out keys too light to show whether the error reached them."""

    def spare(ordered: Ints) -> int:
        """How many from the front can be undone; no fewer than that, if it stops early."""
        low, high = 0, len(ordered)
        for _ in range(max(_FEW, _TRIM_KEYS // len(row.keys))):
            if low == high:
                break
            middle = (low + high + 1) // 2 if low else 1
            fits = _fits_without(row, variant, kind, ordered[:middle])
            low, high = (middle, high) if fits else (low, middle - 1)
        return high

    items = items[spare(items) : len(items) - spare(items[::-1])]
    if kind != FOREIGN and len(items) > 2:
        lightest_first = items[np.argsort(variant.logits(row.kv, 0)[items], kind="stable")]
        for count in range(1, min(_FEW + 1, len(items))):
            if _fits_without(row, variant, kind, lightest_first[:-count]):
                return np.sort(lightest_first[-count:])
    return items


def _is_chance(row: FailedRow, variant: Variant, kinds: list[str], is_off_by_one: bool) -> bool:
    if kinds == [TWICE]:
        # Any wrong weight near 2 fits within the bound, so it must fit far better than that.
        return row.residual(variant) > 0.02 and row.lse is None and len(row.wrong) < _FEW
    # If one of several keys took all the weight, any wrong logit could have given it that.
    several = kinds == [MISSED] and variant.reads[0].counts[0].sum() > 1
    return bool(several and not is_off_by_one and row.bits(variant) < SOME_BITS)


def _cause(causes: list[Guess], is_off_by_one: bool) -> Guess | None:
    """Stale metadata or a dropped option is always worth naming; other causes only if alone."""
    if named := [cause for cause in causes if cause.kind]:
        return named[0] if len({cause.kind for cause in named}) == 1 else None
    return causes[0] if len({cause.text for cause in causes}) == 1 and not is_off_by_one else None


def _located(row: FailedRow, diagnosis: Diagnosis, claims: list[KeyClaim]) -> Diagnosis:
    """Adds the position of the first key that is named, and the slot if just one is."""
    # A foreign slot has a position only if the row's table leads to it, as to its tail.
    positions = [
        np.flatnonzero(np.isin(row.kv.slots, items)) if kind == FOREIGN else items
        for kind, items, _ in sorted(claims, key=lambda claim: claim.kind == FOREIGN)
    ]
    position = next((int(each[0]) for each in positions if len(each)), None)
    (kind, items, _), page, slot = claims[0], None, None
    if len(items) == 1:
        flat = items[0] if kind == FOREIGN else row.kv.slots[items[0]]
        page, slot = divmod(int(flat), row.call.pool.page_size)
    return msgspec.structs.replace(diagnosis, position=position, page=page, slot=slot)
