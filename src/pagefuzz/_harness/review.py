"""What the checks share: which memory changed, and how far each answer is from the oracle's.

Each is computed for the whole scenario on the device, and read back with one sync.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness.answers import OracleCall, Unanswered, calls_by_step, calls_by_stretch
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.frames import changed
from pagefuzz._harness.recording import Recording
from pagefuzz._verdict import Diagnosis, Verdict
from pagefuzz.oracle._bound import error_ratio
from pagefuzz.oracle._cache import differs
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import features_of

# Takes the check, the step, the layer, and each token and head's error as a share of the bound.
Diagnose = Callable[[Recording, str, int, Layer, Tensor], Diagnosis | None]


@dataclass(frozen=True)
class Comparison:
    # "unreturned" is `out`, where the backend returned another tensor.
    subject: Literal["output", "unreturned", "lse"]
    call: OracleCall
    actual: Tensor
    exact: Tensor
    bound: Tensor

    def ratio(self) -> Tensor:
        return error_ratio(self.actual, self.exact, self.bound)


class Writes(NamedTuple):
    # Steps that wrote past a tensor of the backend's own.
    overran: list[int]
    # The first step that changed other memory: its frame, or else this cache.
    damaged_step: int | None
    damaged_cache: GuardedCache | None
    # Each (step, layer) that wrote to `out` and returned another tensor.
    unreturned: set[tuple[int, int]]


class Answers(NamedTuple):
    # The counts, and no failures.
    verdict: Verdict
    wrong: list[Comparison]
    oracle_was_hit: bool = False


class Review:
    def __init__(self, recording: Recording, literal: bool, diagnose: Diagnose | None) -> None:
        self.recording, self.literal, self.diagnose = recording, literal, diagnose
        self.inputs, ending = recording.stage.inputs, recording.ending
        # After a fault, the device answers nothing.
        self.observed = [] if ending and not ending.refusal else recording.observed

    @cached_property
    def writes(self) -> Writes:
        flags = [
            torch.stack([seen.overruns.found(), self._frame_changed(step), *seen.wrong_caches])
            for step, seen in enumerate(self.observed)
        ]
        writes, caches = Writes([], None, None, set()), self.recording.caches.values()
        for step, (overran, frame_changed, *wrong_caches) in enumerate(_to_host(flags)):
            writes.overran.extend([step] * overran)
            if frame_changed and self.observed[step].returned:
                writes.unreturned.update((step, layer) for layer in self._wrote_to_out(step))
                frame_changed = bool(self._frame_changed(step, all_outs=True))
            if frame_changed:
                return writes._replace(damaged_step=step)
            for cache, is_wrong in zip(caches, wrong_caches, strict=True):
                if is_wrong:
                    return writes._replace(damaged_step=step, damaged_cache=cache)
        return writes

    def _frame_changed(self, step: int, all_outs: bool = False) -> Tensor:
        """An `out` that was not returned is mostly untouched, so at first it counts as an input."""
        image, seen = self.recording.stage.steps[step].image, self.observed[step]
        for layer, tensors in image.layers.items():
            if all_outs or layer not in seen.returned:
                tensors.out.copy_(seen.frame.out(layer))
        return differs(seen.frame.ints, image.ints) | differs(seen.frame.floats, image.floats)

    def _wrote_to_out(self, step: int) -> Iterator[int]:
        image, seen = self.recording.stage.steps[step].image, self.observed[step]
        is_live = image.metadata["slots[0]"] >= 0
        for layer in seen.returned:
            if changed(seen.frame.out(layer), image.out(layer))[is_live].any():
                yield layer

    @cached_property
    def answers(self) -> Answers:
        # Later answers come from damaged memory, so they would only repeat that failure.
        damaged, inputs = self.writes.damaged_step, self.inputs
        steps = len(self.observed) if damaged is None else damaged
        with_lse = {frozenset(seen.lses) for seen in self.observed}
        is_regular = steps == len(inputs.calls) > len(inputs.stretches) and len(with_lse) == 1
        try:
            if is_regular and not self.literal:
                # Many steps at once are quicker, but only one at a time says where one is wrong.
                together = self._compare(calls_by_stretch(inputs))
                if not together.wrong:
                    return together
            return self._compare(calls_by_step(inputs, steps))
        except Unanswered:
            # If the oracle fails on data that the backend never had in reach, the fault is ours.
            for call in calls_by_step(Inputs(inputs.scenario, torch.device("cpu")), steps):
                answer = call.answer(self.recording.supports, self.literal)
                call.require_answered(int(_answered(answer.out)))
            return Answers(Verdict(poisoned=True), [], oracle_was_hit=True)

    def _compare(self, calls: Iterator[OracleCall]) -> Answers:
        comparisons = [each for call in calls for each in self._comparisons(call)]
        outputs = [each for each in comparisons if each.subject == "output"]
        ratios = [each.ratio().max() for each in comparisons]
        numbers = _to_host(ratios + [_answered(each.exact) for each in outputs])
        for each, tokens in zip(outputs, numbers[len(ratios) :], strict=True):
            each.call.require_answered(int(tokens))
        worst = list(zip(comparisons, numbers, strict=False))
        passed = [ratio for each, ratio in worst if each.subject == "output" and ratio <= 1]
        verdict = Verdict(
            calls=sum(len(each.call.steps) for each in outputs),
            lse_calls=sum(len(each.call.steps) for each in comparisons if each.subject == "lse"),
            worst_ratio=max(passed, default=0.0),
        )
        return Answers(verdict, [each for each, ratio in worst if ratio > 1])

    def _comparisons(self, call: OracleCall) -> Iterator[Comparison]:
        def joined(parts: list[Tensor]) -> Tensor:
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self.inputs.device)

        seen, layer = {step: self.observed[step] for step in call.steps}, call.layer.id
        answer = call.answer(self.recording.supports, self.literal)
        out = joined([each.out(layer) for each in seen.values()])
        yield Comparison("output", call, out, answer.out, answer.out_bound)
        if unreturned := [step for step in seen if self._out_counts_too(step, layer)]:
            outs = [(s.frame if step in unreturned else s).out(layer) for step, s in seen.items()]
            yield Comparison("unreturned", call, joined(outs), answer.out, answer.out_bound)
        has_lse = layer in seen[call.steps[0]].lses
        if has_lse and all(feature.judges_lse for feature in features_of(call.layer)):
            lse = joined([each.lses[layer] for each in seen.values()])
            parts = (each[..., None] for each in (lse, answer.lse, answer.lse_bound))
            yield Comparison("lse", call, *parts)

    def _out_counts_too(self, step: int, layer: int) -> bool:
        is_due = self.recording.must_fill_out and layer in self.observed[step].returned
        return is_due or (step, layer) in self.writes.unreturned


def _answered(exact: Tensor) -> Tensor:
    return (exact.sum((1, 2)).abs() < torch.inf).sum()


def _to_host(summaries: list[Tensor]) -> list[Any]:
    return torch.stack(summaries).tolist() if summaries else []
