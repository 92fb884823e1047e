"""A run's findings and their files: one fixture for each defect."""

from operator import attrgetter
from pathlib import Path

from pagefuzz._store.fixture import Fixture, file_name, save_fixture
from pagefuzz._triage.duplicates import explains
from pagefuzz._triage.finding import Finding


class FindingStore:
    """Deletes only files that it wrote itself, and never rewrites one that was already there."""

    def __init__(self, folder: Path, findings: list[Finding]) -> None:
        self.folder, self.findings = folder, findings
        self._written: set[Path] = set()

    def write(self, fixture: Fixture) -> str:
        path = self.folder / file_name(fixture)
        if path in self._written or not path.exists():
            self._written.add(save_fixture(fixture, self.folder))
        return str(path)

    def owns(self, path: str) -> bool:
        return Path(path) in self._written

    def adopt(self, path: str) -> None:
        """Takes over a file that another process of the same run wrote."""
        self._written.add(Path(path))

    def discard(self, path: str) -> None:
        if self.owns(path) and all(finding.path != path for finding in self.findings):
            self._written.remove(Path(path))
            Path(path).unlink(missing_ok=True)

    def add(self, finding: Finding) -> Finding:
        """Returns the finding that now stands for this one's defect."""
        for known in self.findings:
            if known.path == finding.path or explains(known, finding):
                known.duplicates += 1 + finding.duplicates
                self.discard(finding.path)
                return known
        larger = [known for known in self.findings if explains(finding, known)]
        self.findings[:] = [*(known for known in self.findings if known not in larger), finding]
        for known in larger:
            finding.duplicates += 1 + known.duplicates
            first = min(finding, known, key=attrgetter("found_after_seconds"))
            finding.found_after_seconds = first.found_after_seconds
            finding.found_after_scenarios = first.found_after_scenarios
            self.discard(known.path)
        return finding
