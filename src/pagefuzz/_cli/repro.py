"""`pagefuzz repro`"""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path
from textwrap import indent

from msgspec.structs import replace

from pagefuzz._cli.cases import failure_now, opened_case
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.text import plural, printable, title
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.proof import run_script, shown_by
from pagefuzz._store.files import blaming, require_writable_file, write_atomically
from pagefuzz._store.ledger import ledger_folder_of, load_ledger
from pagefuzz._verdict import OPT_IN_CHECKS
from pagefuzz._worker.process import OWN_WORK_SECONDS, call

# An intermittent failure is then missed with a chance of about e^-14.
_RUNS_PER_EXPECTED_FAILURE = 14
_MOST_RUNS = 2000


def run(arguments: Namespace) -> Exit:
    path: Path = arguments.path
    output = arguments.output or Path("repro_" + re.sub(r"\W", "_", path.stem) + ".py")
    require_writable_file(output)
    order = _confirmed(arguments)
    failure = order.failure
    print(printable(title(order.spec, failure)), flush=True)
    seconds = OWN_WORK_SECONDS + order.timeout * (1 + len(order.fixture.preceded_by))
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


def _confirmed(arguments: Namespace) -> Order:
    path, ledger = arguments.path, load_ledger(ledger_folder_of(arguments.path))
    with opened_case(arguments) as (fixture, worker):
        failure, info = failure_now(worker, fixture, path, ledger), worker.info
    if failure is None:
        raise UsageError(f"{path} on {info.name}: passed, so there is no failure to show")
    if failure.check in OPT_IN_CHECKS:
        raise UsageError(f"{path}: scripts do not make the opt-in check `{failure.check}`")
    seen = replace(
        fixture,
        backend=info.name,
        version=info.version,
        device=info.device_name,
        torch=info.torch_version,
        failure=failure,
    )
    if info.name != fixture.backend:
        seen = replace(seen, needs=(), shrunk=False)
    rate = fixture.intermittent
    runs = _RUNS_PER_EXPECTED_FAILURE * rate.runs // max(1, rate.failed) if rate else 1
    runs = max(1, min(runs, _MOST_RUNS))
    return Order(info.name, seen, info.device, worker.timeout, runs)


def _save(output: Path, text: str) -> None:
    with blaming(output):
        if output.exists() and output.read_bytes() != text.encode():
            raise UsageError(
                f"{output} exists and differs from the new script; "
                "remove it, or name another file with --output"
            )
    write_atomically(output, text)


def _summary(output: Path, script: Script, shown: str) -> str:
    lines = [f"Wrote {output}: {plural(len(script.text.splitlines()), 'line')}, {script.data}."]
    if script.copied_files:
        lines.append(f"It holds a copy of code from {', '.join(script.copied_files)}.")
    lines.append(f"Run without pagefuzz, it failed in the same way:\n  {shown}")
    command = shlex.join(["python", f"./{output}" if str(output)[0] == "-" else str(output)])
    if script.python_path:
        command = f"PYTHONPATH={shlex.quote(os.pathsep.join(script.python_path))} {command}"
    return "\n".join([*lines, f"Run it: {command}"])
