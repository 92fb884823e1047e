"""Replays a finding in an engine's backend on the kernel beneath it, to say whose fault it is."""

from pathlib import Path

from msgspec.structs import replace

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._store.ledger import Ledger
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.replay import Outcome, replay
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker


def culprit(finding: Finding, kernels: list[Target], ledger: Ledger, timeout: float) -> str:
    """A sentence, from the first of the kernels that takes the case."""
    fixture, reasons = finding.fixture, []
    if fixture.intermittent or fixture.preceded_by:
        return "It was not replayed on the bare kernel, since one run of it would prove nothing."
    # The knobs are the engine's.
    case = replace(fixture, scenario=replace(fixture.scenario, knobs={}))
    for kernel in kernels:
        try:
            with Worker(kernel, timeout) as worker:
                result = replay(worker, case, Path(finding.path), ledger)
        except (Unavailable, UsageError, ToolError) as error:
            reasons.append(f"{kernel.spec}: {str(error).splitlines()[0]}")
            continue
        if result.outcome is Outcome.PASSED:
            return f"It passes on the bare kernel, {kernel.spec}, so look at the engine's glue."
        if result.failure:
            known = f" ({result.detail})" * (result.outcome is Outcome.KNOWN)
            return f"It fails on the bare kernel, {kernel.spec}, too{known}, so look at the kernel."
        reasons.append(f"{kernel.spec}: {result.detail}")
    return f"No bare kernel could replay it ({'; '.join(reasons)})."
