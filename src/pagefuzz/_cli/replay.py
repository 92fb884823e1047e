"""`pagefuzz replay`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pagefuzz._cli.cases import own_backend, print_model_notes
from pagefuzz._cli.engine import replay_on_engine
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.text import not_replayed, plural, printable, replay_text, with_advice
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.fixture_paths import fixture_paths
from pagefuzz._store.incident_faults import MetadataFault
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.replay import Outcome, Replayed, replay
from pagefuzz._triage.runner import Runner
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker


def run(arguments: Namespace) -> Exit:
    named = list(dict.fromkeys(map(checked_spec, arguments.backend)))
    places = arguments.paths or [Path(arguments.settings.regressions)]
    fixtures, outcomes, errors = dict[Path, Fixture](), Counter[Outcome](), list[str]()
    for path in fixture_paths(places):
        try:
            fixtures[path] = load_fixture(path)
        except MetadataFault as fault:
            outcomes[Outcome.UNSOUND] += 1
            print(printable(str(fault)))
        except UsageError as error:
            errors.append(str(error))
    workloads = fixture_paths(places, of_engines=True)
    if not (fixtures or outcomes or errors or workloads):
        raise UsageError(f"no fixtures (*.json, *.toml) under {', '.join(map(str, places))}")
    folders = {path: ledger_folder_of(path) for path in fixtures}
    ledgers = {folder: load_ledger(folder) for folder in set(folders.values())}

    work, configured = dict[str, list[Path]](), arguments.settings.backends
    for path, fixture in fixtures.items():
        specs = named or (fixture.backend is None and list(map(checked_spec, configured)))
        for spec in specs or [own_backend(path, fixture, "replay", configured)]:
            work.setdefault(spec, []).append(path)
        print_model_notes(path)

    def show(spec: str, path: Path, result: Replayed) -> None:
        outcomes[result.outcome] += 1
        print(replay_text(spec, path, fixtures[path], with_advice(result)), flush=True)

    for spec, paths in work.items():
        try:
            with _runner(Target(spec, arguments.settings.device), arguments) as runner:
                for path in paths:
                    show(spec, path, replay(runner, fixtures[path], path, ledgers[folders[path]]))
                print(printable(f"not tested on {spec}: {not_replayed(runner.info)}"))
        except Unavailable as reason:
            if named:
                errors.append(reason.of(spec))
            for path in () if named else paths:
                show(spec, path, Replayed(Outcome.SKIPPED, str(reason)))
        except (UsageError, ToolError) as error:
            # One broken library must not keep the other backends from being checked.
            errors.append(str(error))

    for path in workloads:
        if named and not arguments.engine:
            outcomes[Outcome.SKIPPED] += 1
            print(printable(f"{path}: skipped (it is a whole engine's; leave out --backend)"))
            continue
        try:
            outcomes[replay_on_engine(path, arguments.engine, arguments.settings.timeout)] += 1
        except (UsageError, ToolError) as error:
            errors.append(str(error))

    if outcomes:
        print("\n" + "; ".join(f"{count} {outcome.value}" for outcome, count in outcomes.items()))
    if outcomes[Outcome.UNJUDGED]:
        errors.append(f"{plural(outcomes[Outcome.UNJUDGED], 'fixture')} could not be judged")
    if set(outcomes) == {Outcome.SKIPPED}:
        errors.append("nothing was checked, since every fixture was skipped")
    if errors:
        raise UsageError("\n".join(errors))
    failed = outcomes.keys() & {Outcome.FAILED, Outcome.UNEXPECTEDLY_PASSED, Outcome.UNSOUND}
    return Exit.FINDING if failed else Exit.CLEAN


@contextmanager
def _runner(target: Target, arguments: Namespace) -> Iterator[Runner]:
    if arguments.in_process:
        from pagefuzz._worker.host import Host

        yield Host(target)
    else:
        with Worker(target, arguments.settings.timeout) as worker:
            yield worker
