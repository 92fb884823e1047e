"""An engine's findings and verdict, as plain text and as JSON."""

import shlex
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from pagefuzz._engines.fixture import WorkloadFixture, steps_path
from pagefuzz._engines.protocol import ACTIVITIES, ENGINES, Result, Setup
from pagefuzz._engines.search import EngineReport
from pagefuzz._engines.triage import EngineFinding
from pagefuzz._logs import encodable
from pagefuzz._report.text import as_operand, how_often, plural, printable, title, what_went_wrong
from pagefuzz._store.model_fit import layer_lines
from pagefuzz.scenario._workload import Request

_MOST_REQUESTS, _MOST_SETUPS = 12, 8


def failure_text(fixture: WorkloadFixture, result: Result, *more: str) -> str:
    failure, workload = result.failure, fixture.workload
    assert failure is not None
    lines = [*what_went_wrong(failure), *(f"It passes without {each}." for each in fixture.needs)]
    if fixture.preceded_by:
        earlier = plural(len(fixture.preceded_by), "earlier workload")
        lines.append(f"The fixture also holds {earlier} that the same engine served.")
    if fixture.intermittent:
        lines.append(how_often(fixture.intermittent))
    case = [_setup_text(fixture.setup), *map(_request_text, workload.requests[:_MOST_REQUESTS])]
    if (rest := len(workload.requests) - _MOST_REQUESTS) > 0:
        case.append(f"and {plural(rest, 'more request')}")
    if workload.longest + workload.spare_cache < workload.tokens:
        case.append(f"a cache for {workload.longest + workload.spare_cache:,} tokens")
    parts = ["\n".join(lines), failure.log, "\n".join(case), "\n".join(result.history), *more]
    body = "\n\n".join(part.rstrip() for part in parts if part)
    return printable(f"{title(fixture.engine, failure)}\n{indent(body, '  ')}")


def finding_text(finding: EngineFinding) -> str:
    fixture, path = finding.fixture, finding.path
    closing = [
        f"Saved{'' if fixture.shrunk else ', not fully shrunk,'} as {path}",
        f"Replay it: {replay_command(fixture, str(path))}",
    ]
    if finding.on_backend:
        closing = [finding.on_backend, f"Its steps, as an incident: {steps_path(path)}", *closing]
    return failure_text(fixture, finding.result, "\n".join(closing))


def replay_command(fixture: WorkloadFixture, path: str) -> str:
    named = [] if fixture.engine in ENGINES else [f"--engine={fixture.engine}"]
    return shlex.join(["pagefuzz", "replay", as_operand(path), *named])


def _setup_text(setup: Setup) -> str:
    flags = shlex.join(setup.flags) or "no flags"
    return f"{flags}; {setup.dtype}; {'; '.join(map(str.strip, layer_lines(setup.layers)))}"


def _request_text(request: Request) -> str:
    parts = [f"prompt {request.prompt}", f"answer {request.answer}"]
    if request.shared:
        parts.append(f"{plural(request.shared, 'token')} of text {request.text}")
    if request.changed is not None:
        parts.append(f"position {request.changed} changed")
    if request.forks > 1:
        parts.append(plural(request.forks, "fork"))
    if request.arrival:
        parts.append(f"arrives after {plural(request.arrival, 'step')}")
    if request.abort_after is not None:
        parts.append(f"aborted {plural(request.abort_after, 'step')} later")
    return f"request {request.id}: {', '.join(parts)}"


def summary_text(report: EngineReport) -> str:
    status = plural(len(report.findings), "finding") if report.findings else report.status
    name = " ".join(filter(None, (report.engine, report.version)))
    return printable("\n  ".join((f"{name}: {status}", *_details(report))))


def _details(report: EngineReport) -> Iterator[str]:
    yield (
        f"{plural(report.tokens, 'token')} judged in {plural(report.workloads, 'workload')}, "
        f"{plural(report.steps, 'step')} and {report.seconds:.0f} s; the longest context "
        f"{report.longest:,}; the worst error that passed {report.worst_ratio:.2f} of the bound"
    )
    done = [f"{name} {report.activities[name]:,}" for name in ACTIVITIES if report.activities[name]]
    yield f"the engine did: {'; '.join(done) or 'nothing'}"
    for setup in report.setups[:_MOST_SETUPS]:
        yield f"ran with: {_setup_text(setup)}"
    if (rest := len(report.setups) - _MOST_SETUPS) > 0:
        yield f"and with {plural(rest, 'more setting')}"
    yield from (f"note: {note}" for note in report.notes)
    for summary, count in report.known.items():
        yield f"known defect, in {plural(count, 'workload')}: {summary}"
    absent: list[str] = [each for each in ACTIVITIES if not report.activities[each]]
    if absent := absent + ["windows"] * (not report.has_windows):
        yield f"not tested: {', '.join(absent)}"
    for finding in report.findings:
        yield f"{finding.path}" + f", and {finding.repeats:,} more like it" * bool(finding.repeats)
    if not report.is_finished:
        yield "the search was stopped before its end"
    elif report.status == "inconclusive" and report.workloads < report.min_workloads:
        yield f"a clean verdict needs {report.min_workloads:,} workloads; see --extra-time"
    elif report.status == "inconclusive":
        yield f"a clean verdict needs {', '.join(report.missing)}, which these settings allow"


def as_json(report: EngineReport) -> Any:
    findings = [
        {"path": str(each.path), "repeats": each.repeats, "on_backend": each.on_backend}
        | encodable(each.fixture)
        for each in report.findings
    ]
    own = {"activities": dict(report.activities), "known": dict(report.known)}
    return encodable(
        {"status": report.status}
        | vars(report)
        | own
        | {"expected": sorted(report.expected)}
        | {"findings": findings}
    )
