"""How many faults written without sight of the search does a default search find on a CPU?

    python benchmarks/blind/run.py --seeds 1 2 3 --jobs 2

Each class in a faults_*.py file is one fault on top of engine.py. The figure holds only while
nobody who tunes the search reads those files: replace the set once it has been tuned on.
"""

import argparse
import ast
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

LINE = "{:<13} {:<17} {:>5}  {:<7} {:<7} {:>9} {:>9} {:>14}"
HEADER = "kind", "fault", "seed", "result", "check", "search s", "shrink s", "fixture bytes"


class Fault(NamedTuple):
    path: Path
    name: str

    @property
    def kind(self) -> str:
        return self.path.stem.removeprefix("faults_")


class Outcome(NamedTuple):
    """`result` is found, late (found after the time was up), missed or error."""

    result: str
    check: str = "-"
    search_seconds: float | None = None
    shrink_seconds: float | None = None
    fixture_bytes: int | None = None


def all_faults() -> list[Fault]:
    return [
        Fault(path, node.name)
        for path in sorted(Path(__file__).resolve().parent.glob("faults_*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    ]


def search(fault: Fault, seed: int, seconds: float) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = [
            *(sys.executable, "-m", "pagefuzz", "fuzz", "--backend", f"{fault.path}:{fault.name}"),
            *("--device", "cpu", "--time", f"{seconds:g}", "-x", "--seed", str(seed)),
            *("--json", str(results), "--regressions", str(Path(folder, "regressions"))),
        ]
        # In the empty folder, no project's [tool.pagefuzz] changes the defaults.
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        backends = json.loads(results.read_text())["backends"] if results.exists() else []
        if not backends or backends[0]["error"] or done.returncode not in (0, 1, 2):
            print(f"{fault.name}, seed {seed}:\n{done.stdout}{done.stderr}", file=sys.stderr)
            return Outcome("error")
        # No fault here hangs or crashes: such a finding comes from an overloaded machine.
        findings = backends[0]["findings"]
        checks = [each["fixture"]["failure"]["check"] for each in findings]
        for finding, check in zip(findings, checks, strict=True):
            if check not in ("hang", "crash"):
                found_after = finding["found_after_seconds"]
                result = "found" if found_after <= seconds else "late"
                size = Path(folder, finding["path"]).stat().st_size
                return Outcome(result, check, found_after, finding["shrink_seconds"], size)
        if findings:
            return Outcome("error", checks[0])
        return Outcome("missed", search_seconds=backends[0]["seconds"])


def print_totals(label: str, outcomes: list[Outcome]) -> None:
    results = [each.result for each in outcomes]
    others = (f"{results.count(each)} {each}" for each in ("late", "missed", "error"))
    print(f"{label:<13} {results.count('found')} of {len(results)} found; {', '.join(others)}")


def main() -> int:
    faults = all_faults()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*(fault.name for fault in faults), *sorted({fault.kind for fault in faults})]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="faults or kinds")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], help="default: 1")
    parser.add_argument("--jobs", type=int, default=1, help="searches side by side (default: 1)")
    parser.add_argument("--time", type=float, default=120, help="seconds a search (default: 120)")
    args = parser.parse_args()
    if args.jobs < 1 or args.time <= 0:
        parser.error("--jobs and --time must be positive")

    chosen = [each for each in faults if not args.only or {each.name, each.kind} & {*args.only}]
    runs = list(product(chosen, args.seeds))
    by_kind: dict[str, list[Outcome]] = {}
    print(LINE.format(*HEADER), flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        searched = pool.map(lambda run: search(*run, args.time), runs)
        for (fault, seed), outcome in zip(runs, searched, strict=True):
            by_kind.setdefault(fault.kind, []).append(outcome)
            figures = (
                "-" if figure is None else f"{figure:,.{digits}f}"
                for figure, digits in zip(outcome[2:], (1, 1, 0), strict=True)
            )
            print(LINE.format(fault.kind, fault.name, seed, *outcome[:2], *figures), flush=True)

    print()
    for kind, outcomes in by_kind.items():
        print_totals(kind, outcomes)
    outcomes = [outcome for each in by_kind.values() for outcome in each]
    print_totals("all", outcomes)
    searching = sum(each.search_seconds or 0 for each in outcomes)
    shrinking = sum(each.shrink_seconds or 0 for each in outcomes)
    largest = max(each.fixture_bytes or 0 for each in outcomes)
    print(f"{searching:,.0f} s of search, {shrinking:,.0f} s of shrinking")
    print(f"largest fixture: {largest:,} bytes")
    return 2 if any(each.result == "error" for each in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
