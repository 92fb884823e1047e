"""How a defect shows: the calls that it can strike, and what it then does to them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pagefuzz._store.fixture import Fixture
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._facts import Facts, all_call_facts, call_facts

# These say what went wrong only once they are diagnosed.
DIAGNOSED_CHECKS = ("output", "lse", "cache")
UNDIAGNOSED = "undiagnosed"
_PARTICULARS = re.compile(r"b?float(?:16|32)|\bhalf\b|0x[0-9a-f]+|\(while [a-z ]+\)$")


@dataclass(frozen=True, eq=False)
class Signature:
    """Of a ledger entry or of a finding."""

    name: str
    covers: Callable[[Failure], bool]
    is_met_by: Callable[[Facts], bool]
    symptoms: set[str]
    # Its smallest known cases.
    fixtures: Sequence[Fixture]
    # Whether its failures come back when their scenario is run again.
    recurs: bool = True

    def may_explain(self, scenario: Scenario, failure: Failure) -> bool:
        """All that can be said without a diagnosis."""
        is_alike = failure.check in DIAGNOSED_CHECKS or symptom(failure) in self.symptoms
        return is_alike and meets(self.covers, self.is_met_by, scenario, failure)

    def explains(self, scenario: Scenario, failure: Failure) -> bool:
        return symptom(failure) in self.symptoms and self.may_explain(scenario, failure)


def meets(
    covers: Callable[[Failure], bool],
    is_met_by: Callable[[Facts], bool],
    scenario: Scenario,
    failure: Failure,
) -> bool:
    return covers(failure) and any(map(is_met_by, facts_at(scenario, failure)))


def symptom(failure: Failure) -> str:
    """What two failures of one defect have in common, whatever their sizes."""
    if failure.check == "error":
        return error_site(failure)
    if failure.check == "crash":
        # A stack dump starts at the innermost frame.
        frames = re.findall(r'^  File ".*", line \d+ in .*', failure.log or "", re.MULTILINE)
        return " ".join([failure.check, *frames[:1]])
    if failure.check not in DIAGNOSED_CHECKS:
        return _PARTICULARS.sub("", f"{failure.check} {failure.origin}")
    if (diagnosis := failure.diagnosis) is None:
        return UNDIAGNOSED
    key, query = diagnosis.position, failure.position
    # The causal rule hides later keys and a window hides earlier ones, in different code.
    is_later = key is not None and query is not None and key > query
    return diagnosis.kind + " after the query" * (diagnosis.kind == "saw_masked_keys" and is_later)


def is_like(wanted: Failure, seen: Failure) -> bool:
    """Whether `seen` may be the failure `wanted`, met again in another scenario."""
    if {wanted.check, seen.check} <= {"output", "lse"}:
        # A wrong output spoils its LSE too, but a wrong LSE does not explain a wrong output.
        return wanted.check == "output" or seen.check == "lse"
    if {wanted.check, seen.check} <= {"cache", "guards"}:
        return True
    goes_by_origin = seen.check in ("error", "invalid")
    return seen.check == wanted.check and (not goes_by_origin or seen.origin == wanted.origin)


def follows_from(cause: Failure, other: Failure) -> bool:
    """It is that failure, or the LSE of a call whose output is wrong."""
    same_call = (cause.step, cause.layer) == (other.step, other.layer)
    return cause == other or (same_call and (cause.check, other.check) == ("output", "lse"))


def error_site(failure: Failure) -> str:
    """The line that raised and what it said."""
    lines = re.findall(r'^  File ".*", line (\d+), in ', failure.log or "", re.MULTILINE)
    return " ".join([str(failure.origin), *lines[-1:], *error_words(failure)])


def error_words(failure: Failure) -> list[str]:
    """Without the sizes and dtypes that the call was given."""
    return re.findall(r"[a-z]+", _PARTICULARS.sub("", failure.message.lower()))


def facts_at(scenario: Scenario, failure: Failure) -> Iterable[Facts]:
    """The facts of each call that the failure may have come from."""
    if failure.step is not None and failure.layer is not None:
        return [call_facts(scenario, failure.step, failure.layer)]
    return (facts for step, _, facts in all_call_facts(scenario) if failure.step in (None, step))
