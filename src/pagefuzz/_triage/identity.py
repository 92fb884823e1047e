"""When two failures are one defect."""

import re
from collections.abc import Iterable

from pagefuzz._shrink.features import features, shape_features
from pagefuzz._store.conditions import all_hold
from pagefuzz._store.fixture import Fixture
from pagefuzz._triage.finding import Finding
from pagefuzz._verdict import OPT_IN_CHECKS, Failure
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._facts import Facts, all_call_facts, call_facts

_SIZES = ("rows", "max_q_len", "max_kv_len")
# Whatever else a race's shrunk case needs only sets its timing, and any check may catch it.
RACE = ("overlap != false",)
_PARTICULARS = re.compile(r"b?float16|\bhalf\b|0x[0-9a-f]+|\(while [a-z ]+\)$")


def is_like(wanted: Failure, seen: Failure) -> bool:
    """Whether `seen` may be the failure `wanted`, met again in another scenario."""
    if {wanted.check, seen.check} <= {"output", "lse"}:
        # A wrong output spoils its LSE too, but a wrong LSE does not explain a wrong output.
        return wanted.check == "output" or seen.check == "lse"
    if {wanted.check, seen.check} <= {"cache", "guards"}:
        return True
    goes_by_origin = seen.check in ("error", "invalid")
    return seen.check == wanted.check and (not goes_by_origin or seen.origin == wanted.origin)


def error_site(failure: Failure) -> str:
    """The line that raised and what it said, less the sizes and dtypes that it was given."""
    lines = re.findall(r'^  File ".*", line (\d+), in ', failure.log or "", re.MULTILINE)
    words = re.findall(r"[a-z]+", _PARTICULARS.sub("", failure.message.lower()))
    return " ".join([str(failure.origin), *lines[-1:], *words])


def facts_at(scenario: Scenario, failure: Failure) -> Iterable[Facts]:
    """The facts of each call that the failure may have come from."""
    if failure.step is not None and failure.layer is not None:
        return [call_facts(scenario, failure.step, failure.layer)]
    return (facts for step, _, facts in all_call_facts(scenario) if failure.step in (None, step))


def condition_of(fixture: Fixture, supports: Supports) -> tuple[str, ...]:
    """The features that a shrunk case needs and the sizes that it could not get below."""
    assert fixture.failure is not None
    if fixture.failure.check == "invalid":
        # Whatever else the case needs, the defect is that this flaw is not refused.
        return (f"flaw = {fixture.scenario.flaw}",)
    if fixture.failure.check in OPT_IN_CHECKS:
        # Bits differ by the luck of rounding, so one cause shrinks to many unlike cases.
        return (f"opt_in = {fixture.failure.check}",)
    *_, facts = facts_at(fixture.scenario, fixture.failure)
    known = (*features(supports), *shape_features(supports))
    needed = [each.condition for each in known if each.name in fixture.needs and each.condition]
    if RACE[0] in needed:
        return RACE
    sizes = [f"{name} >= {facts[name]}" for name in _SIZES if facts[name] != 1]
    if facts["step"]:
        sizes.append("step > 0")
    return tuple(text for text in (*needed, *sizes) if all_hold([text], facts))


def may_explain(finding: Finding, scenario: Scenario, failure: Failure) -> bool:
    known = finding.fixture.failure
    assert known is not None
    same_site = failure.check != "error" or error_site(known) == error_site(failure)
    return ((is_like(known, failure) and same_site) or finding.condition == RACE) and any(
        all_hold(finding.condition, facts) for facts in facts_at(scenario, failure)
    )


def explains(finding: Finding, other: Finding) -> bool:
    """Whether shrunk `other` is only a larger or less shrunk case of `finding`."""
    ours, theirs = finding.fixture, other.fixture
    assert ours.failure is not None
    assert theirs.failure is not None
    if ours.backend != theirs.backend:
        return False
    first, second = ours.failure.diagnosis, theirs.failure.diagnosis
    if finding.condition == RACE:
        return other.condition == RACE
    if ours.failure.check == "guards" and ours.failure.origin == (theirs.failure.origin or ""):
        # One bad offset leaves its tensor for many unlike batches, and none is a case of another.
        return _size(ours) <= _size(theirs)
    if first and second and first.kind != second.kind and ours.needs != theirs.needs:
        return False
    alike = (first and first.kind, ours.needs) == (second and second.kind, theirs.needs)
    if alike and (ours.failure.check, theirs.failure.check) == ("output", "lse"):
        # With one key, a wrong logit shows in the LSE alone. The wrong output says more.
        facts = facts_at(ours.scenario, ours.failure)
        if any(all_hold(other.condition, each) for each in facts):
            return True
    return may_explain(finding, theirs.scenario, theirs.failure)


def _size(fixture: Fixture) -> tuple[bool, int, int]:
    rows = [row for step in fixture.scenario.steps for row in step.rows]
    return not fixture.shrunk, len(rows), sum(row.q_len + row.kv_len for row in rows)
