"""Compares what the backend left behind with what the oracle says."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.timeline import row_columns
from pagefuzz._diagnosis.diagnose import diagnose
from pagefuzz._harness.answers import OracleCall, Unanswered, calls_by_step, calls_by_stretch
from pagefuzz._harness.drive import Driver
from pagefuzz._harness.memory_checks import cache_failure, frame_failure, frame_was_changed
from pagefuzz._verdict import Explain, Failure, Verdict
from pagefuzz.oracle._bound import error_ratio

_LARGEST_REPORTED_RATIO = 1e9


@dataclass(frozen=True)
class _Comparison:
    check: Literal["output", "lse"]
    call: OracleCall
    actual: Tensor
    exact: Tensor
    bound: Tensor

    def ratio(self) -> Tensor:
        return error_ratio(self.actual, self.exact, self.bound)


def judge(driver: Driver, *, explain: Explain) -> Verdict:
    try:
        return _verdict(driver, explain)
    except Unanswered:
        # If the oracle fails on data that the backend never had in reach, the fault is ours.
        inputs = Inputs(driver.scenario, torch.device("cpu"))
        for call in calls_by_step(inputs, len(driver.observed)):
            call.require_answered(int(_answered(call.answer(driver.supports, bool(explain)).out)))
        message = "the backend wrote to memory that it was not given, and hit the oracle's data"
        return Verdict(failures=(Failure(check="guards", message=message),), poisoned=True)


def _answered(exact: Tensor) -> Tensor:
    return (exact.sum((1, 2)).abs() < torch.inf).sum()


def _verdict(driver: Driver, explain: Explain) -> Verdict:
    overruns, damage = _stray_writes(driver)
    # Later answers come from a damaged cache, so they would only repeat that failure.
    inputs, steps = (
        driver.stage.inputs,
        len(driver.observed) if damage is None else damage.step or 0,
    )
    with_lse = {frozenset(seen.lses) for seen in driver.observed}
    is_regular = steps == len(driver.stage.steps) > len(inputs.stretches) and len(with_lse) == 1
    verdict = None
    if is_regular and not explain:
        # Many steps at once are quicker, but only one at a time says where an answer is wrong.
        verdict, wrong = _compare(driver, calls_by_stretch(inputs), literal=False)
    if verdict is None or wrong:
        verdict, wrong = _compare(driver, calls_by_step(inputs, steps), literal=bool(explain))
    wrong.sort(key=lambda comparison: comparison.check != "output")
    failures = [_wrong_answer(driver, comparison, explain) for comparison in wrong]
    return replace(verdict, failures=(*overruns, *filter(None, [damage]), *failures))


def _compare(
    driver: Driver, calls: Iterator[OracleCall], literal: bool
) -> tuple[Verdict, list[_Comparison]]:
    """The counts, and the comparisons that failed."""
    comparisons = [each for call in calls for each in _comparisons(driver, call, literal)]
    outputs = [comparison for comparison in comparisons if comparison.check == "output"]
    ratios, answered = [c.ratio().max() for c in comparisons], [_answered(c.exact) for c in outputs]
    numbers = torch.stack(ratios + answered).tolist() if comparisons else []
    for comparison, tokens in zip(outputs, numbers[len(ratios) :], strict=True):
        comparison.call.require_answered(int(tokens))
    worst = list(zip(comparisons, numbers, strict=False))
    verdict = Verdict(
        calls=sum(len(each.call.steps) for each in outputs),
        lse_calls=sum(len(each.call.steps) for each in comparisons if each.check == "lse"),
        worst_ratio=max((r for each, r in worst if each.check == "output" and r <= 1), default=0.0),
    )
    return verdict, [comparison for comparison, ratio in worst if ratio > 1]


def _to_host(summaries: list[Tensor]) -> list[list[float]]:
    return torch.stack(summaries).tolist() if summaries else []


def _stray_writes(driver: Driver) -> tuple[list[Failure], Failure | None]:
    """Those that only hit the canaries behind the backend's own tensors, and the first other."""
    served = list(zip(driver.stage.steps, driver.observed, strict=False))
    flags = [
        torch.stack(
            [seen.overruns.found(), frame_was_changed(staged, seen.frame), *seen.wrong_caches]
        )
        for staged, seen in served
    ]
    overruns = list[Failure]()
    for step, (overran, frame_changed, *wrong_caches) in enumerate(_to_host(flags)):
        if overran:
            overruns += served[step][1].overruns.failures(step)
        if frame_changed:
            return overruns, frame_failure(served[step][0], served[step][1].frame, step)
        for cache, wrong in zip(driver.caches.values(), wrong_caches, strict=True):
            if wrong:
                return overruns, cache_failure(driver.stage.inputs, cache, step, len(served) - 1)
    return overruns, None


def _comparisons(driver: Driver, call: OracleCall, literal: bool) -> Iterator[_Comparison]:
    def joined(parts: list[Tensor]) -> Tensor:
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(driver.stage.inputs.device)

    seen, layer = [driver.observed[step] for step in call.steps], call.layer
    answer = call.answer(driver.supports, literal)
    out = joined([each.frame.out(layer.id) for each in seen])
    yield _Comparison("output", call, out, answer.out, answer.out_bound)
    # Libraries disagree on whether the LSE includes the sink, and on where ALiBi's zero is.
    if layer.id in seen[0].lses and layer.sinks is None and layer.alibi is None:
        lse = joined([each.lses[layer.id] for each in seen])
        yield _Comparison(
            "lse", call, lse[..., None], answer.lse[..., None], answer.lse_bound[..., None]
        )


def _wrong_answer(driver: Driver, comparison: _Comparison, explain: Explain) -> Failure:
    (step,), layer = comparison.call.steps, comparison.call.layer
    ratio = comparison.ratio()
    token, head, channel = map(int, np.unravel_index(int(ratio.argmax()), ratio.shape))
    q_lens, kv_lens, _ = row_columns(driver.scenario.steps[step])
    ends = q_lens.cumsum()
    row = int(np.searchsorted(ends, token, side="right"))
    actual, exact, bound = (
        tensor[token, head, channel].item()
        for tensor in (comparison.actual, comparison.exact, comparison.bound)
    )
    position = int(kv_lens[row] - ends[row]) + token
    element = f", channel {channel}" if comparison.check == "output" else ""
    message = (
        f"row {row}, position {position}, head {head}{element} "
        f"is {actual:.6g}, not {exact:.6g} ± {bound:.2g}"
    )
    diagnosis = errors = None
    if explain:
        by_head = ratio.amax(-1).clamp(max=_LARGEST_REPORTED_RATIO)
        errors = tuple(
            tuple(round(value, 2) for value in tokens.amax(0).tolist()) if len(tokens) else ()
            for tokens in by_head[: ends[-1]].split(q_lens.tolist())
        )
        if explain is True:
            diagnosis = diagnose(driver, comparison.check, step, layer, by_head)
    return Failure(
        check=comparison.check,
        message=message,
        step=step,
        layer=layer.id,
        row=row,
        position=position,
        head=head,
        diagnosis=diagnosis,
        errors=errors,
    )
