"""Adds up the events of one run's searches, so that one defect is one finding and one file."""

from collections.abc import Collection, Hashable
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._search.events import Event, Found
from pagefuzz._search.report import BackendReport
from pagefuzz._store.files import blaming
from pagefuzz._store.fixture import file_name, save_fixture
from pagefuzz._store.fixture_paths import fixture_paths
from pagefuzz._triage.duplicates import explains
from pagefuzz._triage.finding import Finding


def stored_names(folder: Path) -> list[str]:
    """The fixtures in a regressions folder, as paths from it."""
    with blaming(folder):
        paths = fixture_paths([folder]) if folder.is_dir() else []
    return [path.relative_to(folder).as_posix() for path in paths]


class Merger:
    """Searches may have run on other hosts, so their findings are given paths in `folder`."""

    def __init__(self, folder: Path, stored: Collection[str]) -> None:
        """`stored` names the files that were there before the run, which are never deleted."""
        self._folder, self._stored = folder, set(stored)
        self._found: dict[Hashable, list[Finding]] = {}
        self._local_paths: dict[str, str] = {}
        self._arrivals: dict[str, int] = {}
        self.searches: dict[Hashable, BackendReport] = {}
        # By backend, without the findings.
        self.totals: dict[str, BackendReport] = {}

    def record(self, search: Hashable, backend: str, event: Event) -> None:
        total = self.totals.setdefault(backend, empty := BackendReport(backend=backend))
        self.searches[search] = self.searches.get(search, empty).after(event)
        if isinstance(event, Found):
            self._found[search] = list(map(self._local, event.findings))
        else:
            self.totals[backend] = total.after(event)

    def findings(self) -> list[Finding]:
        return [_standing_for(group) for group in self._groups()]

    def findings_of(self, search: Hashable) -> list[tuple[Finding, bool]]:
        """The finding that stands for each defect that it met, and whether that one is its own."""
        own = {id(finding) for finding in self._found.get(search, ())}
        return [
            (_standing_for(group), id(group[0]) in own)
            for group in self._groups()
            if own.intersection(map(id, group))
        ]

    def reports(self) -> list[BackendReport]:
        findings = self.findings()
        return [
            replace(
                total,
                findings=[each for each in findings if each.fixture.backend == backend],
                min_scenarios=self._floor(total),
            )
            for backend, total in self.totals.items()
        ]

    def save(self) -> None:
        """A file may be on another host's disk only, or deleted by a search that shrank past it."""
        for finding in self.findings():
            if not Path(finding.path).exists():
                save_fixture(finding.fixture, self._folder)

    def finish(self) -> None:
        """Deletes the duplicates' files, once no search is running."""
        self.save()
        for path in map(Path, self._arrivals.keys() - {each.path for each in self.findings()}):
            if path.name not in self._stored:
                with blaming(path):
                    path.unlink(missing_ok=True)

    def _floor(self, total: BackendReport) -> int:
        """Each search must reach its own, so extra scenarios in one do not count for another."""
        ran = (each for each in self.searches.values() if not each.skipped)
        parts = [each for each in ran if each.backend == total.backend]
        missing = sum(max(0, each.min_scenarios - each.scenarios) for each in parts)
        return total.scenarios + missing if missing else sum(each.min_scenarios for each in parts)

    def _local(self, finding: Finding) -> Finding:
        if finding.path not in self._local_paths:
            self._local_paths[finding.path] = str(self._folder / file_name(finding.fixture))
            self._arrivals.setdefault(self._local_paths[finding.path], len(self._arrivals))
        return replace(finding, path=self._local_paths[finding.path])

    def _groups(self) -> list[list[Finding]]:
        """The findings of each defect, led by the smallest or, among equals, the earliest."""
        groups: list[list[Finding]] = []
        findings = (finding for found in self._found.values() for finding in found)
        for new in sorted(findings, key=lambda f: (not f.fixture.shrunk, self._arrivals[f.path])):
            known = next((g for g in groups if g[0].path == new.path or explains(g[0], new)), None)
            if known:
                known.append(new)
                continue
            # What an unshrunk case needs is not known, so it could seem to explain anything.
            larger = [g for g in groups if new.fixture.shrunk and explains(new, g[0])]
            groups = [group for group in groups if group not in larger]
            groups.append([new, *(finding for group in larger for finding in group)])
        return groups


def _standing_for(group: list[Finding]) -> Finding:
    return replace(group[0], duplicates=sum(1 + each.duplicates for each in group) - 1)
