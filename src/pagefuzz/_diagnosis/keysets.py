"""From the readings that fit to what they all agree on, in a sentence."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import msgspec
import numpy as np

from pagefuzz._data.tokens import DECOY_PERIOD, Ints
from pagefuzz._diagnosis.evidence import SOME_BITS, Evidence
from pagefuzz._diagnosis.masks import units
from pagefuzz._diagnosis.phrases import listed, name_positions, name_slots
from pagefuzz._diagnosis.reading import Guess, Reading
from pagefuzz._verdict import Diagnosis
from pagefuzz.scenario._types import EVICTED

FOREIGN, MASKED, TWICE, MISSED = KINDS = (
    "read_foreign_slots",
    "saw_masked_keys",
    "counted_twice",
    "missed_keys",
)
_UNPLACED = {
    FOREIGN: "read memory that it does not own",
    MASKED: "saw at least one key that its mask hides",
    TWICE: "counted at least one key more than once",
    MISSED: "missed at least one of its keys",
}
_FEW = 3
_EXACT = 0.02
_TRIM_KEYS = 2**19


class Claim(NamedTuple):
    kind: str
    items: Ints  # those that the evidence singles out, which may be none
    is_all: bool


def _common(one: Ints, other: Ints) -> Ints:
    return np.intersect1d(one, other, assume_unique=True)


def _slots_taken(reading: Reading) -> Ints:
    return np.sort(
        np.concatenate([part.block.slots.repeat(part.counts[0]) for part in reading.parts])
    )


def mistakes(evidence: Evidence, reading: Reading) -> dict[str, Ints]:
    """Probe 0's mistakes, by kind: slots for foreign reads, and positions for the others."""
    call, kv_len = evidence.call, evidence.kv_len
    held = call.held_pages(evidence.row)
    owned = np.flatnonzero(held[evidence.span[:kv_len] // call.pool.page_size] != EVICTED)
    own_slots, slots = evidence.own.slots[owned], _slots_taken(reading)
    # Sorted by slot, a request's keys can be matched to the slots taken in one pass.
    order = np.argsort(own_slots, kind="stable")
    places = np.searchsorted(own_slots[order], slots).clip(max=len(order) - 1)
    is_own = own_slots[order][places] == slots
    times = np.bincount(order[places[is_own]], minlength=len(order))
    due = evidence.visible[0, owned] > 0
    return {
        FOREIGN: np.unique(slots[~is_own]),
        MASKED: owned[~due & (times > 0)],
        TWICE: owned[due & (times > 1)],
        MISSED: owned[due & (times == 0)],
    }


def agreed(evidence: Evidence, guesses: list[Guess], slips: list[Guess]) -> Diagnosis | None:
    """`guesses` all fit, and are wrong only in which slots they take. `slips` are off by one."""
    keyed = {guess.reading.fingerprint(): guess.reading for guess in guesses}
    found = {key: mistakes(evidence, reading) for key, reading in keyed.items()}
    least = min(found, key=lambda key: sum(map(len, found[key].values())))
    simplest, own = keyed[least], found[least]
    if not evidence.confirms(simplest):
        return None
    claims = []
    for kind in (kind for kind in KINDS if all(len(each[kind]) for each in found.values())):
        common = reduce(_common, (each[kind] for each in found.values()))
        shown = _common(common, _needed(evidence, simplest, kind, own[kind]))
        if kind == FOREIGN and _may_be_a_twin(evidence, shown):
            shown = shown[:0]
        # A lesser mistake that leaves no trace is not claimed.
        if len(shown) or not _fits_without(evidence, simplest, kind, own[kind]):
            is_all = len(shown) == len(own[kind]) == 1 or all(
                len(each[kind]) == len(shown) for each in found.values()
            )
            claims.append(Claim(kind, shown, is_all))
    if not claims:
        return None
    kinds = [claim.kind for claim in claims]
    if _is_chance(evidence, simplest, kinds, bool(slips)):
        return None
    # One of its own slots that stands in for another is a wrong page too.
    looked_elsewhere = all(len(guess.reading.parts) > 1 for guess in guesses)
    stands_in = kinds == [TWICE, MISSED] or (kinds == [MASKED, MISSED] and looked_elsewhere)
    kind = FOREIGN if stands_in else kinds[0]
    text = f"{evidence.subject} {_sentence(evidence, simplest, claims)}"
    if slips and not len(claims[0].items) and len(claims) == 1:
        edge = mistakes(evidence, slips[0].reading)[kind]
        text += f" ({listed('position', edge)} fits, but so do others)" * (kind != FOREIGN)

    def is_claimed(guess: Guess) -> bool:
        made = found[guess.reading.fingerprint()]
        return all(each in kinds for each in (FOREIGN, MASKED, TWICE) if len(made[each]))

    causes = [guess for guess in guesses if guess.text and is_claimed(guess)]
    if cause := _cause(causes, bool(slips)):
        is_alone = not slips and all(other.kind == cause.kind for other in causes)
        kind = cause.kind if cause.kind and is_alone else kind
        text += f"; this is {'' if is_alone else 'also '}the answer for {cause.text}"
    return Diagnosis(kind=kind, text=text, **_mark(evidence, claims[0]))


def may_be_any_weight(evidence: Evidence, reading: Reading) -> bool:
    """Whether it only repeats keys, so often that some count or other would fit any weight."""
    if len(reading.parts) > 1 or ((reading.parts[0].counts[0] > 0) != evidence.visible[0]).any():
        return False
    repeats = _most_times(reading) - 1
    pads_a_tile = any(-evidence.kv_len % unit == repeats for unit in units(evidence))
    return repeats > 1 and not pads_a_tile and evidence.lse is None


def _is_chance(evidence: Evidence, reading: Reading, kinds: list[str], is_slip: bool) -> bool:
    if kinds == [TWICE]:
        # Any wrong weight near 2 fits within the bound, so it must fit far better than that.
        left_over = np.linalg.norm(evidence.misfit(reading, 0)) / np.linalg.norm(evidence.errors[0])
        return bool(left_over > _EXACT) and evidence.lse is None and len(evidence.wrong) < _FEW
    # If one of several keys took all the weight, any wrong logit could have given it that.
    several = kinds == [MISSED] and reading.parts[0].counts[0].sum() > 1
    return bool(several and not is_slip and evidence.bits(reading) < SOME_BITS)


def _most_times(reading: Reading) -> int:
    return int(np.unique(_slots_taken(reading), return_counts=True)[1].max())


def _cause(causes: list[Guess], may_be_a_slip: bool) -> Guess | None:
    """Stale metadata or a dropped option is always worth naming; other causes only if alone."""
    if named := [cause for cause in causes if cause.kind]:
        return named[0] if len({cause.kind for cause in named}) == 1 else None
    is_alone = len({cause.text for cause in causes}) == 1 and not may_be_a_slip
    return causes[0] if is_alone else None


def _fits_without(evidence: Evidence, reading: Reading, kind: str, items: Ints) -> bool:
    """Whether the named token's heads still fit when these mistakes are taken back."""
    slots = items if kind == FOREIGN else evidence.own.slots[items]
    parts = [
        part._replace(counts=np.where(np.isin(part.block.slots, slots), 0, part.counts))
        for part in reading.parts
    ]
    if kind != FOREIGN:
        parts[0].counts[:, items] = evidence.visible[:, items]
    undone = replace(reading, parts=tuple(parts))
    probes = [p for p in evidence.wrong if evidence.tokens[p] == evidence.tokens[0]]
    return all(evidence.misfit(undone, probe).max() <= 1 for probe in probes)


def _needed(evidence: Evidence, reading: Reading, kind: str, items: Ints) -> Ints:
    """Leaves out keys too light to show whether the mistake reached them."""

    def spare(ordered: Ints) -> int:
        """How many from the front can be taken back; no fewer than that, if it stops early."""
        low, high = 0, len(ordered)
        for _ in range(max(_FEW, _TRIM_KEYS // len(evidence.span))):
            if low == high:
                break
            middle = (low + high + 1) // 2 if low else 1
            fits = _fits_without(evidence, reading, kind, ordered[:middle])
            low, high = (middle, high) if fits else (low, middle - 1)
        return high

    items = items[spare(items) : len(items) - spare(items[::-1])]
    if kind != FOREIGN and len(items) > 2:
        lightest_first = items[np.argsort(reading.logits(evidence.own, 0)[items], kind="stable")]
        for count in range(1, min(_FEW + 1, len(items))):
            if _fits_without(evidence, reading, kind, lightest_first[:-count]):
                return np.sort(lightest_first[-count:])
    return items


def _may_be_a_twin(evidence: Evidence, slots: Ints) -> bool:
    """Decoys repeat in a large pool, so one far from the row's table could be any of its copies."""
    pool = evidence.call.pool
    if pool.pages * pool.page_size <= DECOY_PERIOD or len(slots) >= _FEW:
        return False
    elsewhere = slots[~np.isin(slots, evidence.own.slots)]
    return bool((evidence.call.tokens_in(elsewhere) < 0).any())


def _sentence(evidence: Evidence, reading: Reading, claims: list[Claim]) -> str:
    first, last = claims[0], claims[-1]
    text = _clause(evidence, reading, first)
    if first.kind == TWICE and last.kind == MISSED and len(first.items):
        text = f"read {'at least ' * (not first.is_all)}{listed('position', first.items)} again"
    if first.kind in (FOREIGN, TWICE) and last.kind == MISSED and len(last.items):
        return (
            f"{text}, in place of {'at least ' * (not last.is_all)}{listed('position', last.items)}"
        )
    return text if first is last else f"{text}, and {_clause(evidence, reading, last)}"


def _clause(evidence: Evidence, reading: Reading, claim: Claim) -> str:
    kind, items, is_all = claim
    if not len(items):
        return _UNPLACED[kind]
    least = "" if is_all else "at least "
    if kind == FOREIGN:
        return f"read {least}{name_slots(evidence, items)}"
    if kind == MISSED:
        return f"did not see {least}{name_positions(evidence, items)}"
    what = least + listed("position", items)
    if kind == TWICE:
        return f"counted {what} {'twice' if _most_times(reading) == 2 else 'more than once'}"
    allowed = evidence.seen_by(msgspec.structs.replace(evidence.layer, window=None))[0, items] > 0
    hiders = {
        "the window": allowed,
        "its mask" if evidence.has_mask else "the causal mask": ~allowed,
    }
    names = [name for name, hides in hiders.items() if hides.any()]
    return f"saw {what}, which {' and '.join(names)} hide{'s' * (len(names) == 1)}"


def _mark(evidence: Evidence, claim: Claim) -> dict[str, int]:
    if len(claim.items) != 1:
        return {}
    item, is_slot = int(claim.items[0]), claim.kind == FOREIGN
    page, slot = divmod(
        item if is_slot else int(evidence.own.slots[item]), evidence.call.pool.page_size
    )
    return {"page": page, "slot": slot} | ({} if is_slot else {"position": item})
