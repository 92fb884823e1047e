"""How soon `pagefuzz engine` finds each fault that is planted in an engine, and how small it gets.

python benchmarks/engines/run.py [FAULT...] [--of sglang] [--seed N] [--engine SPEC] [--flags "..."]
"""

import argparse
import ast
import tempfile
import time
from pathlib import Path

from pagefuzz._engines.search import EngineSearch
from pagefuzz._engines.session import Session
from pagefuzz._engines.text import finding_text
from pagefuzz._settings import Settings

# The same for every fault.
FLAGS = {
    "vllm": "--attention-backend FLASH_ATTN -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY "
    "--max-num-batched-tokens 333 --max-num-seqs 32 --spec-tokens 2",
    "sglang": "--attention-backend fa3 --page-size 16 --chunked-prefill-size 320 "
    "--max-running-requests 32",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--of", choices=list(FLAGS), default="vllm")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--time", type=float, default=120)
    parser.add_argument("--engine")
    parser.add_argument("--flags")
    parser.add_argument("--regressions", default=tempfile.mkdtemp())
    given = parser.parse_args()
    faults = Path(__file__).with_name(f"{given.of}_faults.py")
    functions = (x for x in ast.parse(faults.read_text()).body if isinstance(x, ast.FunctionDef))
    names = [each.name for each in functions if each.decorator_list]
    settings = Settings(
        time=given.time,
        extra_time=0,
        seed=given.seed,
        exitfirst=True,
        regressions=given.regressions,
    )
    flags = tuple((given.flags or FLAGS[given.of]).split())
    with Session(given.engine or f"{faults}:Faulty", flags, settings.timeout) as session:
        flags = session.description.flags
        for name in given.faults or names:
            session.description = session.description._replace(flags=[*flags, f"--fault={name}"])
            measure(name, EngineSearch(session, settings, draws_flags=False))


def measure(name: str, search: EngineSearch) -> None:
    report, started = search.report, time.monotonic()

    def tell(activity: str) -> None:
        if activity != "searching":
            size = "".join(
                f", {len(f.fixture.workload.requests)} requests" for f in report.findings
            )
            counts = f"{report.workloads} workloads in {report.seconds:.1f} s of search{size}"
            print(
                f"{name}, at {time.monotonic() - started:.0f} s: {counts}; {activity}", flush=True
            )

    for finding in search.run(tell):
        print(finding_text(finding))
    tell("found" if report.findings else "MISSED")


if __name__ == "__main__":
    main()
