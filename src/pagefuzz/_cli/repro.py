"""`pagefuzz repro`"""

import os
import re
import shlex
from argparse import Namespace
from pathlib import Path
from textwrap import indent

from msgspec.structs import replace

from pagefuzz._cli.cases import as_it_fails, opened_case
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.text import as_operand, plural, printable, title
from pagefuzz._repro.markdown import markdown
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.proof import run_script, shown_by
from pagefuzz._store.files import blaming, require_writable_file, write_atomically
from pagefuzz._store.ledger import Ledger, ledger_folder_of, load_ledger
from pagefuzz._verdict import OPT_IN_CHECKS
from pagefuzz._worker.process import OWN_WORK_SECONDS, call

# An intermittent failure is then missed with a chance of about e^-14.
_EXPECTED_FAILURES = 14
_MOST_RUNS = 2000


def run(arguments: Namespace) -> Exit:
    path: Path = arguments.path
    output = arguments.output or Path("repro_" + re.sub(r"\W", "_", path.stem) + ".py")
    page = output.with_name(f"{output.name.removesuffix('.py')}.md")
    require_writable_file(output)
    ledger = load_ledger(ledger_folder_of(path))
    order = _confirmed(arguments, ledger)
    print(printable(title(order.spec, order.failure)), flush=True)
    why_long = order.why_long()
    try:
        proof = None if why_long else _proven(order, "short.script")
    except _NotShown:
        proof, why_long = None, "run alone, it did not give the result that the adapter gives"
    except (UsageError, ToolError) as unfit:
        proof, why_long = None, str(unfit)
    try:
        script, shown = proof or _proven(order, "script")
    except _NotShown as ending:
        raise ToolError(
            f"no script was written: {path} fails the check `{order.failure.check}` under "
            f"pagefuzz, but {ending}"
        ) from None
    files = {output: script.text}
    if output.suffix == ".py":
        defect = next((each for each in ledger.defects if each.lists(path)), None)
        files[page] = markdown(order, script, output.name, shown, defect)
    _save(files)
    print(printable(_summary(list(files), script, shown, why_long)))
    return Exit.CLEAN


class _NotShown(ToolError):
    pass


def _proven(order: Order, writer: str) -> tuple[Script, str]:
    """The first of the writer's scripts that fails as it should, and the line that shows it."""
    seconds = OWN_WORK_SECONDS + order.timeout * (1 + len(order.fixture.preceded_by))
    for script in call("write a script", f"pagefuzz._repro.{writer}:scripts", order):
        ending = run_script(script, seconds)
        if shown := shown_by(ending, order.failure, script.says):
            return script, shown
        if ending.status is None:
            break
    last = indent(ending.tail(), "  ")
    raise _NotShown(f"no standalone script failed in that way. The last one ended:\n{last}")


def _confirmed(arguments: Namespace, ledger: Ledger) -> Order:
    path = arguments.path
    with opened_case(arguments) as (fixture, worker):
        fixture, info = as_it_fails(worker, fixture, path, ledger), worker.info
    if (failure := fixture.failure) is None:
        raise UsageError(f"{path} on {info.name}: passed, so there is no failure to show")
    if failure.check in OPT_IN_CHECKS:
        raise UsageError(f"{path}: scripts do not make the opt-in check `{failure.check}`")
    if fixture.scenario.is_indexer:
        raise UsageError(f"{path}: scripts do not run an indexer; send the fixture instead")
    seen = replace(
        fixture,
        backend=info.name,
        version=info.version,
        device=info.device_name,
        torch=info.torch_version,
    )
    if info.name != fixture.backend:
        seen = replace(seen, needs=(), shrunk=False)
    rate = fixture.intermittent
    runs = rate.runs_for(_EXPECTED_FAILURES) if rate else 1
    runs = max(1, min(runs, _MOST_RUNS))
    return Order(info.name, seen, info.device, worker.timeout, runs)


def _save(files: dict[Path, str]) -> None:
    for path, text in files.items():
        with blaming(path):
            if path.is_file() and path.read_bytes() != text.encode():
                raise UsageError(
                    f"{path} exists and differs from the new one; "
                    "remove it, or name another file with --output"
                )
    for path, text in files.items():
        write_atomically(path, text)


def _summary(files: list[Path], script: Script, shown: str, why_long: str | None) -> str:
    output, *pages = files
    lines = [f"Wrote {output}: {plural(len(script.text.splitlines()), 'line')}, {script.data}."]
    if why_long:
        lines.append(f"There is no short script: {why_long}")
    if script.copied_files:
        lines.append(f"It holds a copy of code from {', '.join(script.copied_files)}.")
    lines.append(f"Run without pagefuzz, it failed in the same way:\n  {shown}")
    command = shlex.join(["python", as_operand(str(output))])
    if script.python_path:
        command = f"PYTHONPATH={shlex.quote(os.pathsep.join(script.python_path))} {command}"
    lines += [f"Run it: {command}", *(f"A report to paste, with the script: {x}" for x in pages)]
    return "\n".join(lines)
