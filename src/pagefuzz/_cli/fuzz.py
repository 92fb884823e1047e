"""`pagefuzz fuzz`"""

import random
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pagefuzz._cli.cases import own_backend, print_model_notes
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.outputs import require_writable_files, write_json
from pagefuzz._cli.searches import Searches
from pagefuzz._errors import UsageError
from pagefuzz._report.html import render
from pagefuzz._report.text import printable, summary_text
from pagefuzz._search.options import Options
from pagefuzz._search.results import BackendReport
from pagefuzz._store.files import require_writable, write_atomically
from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import load_ledger
from pagefuzz._store.model_config import read_model
from pagefuzz._values import DEFAULT_SECONDS
from pagefuzz._worker.seats import gpus
from pagefuzz._worker.specs import checked_spec


def run(arguments: Namespace) -> Exit:
    named = list(dict.fromkeys(map(checked_spec, arguments.backend)))
    ledger = load_ledger(arguments.regressions)
    require_writable(arguments.regressions)
    require_writable_files(arguments.json, arguments.report)
    options = _options(arguments)
    if arguments.around:
        case = load_fixture(arguments.around)
        print_model_notes(arguments.around)
        options = replace(options, around=case.scenario)
        if case.backend and not named:
            named = [own_backend(arguments.around, case, "fuzz --around")]
    if arguments.device == "cuda" and not gpus():
        raise UsageError("--device cuda: torch sees no CUDA GPU on this machine")

    searches, stopped = Searches(named, options, ledger), None
    try:
        print(f"seed {options.seed}", flush=True)
        searches.run(arguments.device, arguments.jobs)
    except KeyboardInterrupt:
        stopped = Exit.INTERRUPTED
    except BrokenPipeError:
        stopped = Exit.ERROR
    return _conclude(arguments, searches, options.seed, stopped)


def _options(arguments: Namespace) -> Options:
    model = read_model(arguments.model) if arguments.model else None
    for note in model.notes if model else ():
        print(printable(f"{arguments.model}: {note}"))
    return Options(
        seed=random.randrange(10**6) if arguments.seed is None else arguments.seed,
        seconds=arguments.time or (None if arguments.examples else DEFAULT_SECONDS),
        examples=arguments.examples,
        stream=arguments.shard,
        dtypes=arguments.dtype or ([model.dtype] if model and model.dtype else []),
        head_dims=arguments.head_dim,
        compiles=arguments.compile,
        checks=arguments.check,
        timeout=arguments.timeout,
        regressions=arguments.regressions,
        huge_pools=True,
        model=model.forms if model else None,
    )


def _conclude(arguments: Namespace, searches: Searches, seed: int, stopped: Exit | None) -> Exit:
    """Files come first and none waits on another, since the disk or the reader may be gone."""
    reports, problems = searches.reports(), list[str]()
    for report in reports if stopped else ():
        if not (report.scenarios or report.findings or report.error):
            report.skipped = report.skipped or "the run was interrupted"
    if not stopped and all(report.skipped for report in reports):
        problems.append("nothing was checked, since every backend was skipped")

    @contextmanager
    def noting_problems() -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            problems.append(str(error))

    def status() -> Exit:
        return Exit.ERROR if problems else stopped or _verdict(reports)

    with noting_problems():
        searches.merger.finish()
    with noting_problems():
        if arguments.report:
            write_atomically(arguments.report, render(reports, seed))
    with noting_problems():
        if arguments.json:
            results = {"format": 1, "seed": seed, "exit": status().value, "backends": reports}
            write_json(arguments.json, results)
    searches.announce()
    print(f"\n{summary_text(reports)}", flush=True)
    if problems:
        raise UsageError("\n".join(problems))
    return status()


def _verdict(reports: list[BackendReport]) -> Exit:
    if any(report.problem() for report in reports):
        return Exit.ERROR
    return Exit.FINDING if any(report.findings for report in reports) else Exit.CLEAN
