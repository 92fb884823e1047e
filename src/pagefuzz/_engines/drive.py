"""Plays one workload to an engine in this process, and judges it."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from pagefuzz._engines.incident import incident_of
from pagefuzz._engines.judge import Judgement, judge
from pagefuzz._engines.known import known_defect
from pagefuzz._engines.protocol import Engine, Result, Setup
from pagefuzz._engines.scripts import Scripts
from pagefuzz._engines.trace import Trace
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._harness.device import is_out_of_memory
from pagefuzz._logs import portable
from pagefuzz._store.engine_defects import EngineDefect
from pagefuzz._verdict import Failure, Phase
from pagefuzz.scenario._workload import Workload

# An engine that has work may take a few steps to reach the model or to hand over an answer.
_IDLE_STEPS = 50


def run_workload(
    engine: Engine,
    setup: Setup,
    workload: Workload,
    defects: Sequence[EngineDefect],
    tell: Callable[[Phase], None],
) -> Result:
    probe, facts = engine.probe, engine.facts
    known = partial(known_defect, defects, facts, setup, workload)
    if workload.tokens > probe.blank or workload.longest > facts.max_context:
        raise UsageError(
            f"the workload has {workload.tokens:,} tokens and a request of {workload.longest:,}; "
            f"this engine takes {probe.blank:,} and {facts.max_context:,}"
        )
    scripts = Scripts(workload)
    probe.load(scripts, facts)
    engine.reset(workload.longest, workload.spare_cache)
    clients = _Clients(engine, scripts)
    try:
        stall = clients.play(tell)
        of_clients = [*clients.wrong_answers.values(), *filter(None, [stall])]
        if not probe.batches:
            return Result(next(iter(of_clients), None))
        trace = Trace(probe, scripts, facts)
    except Exception as error:
        # A fault on the device surfaces at any later call, ours too.
        if _is_ours(error) and "CUDA error" not in str(error):
            raise
        if is_out_of_memory(error):
            raise ToolError(f"the engine ran out of memory: {error}") from None
        return Result(failure := _failure_of(error), known=known(failure))
    tell(Phase.ORACLE)
    verdict = _first_unknown(judge(trace), of_clients, known)
    activities = trace.activities()
    activities["aborts"] += clients.aborts
    result = Result(
        verdict.failure,
        int(trace.is_judged.sum()),
        len(trace.batches),
        +activities,
        verdict.worst_ratio,
        is_drained=stall is None,
        known=known(verdict.failure) if verdict.failure else None,
    )
    return _with_steps(result, trace, verdict) if result.failure else result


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


class _Clients:
    def __init__(self, engine: Engine, scripts: Scripts) -> None:
        self._engine, self._scripts, self.aborts = engine, scripts, 0
        # The first of each origin.
        self.wrong_answers: dict[str, Failure] = {}
        self._aborted: set[int] = set()
        # By sequence that is still owed tokens, how many it has.
        self._owed: dict[int, int] = {}

    def play(self, tell: Callable[[Phase], None]) -> Failure | None:
        """Until every request is answered, or the engine stalls."""
        engine, workload = self._engine, self._scripts.workload
        events = [(each.arrival, 0, index) for index, each in enumerate(workload.requests)]
        events += [
            (each.arrival + each.abort_after, 1, index)
            for index, each in enumerate(workload.requests)
            if each.abort_after is not None
        ]
        events.sort(reverse=True)
        step = idle = fruitless = 0
        while events or self._owed or engine.is_busy():
            tell(Phase.BACKEND)
            if events and not (self._owed or engine.is_busy()):
                step = events[-1][0]
            while events and events[-1][0] <= step:
                _, is_abort, index = events.pop()
                (self._abort if is_abort else self._add)(index)
                idle = fruitless = 0
            batches, before = len(engine.probe.batches), dict(self._owed)
            for sequence, answer in engine.step():
                self._receive(sequence, answer)
            step += 1
            idle = idle + 1 if len(engine.probe.batches) == batches else 0
            fruitless = fruitless + 1 if self._owed == before else 0
            if idle > _IDLE_STEPS or fruitless > _IDLE_STEPS + workload.tokens:
                return self._stalled("runs no batch" if idle else "gives no token")
        return None

    def _add(self, index: int) -> None:
        request, sequences = self._scripts.workload.requests[index], self._scripts.sequences[index]
        self._owed |= dict.fromkeys(sequences, 0)
        prompt = self._scripts.of(sequences[0])[: request.prompt]
        self._engine.add(sequences, prompt, request.answer)

    def _abort(self, index: int) -> None:
        sequences = self._scripts.sequences[index]
        if [each for each in sequences if self._owed.pop(each, None) is not None]:
            self.aborts += 1
            self._aborted.update(sequences)
            self._engine.abort(sequences)

    def _receive(self, sequence: int, answer: Sequence[int]) -> None:
        request, _ = self._scripts.owners[sequence]
        right = self._scripts.of(sequence)[request.prompt :]
        if list(answer) != right[: len(answer)]:
            pairs = enumerate(zip(answer, [*right, None], strict=False))
            at, (got, due) = next(each for each in pairs if each[1][0] != each[1][1])
            message = f"token {at} of the answer to {self._scripts.name(sequence)} is {got}, "
            message += f"past its limit of {at}" if due is None else f"but the model chose {due}"
            is_late = due is None and sequence in self._aborted
            origin = "answer past its limit, after an abort" if is_late else "answer"
            failure = Failure(check="output", origin=origin, message=message)
            self.wrong_answers.setdefault(origin, failure)
        if len(answer) >= len(right):
            self._owed.pop(sequence, None)
        elif sequence in self._owed:
            self._owed[sequence] = len(answer)

    def _stalled(self, symptom: str) -> Failure:
        owed = self._scripts.name(min(self._owed)) if self._owed else None
        cause = f"{owed} is unanswered" if owed else "it says that it is busy"
        return Failure(check="hang", origin=symptom, message=f"the engine {symptom}, but {cause}")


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


def _is_ours(error: Exception) -> bool:
    return (
        Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent == Path(__file__).parent
    )


def _failure_of(error: Exception) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)
    frames_of_engine = [each for each in frames if "/pagefuzz/" not in each.filename]
    kind, place = type(error).__name__, frames[-1]
    return Failure(
        check="error",
        origin=f"{kind} in {Path(place.filename).name}, {place.name}",
        message=f"{kind}: {str(error).strip().partition(chr(10))[0]}",
        log=portable("".join(traceback.format_list(frames_of_engine[-6:]))),
    )
