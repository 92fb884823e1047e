"""Plays one workload to an engine in this process, and judges it."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from pagefuzz._engines.clients import Clients
from pagefuzz._engines.incident import incident_of
from pagefuzz._engines.judge import Judgement, judge
from pagefuzz._engines.known import known_defect
from pagefuzz._engines.protocol import Engine, Result, Setup
from pagefuzz._engines.scripts import Scripts
from pagefuzz._engines.trace import Trace
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._harness.device import is_out_of_memory, refused_allocations
from pagefuzz._logs import portable
from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._verdict import Failure, Phase
from pagefuzz.scenario._workload import Workload


def run_workload(
    engine: Engine,
    setup: Setup,
    workload: Workload,
    defects: Sequence[EngineDefect],
    tell: Callable[[Phase], None],
) -> Result:
    probe, facts = engine.probe, engine.facts
    if workload.tokens > probe.blank or workload.longest > facts.max_context:
        raise UsageError(
            f"the workload has {workload.tokens:,} tokens and a request of {workload.longest:,}; "
            f"this engine takes {probe.blank:,} and {facts.max_context:,}"
        )
    scripts = Scripts(workload)
    probe.load(scripts, facts)
    try:
        engine.reset(workload.longest, workload.spare_cache)
    except Exception as error:
        raise UsageError(f"the engine's `reset` raised:\n{described(error)}") from None
    clients, refused = Clients(engine, scripts), refused_allocations()

    def known(failure: Failure | None) -> str | None:
        paused = len(clients.paused)
        return known_defect(defects, facts, setup, workload, failure, paused) if failure else None

    try:
        ending = clients.play(tell)
    except Exception as error:
        # What came before a known exception is still judged.
        if not known(ending := _failure_of(error, refused)):
            return Result(ending)
    try:
        trace = Trace(probe, scripts, facts) if probe.batches else None
    except Exception as error:
        # The device is lost, perhaps to the exception that ended the workload.
        trace, loss = None, _failure_of(error, refused)
        ending = ending or loss
    tell(Phase.ORACLE)
    of_clients = [*clients.wrong_answers.values(), *filter(None, [ending])]
    verdict = _first_unknown(judge(trace) if trace else iter([Judgement(0)]), of_clients, known)
    if not verdict.failure:
        verdict = verdict._replace(failure=_unseen(scripts, trace, clients.read))
    if not trace:
        return Result(verdict.failure, known=known(verdict.failure))
    activities = trace.activities()
    activities["aborts"] += clients.aborts
    result = Result(
        verdict.failure,
        int(trace.is_judged.sum()),
        len(trace.batches),
        +activities,
        verdict.worst_ratio,
        is_drained=ending is None,
        known=known(verdict.failure),
    )
    return _with_steps(result, trace, verdict) if result.failure else result


def _unseen(scripts: Scripts, trace: Trace | None, read: dict[int, int]) -> Failure | None:
    """An answer can be right though a batch went unrecorded, and then nothing has judged it."""
    places = trace.places[trace.places != trace.probe.junk] if trace else []
    is_unseen = ~np.isin(scripts.identities, scripts.identities[places])
    for sequence, count in read.items():
        if (unseen := is_unseen[scripts.starts[sequence] :][:count]).any():
            message = f"{scripts.name(sequence)} was answered, but its position {unseen.argmax()} "
            message += "is in no batch: the engine skipped it, or did not call `probe.end`"
            return Failure(check="output", origin="token in no batch", message=message)
    return None


def _first_unknown(
    verdicts: Iterator[Judgement], of_clients: list[Failure], known: Callable[[Failure], object]
) -> Judgement:
    """Layers do not feed one another, so a known defect in one excuses nothing in the others."""
    best = next(verdicts)
    for each in chain([best], verdicts, [Judgement(best.worst_ratio, x) for x in of_clients]):
        if each.failure and not known(each.failure):
            return each
        best = each if each.failure and not best.failure else best
    return best


def _with_steps(result: Result, trace: Trace, verdict: Judgement) -> Result:
    last = len(trace.batches) - 1 if verdict.row is None else int(trace.steps[verdict.row])
    probe, pool = trace.probe, trace.facts.pools[verdict.layer]
    result = result._replace(history=trace.history(last, verdict.row, pool))
    if not verdict.failure or verdict.failure.layer is None:
        return result
    layer, dtype = probe.layers[verdict.layer], str(probe.dtype).removeprefix("torch.")
    size = trace.facts.page_sizes[pool]
    steps = incident_of(trace.batches[: last + 1], layer, dtype, pool, size, trace.facts.backend)
    return result._replace(incident=steps)


def described(error: Exception) -> str:
    return portable("".join(traceback.format_exception(error, limit=-4)).rstrip())


def _failure_of(error: Exception, refused: int) -> Failure:
    """Raises what is no fault of the engine's. `refused` allocations came before the workload."""
    frames = traceback.extract_tb(error.__traceback__)
    # A fault on the device surfaces at any later call, ours too.
    if Path(frames[-1].filename).parent == Path(__file__).parent and "CUDA error" not in str(error):
        raise error
    if is_out_of_memory(error) or refused_allocations() > refused:
        raise ToolError(f"the engine ran out of memory: {error}") from None
    frames_of_engine = [each for each in frames if "/pagefuzz/" not in each.filename]
    kind, place = type(error).__name__, frames[-1]
    return Failure(
        check="error",
        origin=f"{kind} in {Path(place.filename).name}, {place.name}",
        message=f"{kind}: {str(error).strip().partition(chr(10))[0]}",
        log=portable("".join(traceback.format_list(frames_of_engine[-6:]))),
    )
