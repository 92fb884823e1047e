"""A search whose findings are what the new backend gets wrong and the old one gets right."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from pagefuzz._compare.changes import Changes, Drift, Group, Side
from pagefuzz._compare.common import common_supports, differences, off_limits
from pagefuzz._compare.remote import RemoteWorker, installed
from pagefuzz._compare.views import Pair, View, is_unshared
from pagefuzz._search.events import Counts, Event, Note
from pagefuzz._search.job import Job
from pagefuzz._search.report import BackendReport
from pagefuzz._search.search import Search
from pagefuzz._store.fixture import Fixture, IncidentCase, load_fixture
from pagefuzz._store.fixture_paths import fixture_paths
from pagefuzz._store.incident_faults import MetadataFault
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.finding_store import FindingStore
from pagefuzz._triage.known_defects import KnownDefects
from pagefuzz._triage.runner import run_fixture
from pagefuzz._triage.triage import Triage
from pagefuzz._triage.variants import variants
from pagefuzz._verdict import Failure, Verdict
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario

_MOST_LISTED = 10
# Each scenario that fails on both sides is examined, so a search's own limit would take too long.
_GIVE_UP_AFTER_UNCOMPARED = 300


class Comparison(Search):
    """`scratch` is a folder for the cases of failures that did not break."""

    def __init__(
        self,
        old: Worker,
        new: Worker,
        job: Job,
        ledger: Ledger,
        scratch: Path,
        on_busy: Callable[[str], None],
    ) -> None:
        self.old, self.new, self._drift = old, new, Drift()
        self._failed_alone = self._lost_lse = 0
        common = common_supports(old.info.supports, new.info.supports)
        unsafe = off_limits(ledger, [old.info, new.info], common)
        safe = [each for each in ledger.defects if each.id not in {x.id for x in unsafe}]
        # These only name failures. What the ledger knows of the new side alone has still broken.
        self._ledgers = [KnownDefects(x, Ledger(defects=(*safe, *unsafe))) for x in (old, new)]
        pair = cast(Worker, Pair(old, new, common, self._judged))
        super().__init__(pair, job, Ledger(defects=tuple(unsafe)), on_busy)
        old.on_compile = new.on_compile = pair.on_compile

        def triage(worker: Worker, group: Group, name: str) -> tuple[Group, Triage]:
            store = FindingStore(scratch / name, group.findings)
            return group, Triage(worker, self.known, store, on_busy, self._clock_stopped)

        self.fixed, self.both = Group(), Group()
        # Where both fail, they may do so for unlike reasons. So the new side's failure is shrunk
        # alone, and `settle` then tries the result on the old side.
        self._triages = [
            triage(cast(Worker, View(old, new, common)), self.fixed, "fixed"),
            triage(new, self.both, "both"),
        ]
        # The last scenario's failures for each of those.
        self._unlisted: Sequence[Sequence[Failure]] = ((), ())

    def changes(self, report: BackendReport, pythons: Sequence[Path | None]) -> Changes:
        old, new = (
            Side(
                backend=info.name,
                version=info.version,
                device=info.device_name,
                torch=info.torch_version,
                python=str(python or sys.executable),
            )
            for info, python in zip((self.old.info, self.new.info), pythons, strict=True)
        )
        sides = (self.old, self.new)
        before, after = (x.installed if isinstance(x, RemoteWorker) else installed() for x in sides)
        names = sorted(before.keys() & after.keys() - {"pagefuzz"})
        return Changes(
            packages={x: (before[x], after[x]) for x in names if before[x] != after[x]},
            old=old,
            new=new,
            report=report,
            fixed=self.fixed,
            both=self.both,
            numerics=self._drift.summary(),
            declarations=list(differences(self.old.info.supports, self.new.info.supports)),
            failed_alone=self._failed_alone,
            lost_lse=self._lost_lse,
        )

    def _judged(self, scenario: Scenario, old: Verdict, new: Verdict) -> Verdict:
        self._unlisted = ((), ())
        for side, verdict in (("old", old), ("new", new)):
            if not verdict.checked:
                self._failed_alone += bool(new.failures)
                return replace(verdict, refusal=verdict.refusal and f"{side}: {verdict.refusal}")
        broke = [each for each in new.failures if is_unshared(each, old, scenario)]
        fixed = [each for each in old.failures if is_unshared(each, new, scenario)]
        if not (old.failures or new.failures):
            self._drift.add(scenario, old, new)
            self._lost_lse += new.lse_calls < old.lse_calls

        # A defect that both have may strike either by chance, or be within the bound on one.
        of_old, of_new = self._ledgers
        old_names, new_names = (
            self._names(of_old, scenario, fixed),
            self._names(of_new, scenario, new.failures),
        )
        in_both = {
            name
            for name in {*old_names.values(), *new_names.values()}
            if all(
                name in x.defects and x.signature(x.defects[name]).symptoms for x in self._ledgers
            )
        }
        broke = [each for each in broke if new_names.get(each) not in in_both]
        shared = [each for each in new.failures if each not in broke]
        _count(self.both, in_both | {new_names[each] for each in shared if each in new_names})
        _count(self.fixed, set(old_names.values()) - in_both)
        self._unlisted = (
            [each for each in fixed if each not in old_names],
            [each for each in shared if each not in new_names],
        )
        compile_seconds = max(old.compile_seconds, new.compile_seconds)
        return replace(new.without(shared), compile_seconds=compile_seconds)

    def _names(
        self, known: KnownDefects, scenario: Scenario, failures: Sequence[Failure]
    ) -> dict[Failure, str]:
        excuses = known.excuses(scenario, failures, self.supports)
        return {failure: each.name for failure, each in excuses.items()}

    def _wants_more(self) -> bool:
        return super()._wants_more() and self._unchecked_in_a_row < _GIVE_UP_AFTER_UNCOMPARED

    def _follow_up(self, scenario: Scenario, failures: Sequence[Failure]) -> Iterator[Event]:
        for (group, triage), own in zip(self._triages, self._unlisted, strict=True):
            if own and len(group.findings) < _MOST_LISTED:
                triage.follow_up(scenario, own, self.supports, (self._seconds(), self._checked))
            else:
                group.unexamined += bool(own)
        yield from super()._follow_up(scenario, failures)

    def _check_conventions(self) -> Generator[Event, None, bool]:
        """In place of the plain cases, the stored ones: a search may take long to meet them."""
        stored = self._stored_cases()
        ran = 0
        for case in (each.on(self.supports) for each in stored):
            if (
                all(map(self._may_run, case.scenarios))
                and len(self.findings) < self.job.max_findings
            ):
                ran += 1
                others = (
                    variants(case.scenario, self.supports) if isinstance(case, IncidentCase) else ()
                )
                for scenario in filter(self._may_run, (*case.scenarios, *(x for _, x in others))):
                    yield from self._submit(scenario)
                    yield from self._collect()
        # They come on top of the drawn ones.
        yield Counts(min_scenarios=self._checked)
        self._checked = 0
        if stored:
            yield Note(f"stored cases that were compared first: {ran} of {len(stored)}")
        return True

    def _stored_cases(self) -> list[Fixture]:
        """The ledger's fixtures for either side, and the user's own."""
        entries = [each for known in self._ledgers for each in known.defects.values()]
        listed = {Path(path): each for each in entries for path in each.fixtures}
        folder, names = Path(self.settings.regressions), (self.old.info.name, self.new.info.name)
        cases = [load_fixture(path) for path, each in listed.items() if not each.never_run]
        for path in fixture_paths([folder] * folder.is_dir()):
            with suppress(MetadataFault):  # It is no case for a kernel.
                case = None if path.resolve() in listed else load_fixture(path)
                cases += [case] if case and case.backend in (None, *names) else []
        return cases

    def settle(self) -> None:
        """Runs each shrunk case on the other side, with the same history and as many chances."""

        def is_alone(finding: Finding, other: Worker) -> bool:
            case = finding.fixture
            assert case.failure is not None
            other.refresh()
            return is_unshared(case.failure, run_fixture(other, case), case.scenario)

        store, shared = self.triage.store, self.both.findings
        masked = [each for each in shared if is_alone(each, self.old)]
        for findings, other in ((self.findings, self.old), (self.fixed.findings, self.new)):
            for each in list(findings):
                is_unsteady = each.fixture.intermittent or each.fixture.preceded_by
                if is_unsteady and not is_alone(each, other):
                    findings.remove(each)
                    store.discard(each.path)
                    shared.append(each)
        for each in masked:
            shared.remove(each)
            each.path = store.write(each.fixture)
            store.add(each)
        for finding in self.findings:
            failure = finding.fixture.failure
            assert failure is not None
            for name in self._names(self._ledgers[1], finding.fixture.scenario, [failure]).values():
                finding.advice = (
                    f"The ledger knows it as {name}, and the old side does not have it."
                )


def _count(group: Group, names: set[str]) -> None:
    for name in sorted(names):
        group.known[name] = group.known.get(name, 0) + 1
