"""Is one defect one finding, and does its ledger entry then keep it from coming back?

Each planted fault is searched twice on a CPU. The second search has another seed, and a ledger
whose one entry has the first one's fixtures and no condition.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial, reduce
from multiprocessing import get_context

from pagefuzz._search.events import Event
from pagefuzz._search.job import Job
from pagefuzz._search.jobs import run_job
from pagefuzz._search.report import BackendReport
from pagefuzz._selftest.planted import catalog
from pagefuzz._settings import Settings
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._triage.signature import symptom
from pagefuzz._worker.messages import Target


def search(name: str, seed: int, examples: int, folder: str, ledger: Ledger) -> BackendReport:
    settings = Settings(seed=seed, examples=examples, timeout=3, regressions=f"{folder}/{seed}")
    events: list[Event] = []
    run_job(Job(target=Target(name, "cpu"), settings=settings), ledger, events.append)
    return reduce(BackendReport.after, events, BackendReport(backend=name))


def described(report: BackendReport) -> list[str]:
    failures = ((each.fixture.failure, each.condition) for each in report.findings)
    return [f"{symptom(failure)} if {', '.join(when)}" for failure, when in failures if failure]


def measure(name: str, examples: int) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        first = search(name, 1, examples, folder, Ledger())
        if not first.findings:
            return Counter({"not found": 1})
        entry = Defect(
            id="known",
            summary="",
            backends=(name,),
            checks=tuple({f.fixture.failure.check for f in first.findings if f.fixture.failure}),
            when=(),
            fixtures=tuple(each.path for each in first.findings),
        )
        second = search(name, 2, examples, folder, Ledger(defects=(entry,)))
    excused = sum(second.excused.values())
    print(name, described(first), f"then {excused} excused", described(second), flush=True)
    return Counter(
        {
            "found": 1,
            "as one finding": len(first.findings) == 1,
            "clean with its entry": not second.findings,
            "failures excused": excused,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=100, help="scenarios in each search")
    parser.add_argument("--only", nargs="*", default=[""], help="words in the faults' names")
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()
    faults = (each.name for each in catalog().values() if each.family and not each.cuda_only)
    names = [name for name in faults if any(word in name for word in arguments.only)]
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        print(dict(sum(pool.map(partial(measure, examples=arguments.examples), names), Counter())))


if __name__ == "__main__":
    main()
