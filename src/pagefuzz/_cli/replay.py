"""`pagefuzz replay`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pagefuzz._cli.cases import own_backend, print_model_notes, with_advice
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import UsageError
from pagefuzz._report.text import replay_text
from pagefuzz._store.fixture import fixture_paths, load_fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.replay import Outcome, Replayed, replay
from pagefuzz._triage.runner import Runner
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker


def run(arguments: Namespace) -> Exit:
    named = list(dict.fromkeys(map(checked_spec, arguments.backend)))
    places = arguments.paths or [Path("regressions")]
    fixtures = {path: load_fixture(path) for path in fixture_paths(places)}
    if not fixtures:
        raise UsageError(f"no fixtures (*.json, *.toml) under {', '.join(map(str, places))}")
    folders = {path: ledger_folder_of(path) for path in fixtures}
    ledgers = {folder: load_ledger(folder) for folder in set(folders.values())}

    work: dict[str, list[Path]] = {}
    for path, fixture in fixtures.items():
        for spec in named or [own_backend(path, fixture, "replay")]:
            work.setdefault(spec, []).append(path)
        print_model_notes(path)

    outcomes: Counter[Outcome] = Counter()

    def show(spec: str, path: Path, result: Replayed) -> None:
        outcomes[result.outcome] += 1
        print(replay_text(spec, path, fixtures[path], with_advice(result)), flush=True)

    for spec, paths in work.items():
        try:
            with _runner(Target(spec, arguments.device), arguments) as runner:
                for path in paths:
                    folder = folders[path]
                    show(spec, path, replay(runner, fixtures[path], path, ledgers[folder]))
        except Unavailable as reason:
            if named:
                raise UsageError(f"{spec} cannot run here: {reason}") from None
            for path in paths:
                show(spec, path, Replayed(Outcome.SKIPPED, str(reason)))

    print("\n" + "; ".join(f"{count} {outcome.value}" for outcome, count in outcomes.items()))
    if outcomes[Outcome.FAILED] or outcomes[Outcome.UNEXPECTEDLY_PASSED]:
        return Exit.FINDING
    if set(outcomes) == {Outcome.SKIPPED}:
        raise UsageError("nothing was checked, since every fixture was skipped")
    return Exit.CLEAN


@contextmanager
def _runner(target: Target, arguments: Namespace) -> Iterator[Runner]:
    if arguments.in_process:
        from pagefuzz._worker.host import Host

        yield Host(target)
    else:
        with Worker(target, arguments.timeout) as worker:
            yield worker
