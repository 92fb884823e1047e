"""`pagefuzz selftest`"""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.files import write_json
from pagefuzz._selftest.bench import Bench, inventory
from pagefuzz._selftest.planted._catalog import Planted
from pagefuzz._selftest.results import Measured, Totals
from pagefuzz._selftest.table import Table, totals_text
from pagefuzz._spelling import did_you_mean
from pagefuzz._store.files import require_writable_file
from pagefuzz.backends._registry import PLANTED_PREFIX

_DEFAULT_SEED = 1


def run(arguments: Namespace) -> Exit:
    if arguments.json:
        require_writable_file(Path(arguments.json))
    everything, has_gpu = inventory()
    if arguments.device == "cuda" and not has_gpu:
        raise UsageError("--device cuda: torch sees no CUDA GPU on this machine")
    chosen = _chosen(everything, arguments.only)
    seeds = list(dict.fromkeys(arguments.seed or [_DEFAULT_SEED]))
    outcomes, table = list[Measured](), Table(chosen)
    early_end: Exit | None = None
    with Progress() as progress, tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            folder=Path(folder),
            use_gpu=has_gpu and arguments.device != "cpu",
            seconds=arguments.time,
            examples=arguments.examples,
        )

        def show(planted: Planted, activity: str) -> None:
            progress.show(f"{planted.name} ({len(outcomes) + 1} of {len(chosen)}): {activity}")

        try:
            for planted in chosen:
                outcome = Measured(backend=planted, skipped=bench.why_skipped(planted))
                if not outcome.skipped:
                    outcome.searches = [
                        bench.search(planted, seed, partial(show, planted)) for seed in seeds
                    ]
                    if not any(search.error for search in outcome.searches):
                        show(planted, "running the baseline")
                        outcome.baseline = bench.baseline(planted)
                outcomes.append(outcome)
                progress.print(table.text(outcome))
        except KeyboardInterrupt:
            early_end = Exit.INTERRUPTED
        except ToolError as error:
            progress.print(f"{chosen[len(outcomes)].name}: {error}")
            early_end = Exit.ERROR

    totals = Totals.of(outcomes)
    print(f"\n{totals_text(totals)}")
    status = early_end or exit_status(totals)
    if arguments.json:
        results = {"format": 1, "exit": status.value, "totals": totals, "backends": outcomes}
        write_json(Path(arguments.json), results)
    if totals.skipped == len(chosen):
        raise UsageError("nothing was checked, since every backend was skipped")
    return status


def exit_status(totals: Totals) -> Exit:
    if totals.errors or not (totals.faults or totals.correct_backends):
        return Exit.ERROR
    return Exit.CLEAN if totals.passed else Exit.FINDING


def _chosen(everything: Sequence[Planted], wanted: Sequence[str]) -> list[Planted]:
    for part in wanted:
        if not any(part in each.name for each in everything):
            names = [each.name.removeprefix(PLANTED_PREFIX) for each in everything]
            hint = did_you_mean(part.removeprefix(PLANTED_PREFIX), names)
            raise UsageError(f"--only: no planted backend has {part!r} in its name{hint}")
    return [each for each in everything if any(part in each.name for part in wanted or [""])]
