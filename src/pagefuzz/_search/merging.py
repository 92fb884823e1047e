"""Adds up the reports of one run's processes, so that one defect is one finding and one file."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._search.identity import explains
from pagefuzz._search.results import BackendReport, Finding, count
from pagefuzz._store.fixture import file_name, save_fixture


def total(backend: str, parts: Iterable[BackendReport]) -> BackendReport:
    """Everything but the findings."""
    whole, parts = BackendReport(backend=backend), list(parts)
    for part in parts:
        for name in ("error", "version", "device", "graphs"):
            setattr(whole, name, getattr(whole, name) or getattr(part, name))
        for name in ("scenarios", "calls", "lse_calls", "out_of_memory"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        for name in ("seconds", "worst_ratio"):
            setattr(whole, name, max(getattr(whole, name), getattr(part, name)))
        for name in ("covered", "refused", "steered"):
            for key, amount in getattr(part, name).items():
                count(getattr(whole, name), key, amount)
        whole.notes = list(dict.fromkeys([*whole.notes, *part.notes]))
    if parts and all(part.skipped for part in parts):
        whole.skipped = parts[0].skipped
    return whole


class Merger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: set[Path] = set()
        self._parts: dict[str, list[BackendReport]] = {}
        self._findings: list[Finding] = []

    def add(self, part: BackendReport, stored: Iterable[str]) -> list[tuple[Finding, bool]]:
        """For each of its findings, the one that stands for the defect and whether that is new.

        `stored` names the files that were there before this part ran, which are never deleted.
        """
        self._kept.update(self._folder / name for name in stored)
        self._parts.setdefault(part.backend, []).append(part)
        return [self._fold(finding) for finding in part.findings]

    def reports(self) -> list[BackendReport]:
        return [
            replace(
                total(backend, parts),
                findings=[each for each in self._findings if each.fixture.backend == backend],
            )
            for backend, parts in self._parts.items()
        ]

    def _fold(self, finding: Finding) -> tuple[Finding, bool]:
        path = self._folder / file_name(finding.fixture)
        for known in self._findings:
            if known.path == str(path) or explains(known, finding) or explains(finding, known):
                known.duplicates += 1 + finding.duplicates
                if path not in self._kept:
                    path.unlink(missing_ok=True)
                return known, False
        # A worker on another host has saved it on its own disk only.
        if not path.exists():
            save_fixture(finding.fixture, self._folder)
        self._kept.add(path)
        self._findings.append(replace(finding, path=str(path)))
        return self._findings[-1], True
