"""`pagefuzz repro`"""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path
from textwrap import indent

from msgspec.structs import replace

from pagefuzz._cli.cases import own_backend, print_model_notes
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.text import plural, printable, title, with_advice
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.proof import run_script, shown_by
from pagefuzz._store.files import blaming, require_writable_file, write_atomically
from pagefuzz._store.fixture import Fixture, load_fixture
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._triage.replay import replay
from pagefuzz._verdict import OPT_IN_CHECKS, PROTOCOL
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.process import OWN_WORK_SECONDS, call
from pagefuzz._worker.specs import checked_spec
from pagefuzz._worker.worker import Worker

# An intermittent failure is then missed with a chance of about e^-14.
_RUNS_PER_EXPECTED_FAILURE = 14
_MOST_RUNS = 2000


def run(arguments: Namespace) -> Exit:
    path: Path = arguments.path
    fixture = load_fixture(path)
    spec = (
        checked_spec(arguments.backend)
        if arguments.backend
        else own_backend(path, fixture, "repro", arguments.settings.backends)
    )
    output = arguments.output or Path("repro_" + re.sub(r"\W", "_", path.stem) + ".py")
    require_writable_file(output)
    print_model_notes(path)

    order = _confirm(
        path, fixture, Target(spec, arguments.settings.device), arguments.settings.timeout
    )
    failure = order.failure
    print(printable(title(spec, failure)), flush=True)
    seconds = OWN_WORK_SECONDS + order.timeout * (1 + len(fixture.preceded_by))
    for script in call("write a script", "pagefuzz._repro.script:scripts", order):
        ending = run_script(script, seconds)
        if shown := shown_by(ending, failure):
            _save(output, script.text)
            print(printable(_summary(output, script, shown)))
            return Exit.CLEAN
        if ending.status is None:
            break
    raise ToolError(
        f"no script was written: {path} fails the check `{failure.check}` under pagefuzz, but no "
        f"standalone script failed in that way. The last one ended:\n{indent(ending.tail(), '  ')}"
    )


def _confirm(path: Path, fixture: Fixture, target: Target, timeout: float) -> Order:
    """The script must show what the backend does here and now, whatever the file recorded."""
    folder = ledger_folder_of(path)
    ledger = load_ledger(folder)
    try:
        with Worker(target, timeout) as worker:
            result, info = with_advice(replay(worker, fixture, path, ledger)), worker.info
    except Unavailable as reason:
        raise UsageError(f"{target.spec} cannot run here: {reason}") from None
    if result.failure is None:
        outcome = result.outcome.value + f" ({result.detail})" * bool(result.detail)
        raise UsageError(f"{path} on {target.spec}: {outcome}, so there is no failure to show")
    if result.failure.check in OPT_IN_CHECKS:
        raise UsageError(f"{path}: scripts do not make the opt-in check `{result.failure.check}`")
    if result.failure.origin == PROTOCOL:
        raise UsageError(
            f"{target.spec} breaks the adapter protocol, which is no defect of its library: "
            f"{result.failure.message}"
        )
    seen = replace(
        fixture,
        backend=target.spec,
        version=info.version,
        device=info.device_name,
        torch=info.torch_version,
        failure=result.failure,
    )
    if target.spec != fixture.backend:
        seen = replace(seen, needs=(), shrunk=False)
    rate = fixture.intermittent
    runs = _RUNS_PER_EXPECTED_FAILURE * rate.runs // max(1, rate.failed) if rate else 1
    runs = max(1, min(runs, _MOST_RUNS))
    return Order(spec=target.spec, fixture=seen, device=info.device, timeout=timeout, runs=runs)


def _save(output: Path, text: str) -> None:
    with blaming(output):
        if output.exists() and output.read_bytes() != text.encode():
            raise UsageError(
                f"{output} exists and differs from the new script; "
                "remove it, or name another file with --output"
            )
    write_atomically(output, text)


def _summary(output: Path, script: Script, shown: str) -> str:
    path = [f"PYTHONPATH={shlex.quote(os.pathsep.join(script.python_path))}"] * bool(
        script.python_path
    )
    file = f"./{output}" if str(output).startswith("-") else str(output)
    copied = [f"It holds a copy of code from {', '.join(script.copied_files)}."]
    return "\n".join(
        [
            f"Wrote {output}: {plural(script.text.count(chr(10)), 'line')}, {script.data}.",
            *copied * bool(script.copied_files),
            f"Run without pagefuzz, it failed in the same way:\n  {shown}",
            f"Run it: {' '.join([*path, 'python', shlex.quote(file)])}",
        ]
    )
