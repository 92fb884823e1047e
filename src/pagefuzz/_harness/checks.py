"""Every check: a named function of a recorded run. Failures are reported in this order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from msgspec.structs import replace

from pagefuzz._data.selections import selected_by
from pagefuzz._harness import determinism, indexer_failures, memory_checks
from pagefuzz._harness.review import Review, WrongCall
from pagefuzz._verdict import (
    FLAWS,
    LARGEST_REPORTED_RATIO,
    OPT_IN_CHECKS,
    Check,
    Diagnosis,
    Failure,
    reported_ratio,
)

_MOST_OVERRUN_STEPS = _MOST_WRONG_STAGES = 16
_UNRETURNED = Diagnosis(
    kind="out_not_filled",
    text="returned the right answer in another tensor, but a caller that passes `out` reads `out`",
)
Find = Callable[[Review], Iterable[Failure]]


class NamedCheck(NamedTuple):
    # Ends the sentence "It fails when...", in the manual's table.
    fails_when: str
    # None for a check that only the worker can make, from outside the process.
    find: Find | None


CHECKS: dict[Check, NamedCheck] = {}


def _check(name: Check, fails_when: str) -> Callable[[Find], Find]:
    def register(find: Find) -> Find:
        CHECKS[name] = NamedCheck(fails_when, find)
        return find

    return register


def failures_of(run: Review, names: Iterable[Check]) -> tuple[Failure, ...]:
    finders = (CHECKS[name].find for name in names)
    return tuple(failure for find in finders if find for failure in find(run))


@_check("guards", "The backend wrote next to its inputs, `out`, a cache or a tensor of its own.")
def _guards(run: Review) -> Iterator[Failure]:
    writes = run.writes
    for step in writes.overran[:_MOST_OVERRUN_STEPS]:
        if damage := run.observed[step].damage:
            yield from damage.overruns.failures(step)
    yield from _changed_frame(run, "guards")
    if writes.damaged_cache and not any(_cache(run)):
        message, layer = (
            "the backend wrote next to the cache, outside any page",
            writes.damaged_cache.layer,
        )
        yield Failure(check="guards", message=message, step=writes.damaged_step, layer=layer.id)
    if run.answers.oracle_was_hit:
        message = "the backend wrote to memory that it was not given, and hit the oracle's data"
        yield Failure(check="guards", message=message)


@_check("inputs", "The backend changed `q`, `k`, `v`, or any tensor of the batch.")
def _inputs(run: Review) -> Iterable[Failure]:
    return _changed_frame(run, "inputs")


@_check("cache", "After a step, a slot of any layer's cache differs in any bit from what is due.")
def _cache(run: Review) -> Iterable[Failure]:
    step, cache = run.writes.damaged_step, run.writes.damaged_cache
    return (
        memory_checks.wrong_slots(run.recording, cache, step) if cache and step is not None else ()
    )


@_check("output", "An element of a request's output is outside the bound, or is not finite.")
def _output(run: Review) -> Iterator[Failure]:
    wrong = [each for each in run.answers.wrong if each.subject == "output"]
    yield from (_wrong_answer(run, each) for each in wrong)
    for each in run.answers.wrong:
        is_alone = all((each.step, each.layer) != (other.step, other.layer) for other in wrong)
        if each.subject == "unreturned" and is_alone:
            failure = _wrong_answer(run, each)
            message = f"in `out`, which was not returned, {failure.message}"
            yield replace(failure, message=message, origin="out", diagnosis=_UNRETURNED)


@_check("lse", "An element of a returned LSE is outside the bound, or is not finite.")
def _lse(run: Review) -> Iterable[Failure]:
    return (_wrong_answer(run, each) for each in run.answers.wrong if each.subject == "lse")


@_check("logits", "An indexer's logit for a key that a query sees is outside the bound.")
def _logits(run: Review) -> Iterable[Failure]:
    return _wrong_stage(run, "logits")


@_check("topk", "An indexer's selection is not the top `k` of the keys that a query sees.")
def _topk(run: Review) -> Iterable[Failure]:
    return _wrong_stage(run, "topk")


@_check("slots", "An indexer's slots are not those of the selected positions.")
def _slots(run: Review) -> Iterable[Failure]:
    return _wrong_stage(run, "slots")


@_check(
    "error",
    "The backend raised, returned the wrong type, shape, dtype or device, "
    "or ran out of memory while plenty was free.",
)
def _error(run: Review) -> Iterable[Failure]:
    return _ended_by(run, "error")


@_check("crash", "Its process died, or its CUDA context faulted.")
def _crash(run: Review) -> Iterable[Failure]:
    return _ended_by(run, "crash")


CHECKS["hang"] = NamedCheck("It did not finish the scenario within `--timeout`.", None)


@_check("repeat", "A step that is run twice gives other bits, in an output or an LSE.")
def _repeat(run: Review) -> Iterable[Failure]:
    return determinism.difference(run.recording, "repeat", "the first time", "the second")


@_check(
    "batch-invariance",
    "A step's first, longest or last row, run alone and eagerly, changes in any bit.",
)
def _batch_invariance(run: Review) -> Iterable[Failure]:
    return determinism.difference(run.recording, "batch-invariance", "in its batch", "alone")


@_check(
    "invalid",
    "On metadata with one flaw, the backend answers wrongly, writes where it must not, or hangs.",
)
def _invalid(run: Review) -> Iterator[Failure]:
    """An exception or a crash is not silent, so it passes."""
    flaw = run.recording.scenario.flaw
    silent = (name for name in DEFAULT_CHECKS if name not in ("error", "crash"))
    failure = next((each for each in failures_of(run, silent) if not each.overrun), None)
    if flaw and failure:
        message = f"it took {FLAWS[flaw]} without complaint, and {failure.message}"
        yield replace(failure, check="invalid", message=message, origin=flaw)


DEFAULT_CHECKS = tuple(name for name in CHECKS if name not in OPT_IN_CHECKS)


def _ended_by(run: Review, check: Check) -> list[Failure]:
    ending = run.recording.ending
    return [each for each in ending.failures if each.check == check] if ending else []


def _wrong_stage(run: Review, stage: Check) -> Iterator[Failure]:
    wrong = ((each, token) for each in run.indexed for token in each.wrong_tokens(stage))
    for judged, token in islice(wrong, _MOST_WRONG_STAGES):
        yield indexer_failures.failure(judged, stage, token)


def _changed_frame(run: Review, check: Check) -> Iterator[Failure]:
    step, change = run.writes.damaged_step, run.writes.frame_change
    if step is not None and change:
        failure = memory_checks.changed_frame(run.recording, step, *change)
        if failure.check == check:
            yield failure


def _wrong_answer(run: Review, wrong: WrongCall) -> Failure:
    rows, step, head, element = run.inputs.rows, wrong.step, wrong.head, wrong.element
    check: Check = "lse" if wrong.subject == "lse" else "output"
    row = int(rows.index_in_step[rows.of_token[wrong.token]])
    position = int(rows.positions[wrong.token])
    channel = f", channel {element.channel}" if check == "output" else ""
    message = (
        f"row {row}, position {position}, head {head}{channel} "
        f"is {element.actual:.6g}, not {element.exact:.6g} ± {element.bound:.2g}"
    )
    diagnosis = errors = selected = None
    if run.explain and wrong.layer.topk:
        token = slice(wrong.token, wrong.token + 1)
        selected = tuple(selected_by(rows, wrong.layer, token)[0].tolist())
    if run.explain:
        by_head = torch.from_numpy(wrong.ratios).clamp(max=LARGEST_REPORTED_RATIO)
        q_lens = rows.q_lens[rows.of_step(step)].tolist()
        errors = tuple(
            tuple(round(value, 2) for value in tokens.amax(0).tolist()) if len(tokens) else ()
            for tokens in by_head[: sum(q_lens)].split(q_lens)
        )
        if run.diagnose and wrong.subject == check:
            # A wrong output's cause is its LSE's too, and a diagnosis is slow.
            if (call := (step, wrong.layer.id)) not in run.diagnoses:
                run.diagnoses[call] = run.diagnose(run.recording, check, step, wrong.layer, by_head)
            diagnosis = run.diagnoses[call]
    return Failure(
        check=check,
        message=message,
        step=step,
        layer=wrong.layer.id,
        row=row,
        position=position,
        head=head,
        diagnosis=diagnosis,
        ratio=reported_ratio(wrong.ratios.max()),
        largest=run.largest(wrong) if run.explain and check == "output" else None,
        errors=errors,
        selected=selected,
    )
