"""When two findings are one defect."""

from functools import partial

from pagefuzz._shrink.needs import possible_needs, shape_needs
from pagefuzz._shrink.numbers import USUAL_PAGE_SIZE
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.fixture import Fixture
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.signature import (
    DIAGNOSED_CHECKS,
    UNDIAGNOSED,
    Signature,
    facts_at,
    is_like,
    meets,
    symptom,
)
from pagefuzz._verdict import OPT_IN_CHECKS, Failure
from pagefuzz.scenario import Supports
from pagefuzz.scenario._facts import Facts

_SIZES = ("rows", "max_q_len", "max_kv_len")
# A kernel tiles these together with the lengths, so one defect's smallest cases differ in them.
_SHAPES = ("kv_heads", "group", "head_dim", "dtype")
# Smallest cases within this factor of each other are taken to be at one threshold.
_NEAR = 4
_MISREAD_KEYS = (
    *("missed_keys", "saw_masked_keys", "counted_twice", "read_foreign_slots"),
    *("nan_leak", "stale_metadata", "wrong_layout"),
)
# Whatever else a race's shrunk case needs only sets its timing, and any check may catch it.
RACE = ("overlap != false",)


def condition_of(fixture: Fixture, supports: Supports) -> tuple[str, ...]:
    """The features that a shrunk case needs and the sizes that it could not get below."""
    failure = _failure(fixture)
    if failure.check == "invalid":
        # Whatever else the case needs, the defect is that this flaw is not refused.
        return (f"flaw = {fixture.scenario.flaw}",)
    if failure.check in OPT_IN_CHECKS:
        # Bits differ by the luck of rounding, so one cause shrinks to many unlike cases.
        return (f"opt_in = {failure.check}",)
    facts = _facts(fixture)
    known = (*possible_needs(supports), *shape_needs(supports))
    needed = [each.condition for each in known if each.name in fixture.needs and each.condition]
    if RACE[0] in needed:
        return RACE
    sizes = [f"{name} >= {facts[name]}" for name in _SIZES if facts[name] != 1]
    # The shrinker takes smaller pages only if it is their number that matters.
    if int(facts["page_size"]) < USUAL_PAGE_SIZE and facts["max_row_pages"] != 1:
        sizes.append(f"max_row_pages >= {facts['max_row_pages']}")
    if facts["step"]:
        sizes.append("step > 0")
    return tuple(text for text in (*needed, *sizes) if all_hold([text], facts))


def signature_of(finding: Finding) -> Signature:
    failure = _failure(finding.fixture)
    covers, is_met_by = partial(is_like, failure), partial(all_hold, finding.condition)
    return Signature(finding.path, covers, is_met_by, {symptom(failure)}, [finding.fixture])


def explains(finding: Finding, other: Finding) -> bool:
    """Whether shrunk `other` is only another case of `finding`, which should stand for both."""
    ours, theirs = finding.fixture, other.fixture
    first, second = _failure(ours), _failure(theirs)
    if ours.backend != theirs.backend:
        return False
    if finding.condition == RACE:
        return other.condition == RACE
    if first.check == "guards" and first.origin == (second.origin or ""):
        # One bad offset leaves its tensor for many unlike batches, and none is a case of another.
        return _size(ours) <= _size(theirs)
    if not is_like(first, second):
        return False
    own = signature_of(finding)
    contains = meets(own.covers, own.is_met_by, theirs.scenario, second)
    if second.check not in DIAGNOSED_CHECKS and first.check != "cache":
        return contains and symptom(first) == symptom(second)
    if contains and (symptom(first) == symptom(second) or not theirs.shrunk):
        return True
    if not (ours.shrunk and theirs.shrunk and _rank(ours) <= _rank(theirs)):
        return False
    is_same = symptom(first) == symptom(second) != UNDIAGNOSED
    unshared = _causes(finding.condition) ^ _causes(other.condition)
    if first.check == "cache":
        # One makes large keys and the other large values, and a write treats both alike.
        unshared -= {"logit_shift", "value_scale"}
    if not unshared:
        # They need the same. That is one defect if they do the same, or start at the same sizes.
        return is_same or _are_near(ours, theirs)
    return is_same and unshared <= set(_SIZES) and _trade_heads_for_tokens(ours, theirs)


def is_variant(known: Fixture, shrunk: Fixture, supports: Supports) -> bool:
    """Whether a shrunk case is the known one but for which keys were misread.

    A stale length, say, loses a key in one row and reads a stranger's in the next.
    """
    if not (known.shrunk and shrunk.shrunk and known.failure):
        return False
    diagnoses = (_failure(each).diagnosis for each in (known, shrunk))
    if not all(each and each.kind in _MISREAD_KEYS for each in diagnoses):
        return False
    first, second = (_causes(condition_of(each, supports)) for each in (known, shrunk))
    return first == second and _are_near(known, shrunk)


def _failure(fixture: Fixture) -> Failure:
    assert fixture.failure is not None
    return fixture.failure


def _facts(fixture: Fixture) -> Facts:
    *_, facts = facts_at(fixture.scenario, _failure(fixture))
    return facts


def _causes(condition: tuple[str, ...]) -> set[str]:
    """The facts that a condition names, whatever their values."""
    return {text.split()[0] for text in condition} - {*_SHAPES, "max_kv_len", "max_row_pages"}


def _are_near(one: Fixture, other: Fixture) -> bool:
    sizes = (sorted(int(_facts(each)[name]) for each in (one, other)) for name in _SIZES)
    return all(larger <= _NEAR * smaller for smaller, larger in sizes)


def _trade_heads_for_tokens(one: Fixture, other: Fixture) -> bool:
    """Tiles and grids count query vectors, so a limit on those is met by heads or by tokens."""
    few, many = sorted((int(f["q_heads"]), int(f["tokens"])) for f in map(_facts, (one, other)))
    smaller, larger = sorted(heads * tokens for heads, tokens in (few, many))
    return few[0] < many[0] and few[1] > many[1] and larger < 2 * smaller


def _rank(fixture: Fixture) -> tuple[object, ...]:
    """A wrong output says more than a wrong LSE, and a diagnosis more than none."""
    failure = _failure(fixture)
    return failure.check == "lse", failure.diagnosis is None, _size(fixture)


def _size(fixture: Fixture) -> tuple[bool, int, int]:
    rows = [row for step in fixture.scenario.steps for row in step.rows]
    return not fixture.shrunk, len(rows), sum(row.q_len + row.kv_len for row in rows)
