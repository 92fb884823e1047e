"""Sends a workload's requests to an engine, and checks the answers."""

from collections.abc import Callable, Sequence

from pagefuzz._engines.protocol import Engine
from pagefuzz._engines.scripts import Scripts
from pagefuzz._verdict import Failure, Phase

# An engine that has work may take a few steps to reach the model or to hand over an answer.
_IDLE_STEPS = 50


class Clients:
    def __init__(self, engine: Engine, scripts: Scripts) -> None:
        self._engine, self._scripts, self.aborts = engine, scripts, 0
        # The first of each origin.
        self.wrong_answers: dict[str, Failure] = {}
        # By sequence, how many of its tokens the model must have been given for its answer so far.
        self.read: dict[int, int] = {}
        # Requests that had reached the model, and then sat out a step.
        self.paused: set[int] = set()
        self._begun: set[int] = set()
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
            self._note_pauses(
                [each for new, _ in engine.probe.batches[batches:] for each in new.names]
            )
            step += 1
            idle = idle + 1 if len(engine.probe.batches) == batches else 0
            fruitless = fruitless + 1 if self._owed == before else 0
            if idle > _IDLE_STEPS or fruitless > _IDLE_STEPS + workload.tokens:
                return self._stalled("runs no batch" if idle else "gives no token")
        return None

    def _note_pauses(self, batched: Sequence[int]) -> None:
        owners = self._scripts.owners
        self._begun.update(owners[each][0].id for each in batched)
        self.paused |= self._begun & {owners[each][0].id for each in self._owed.keys() - batched}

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
        elif answer:
            self.read[sequence] = request.prompt + len(answer) - 1
        if len(answer) >= len(right):
            self._owed.pop(sequence, None)
        elif sequence in self._owed:
            self._owed[sequence] = len(answer)

    def _stalled(self, symptom: str) -> Failure:
        owed = self._scripts.name(min(self._owed)) if self._owed else None
        cause = f"{owed} is unanswered" if owed else "it says that it is busy"
        return Failure(check="hang", origin=symptom, message=f"the engine {symptom}, but {cause}")
