"""What the checks share: which memory changed, and how far each answer is from the oracle's.

Each is computed for the whole stretch on the device, and read back with one sync.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.upload import upload
from pagefuzz._harness.answers import WrongElement, wrong_element
from pagefuzz._harness.buffers import UNWRITTEN_BITS
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.indexer import IndexedLayer
from pagefuzz._harness.recording import Recording
from pagefuzz._verdict import Diagnosis, Verdict
from pagefuzz.oracle import _batched
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import features_of

# Takes the check, the step, the layer, and each token and head's error as a share of the bound.
Diagnose = Callable[[Recording, str, int, Layer, Tensor], Diagnosis | None]
# "unreturned" is `out`, where the backend returned another tensor.
Subject = Literal["output", "unreturned", "lse"]
# Of each subject, this many wrong calls are reported. Fewer are if their rows' keys are many.
_MOST_WRONG_CALLS, _MOST_KEY_ELEMENTS = 32, 2**24


class Writes(NamedTuple):
    # Steps that wrote past a tensor of the backend's own.
    overran: list[int]
    # The first step that changed other memory: its frame, or else this cache.
    damaged_step: int | None = None
    frame_change: list[int] | None = None
    damaged_cache: GuardedCache | None = None


class _Comparison(NamedTuple):
    subject: Subject
    layer: Layer
    actual: Tensor
    # `[tokens, q_heads]`
    ratios: Tensor
    # Whether it counts, for each step.
    is_due: list[bool]


class WrongCall(NamedTuple):
    subject: Subject
    step: int
    layer: Layer
    # The worst query and head. `token` counts over all steps, and `ratios` covers this step's.
    token: int
    head: int
    element: WrongElement
    ratios: np.ndarray
    # The step's.
    actual: Tensor


class Answers(NamedTuple):
    # The counts, and no failures.
    verdict: Verdict
    wrong: list[WrongCall]
    oracle_was_hit: bool = False


class Review:
    def __init__(self, recording: Recording, explain: bool, diagnose: Diagnose | None) -> None:
        self.recording, self.explain, self.diagnose = recording, explain, diagnose
        # By step and layer.
        self.diagnoses: dict[tuple[int, int], Diagnosis | None] = {}
        self.inputs, ending = recording.stage.inputs, recording.ending
        # After a fault, the device answers nothing.
        is_lost = ending and (ending.poisoned or ending.out_of_memory)
        self.observed = {} if is_lost else recording.observed

    @cached_property
    def writes(self) -> Writes:
        damages = {step: seen.damage for step, seen in self.observed.items() if seen.damage}
        numbers = [
            torch.cat([each.change, each.overruns.found()[None], each.wrong_caches])
            for each in damages.values()
        ]
        overran, by_step = list[int](), torch.stack(numbers).tolist() if numbers else []
        for step, (index, actual, given, has_overrun, *wrong) in zip(damages, by_step, strict=True):
            overran += [step] * has_overrun
            if actual != given:
                return Writes(overran, step, frame_change=[index, actual, given])
            for cache, is_wrong in zip(self.recording.caches.values(), wrong, strict=True):
                if is_wrong:
                    return Writes(overran, step, damaged_cache=cache)
        return Writes(overran)

    @cached_property
    def _steps(self) -> range:
        """Later answers come from damaged memory, so they would only repeat that failure."""
        start, damaged = self.recording.stretch.steps.start, self.writes.damaged_step
        return range(start, start + len(self.observed) if damaged is None else damaged)

    @cached_property
    def indexed(self) -> list[IndexedLayer]:
        layers = self.inputs.layers if self.inputs.scenario.is_indexer and self._steps else ()
        return [IndexedLayer(self.recording, self._steps, layer) for layer in layers]

    @cached_property
    def answers(self) -> Answers:
        if not self._steps:
            return Answers(Verdict(), [])
        if self.indexed:
            ratios = np.concatenate([x for each in self.indexed for x in each.ratios.values()])
            calls, passing = len(self._steps) * len(self.indexed), ratios[ratios <= 1]
            return Answers(Verdict(calls=calls, worst_ratio=float(passing.max(initial=0))), [])
        comparisons = list(self._comparisons())
        ratios = self._of_live_tokens([each.ratios for each in comparisons])
        heads = np.cumsum([0, *(each.layer.q_heads for each in comparisons)])
        worst = np.maximum.reduceat(self._by_step(ratios), heads[:-1], 1)
        is_due = np.array([each.is_due for each in comparisons]).T
        subjects = np.array([each.subject for each in comparisons])
        wrong, spent = list[WrongCall](), dict.fromkeys(subjects.tolist(), 0)
        for index, number in np.argwhere((worst > 1) & is_due).tolist():
            each = comparisons[number]
            if spent[each.subject] < _MOST_KEY_ELEMENTS:
                own = ratios[:, heads[number] : heads[number + 1]]
                if not (call := self._confirmed(each, self._steps[index], own)):
                    return Answers(Verdict(poisoned=True), wrong, oracle_was_hit=True)
                wrong.append(call)
                keys = self.inputs.rows.kv_lens[self.inputs.rows.of_token[call.token]]
                elements = keys * each.layer.kv_heads * each.layer.head_dim
                spent[each.subject] += max(elements, _MOST_KEY_ELEMENTS // _MOST_WRONG_CALLS)
            else:
                # It is not reported, so it must not count as checked if the others are excused.
                is_due[index, number] = False
        of_outputs = worst[:, subjects == "output"]
        verdict = Verdict(
            calls=int(is_due[:, subjects == "output"].sum()),
            lse_calls=int(is_due[:, subjects == "lse"].sum()),
            worst_ratio=float(of_outputs.max(initial=0, where=of_outputs <= 1)),
        )
        return Answers(verdict, wrong)

    def _confirmed(self, each: _Comparison, step: int, ratios: np.ndarray) -> WrongCall | None:
        """None if the answer is right after all, so that the device's data must have changed."""
        start, own = self._tokens.start, self.inputs.rows.tokens(range(step, step + 1))
        ratios = ratios[own.start - start : own.stop - start]
        offset, head = divmod(int(ratios.argmax()), ratios.shape[1])
        token, supports = own.start + offset, self.recording.supports
        actual = each.actual[token - start, head]
        element = wrong_element(self.inputs.on_cpu, supports, each.layer, token, head, actual)
        of_step = each.actual[own.start - start : own.stop - start]
        place = (each.subject, step, each.layer, token, head)
        return element and WrongCall(*place, element, ratios, of_step)

    def largest(self, wrong: WrongCall) -> tuple[float, float] | None:
        """The call's largest error and output. The element furthest past its bound may be tiny."""
        inputs, layer = self.inputs, wrong.layer
        tokens = inputs.rows.tokens(range(wrong.step, wrong.step + 1))
        call = inputs.oracle_call(layer, tokens, inputs.queries(layer, tokens))
        live = upload(inputs.rows.of_token[tokens] >= 0, inputs.device)
        exact = _batched.evaluate(call, self.recording.supports).out[live]
        error, output = (float(each.abs().max()) for each in (wrong.actual[live] - exact, exact))
        return (float(f"{error:.3g}"), float(f"{output:.3g}")) if math.isfinite(error) else None

    def digest(self, earlier: int) -> int:
        """A checksum of the live outputs, which goes on from that of the stretches before."""
        if self.indexed:
            return zlib.crc32(b"".join(x for e in self.indexed for x in e.live_bytes()), earlier)
        for step, layer in product(self._steps, self.inputs.layers):
            live = self.inputs.rows.of_token[self.inputs.rows.tokens(range(step, step + 1))] >= 0
            bits = self.observed[step].out(layer.id).view(torch.uint8).cpu().numpy()
            earlier = zlib.crc32(bits[live].tobytes(), earlier)
        return earlier

    @cached_property
    def _tokens(self) -> slice:
        return self.inputs.rows.tokens(self._steps)

    def _of_live_tokens(self, columns: list[Tensor]) -> np.ndarray:
        """Side by side on the host, with zeros for padding."""
        joined: np.ndarray = torch.cat(columns, 1).cpu().numpy()
        joined[self.inputs.rows.of_token[self._tokens] < 0] = 0
        return joined

    def _by_step(self, by_token: np.ndarray) -> np.ndarray:
        """The largest."""
        starts = self.inputs.rows.first_token[self._steps.start : self._steps.stop]
        largest: np.ndarray = np.maximum.reduceat(by_token, starts - starts[0])
        return largest

    def _comparisons(self) -> Iterator[_Comparison]:
        recording, inputs, tokens = self.recording, self.inputs, self._tokens
        seen, count = [self.observed[step] for step in self._steps], tokens.stop - tokens.start
        contexts = [timeline.contexts(tokens) for timeline in inputs.timelines]
        unreturned = self._unreturned()
        # Triton is imported only where it is used.
        oracle = import_module("pagefuzz.oracle._fused") if inputs.is_fused else _batched
        for layer in inputs.layers:
            id, q = layer.id, recording.stretch.queries[layer.id][:count]
            call = inputs.oracle_call(layer, tokens, q, contexts[layer.pool])
            answer = oracle.evaluate(call, recording.supports)
            del call
            out = recording.outs[id][:count]
            has_returned = any(id in each.returned for each in seen)
            given = torch.cat([each.out(id) for each in seen]) if has_returned else out
            outputs: list[tuple[Subject, Tensor, list[bool]]] = [
                ("output", given, [True] * len(seen)),
                ("unreturned", out, unreturned.get(id, [])),
            ]
            for subject, actual, is_due in outputs:
                if any(is_due):
                    ratios = oracle.worst_ratios(actual, answer.out, answer.out_bound)
                    yield _Comparison(subject, layer, actual, ratios, is_due)
            has_lse = [id in each.lses for each in seen]
            if any(has_lse) and all(feature.judges_lse for feature in features_of(layer)):
                # Where there is none, any tensor of its shape will do.
                lse = torch.cat([s.lses[id] if id in s.lses else s.outs[id][..., 0] for s in seen])
                lses = (each.unsqueeze(-1) for each in (lse, answer.lse, answer.lse_bound))
                yield _Comparison("lse", layer, lse, oracle.worst_ratios(*lses), has_lse)

    def _unreturned(self) -> dict[int, list[bool]]:
        """By layer, whether each step must answer for `out` though it returned another tensor."""
        seen, count = [self.observed[step] for step in self._steps], self._tokens.stop
        ids = sorted({id for each in seen for id in each.returned})
        counts = np.array([[id in each.returned for id in ids] for each in seen])
        if ids and not self.recording.must_fill_out:
            outs = (self.recording.outs[id][: count - self._tokens.start] for id in ids)
            bits = (out.flatten(1).view(torch.int16) for out in outs)
            was_written = [(each != UNWRITTEN_BITS).any(1, keepdim=True) for each in bits]
            counts &= self._by_step(self._of_live_tokens(was_written))
        return dict(zip(ids, counts.T.tolist(), strict=True))
