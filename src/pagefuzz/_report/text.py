"""Findings and summaries as plain text, the same for the terminal and for pytest."""

import dataclasses
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import indent

from msgspec.structs import replace

from pagefuzz._logs import escaped
from pagefuzz._report.history import describe_history
from pagefuzz._search.coverage import never_judged
from pagefuzz._search.report import BackendReport, gaps_text
from pagefuzz._store.fixture import Fixture, Recurrence
from pagefuzz._triage.finding import Finding
from pagefuzz._triage.replay import Outcome, Replayed
from pagefuzz._verdict import OPT_IN_CHECKS, Failure
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.backends._registry import is_registered

_TITLES = {
    "output": "wrong output",
    "lse": "wrong LSE",
    "logits": "wrong indexer logits",
    "topk": "a wrong top-k",
    "slots": "wrong slots for a selection",
    "cache": "wrong cache contents",
    "inputs": "an input was changed",
    "guards": "a write outside its buffers",
    "error": "an exception",
    "crash": "a crash",
    "hang": "a hang",
    "repeat": "the same step gave other bits",
    "batch-invariance": "a row's bits depend on its batch",
    "invalid": "invalid metadata was not refused",
}
_MOST_REASONS = 5
_LARGEST = (
    "rows {rows:,}; context {context:,}; tokens in a step {tokens:,}; query heads {heads:,}; "
    "layers {layers:,}; steps {steps:,}"
)
_ABOUT_NEGATIVE_ENTRIES = (
    '. If its kernel is given -1 entries, declare tolerates=["negative_entries"]; '
    'if not, set filler to "free" in the file'
)


def printable(text: str) -> str:
    """Text from adapters and fixtures must not drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m.group())[1:-1], escaped(text))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def title(backend: str | None, failure: Failure) -> str:
    kind = "opt-in check" if failure.check in OPT_IN_CHECKS else "check"
    return f"{backend}: {_TITLES[failure.check]} ({kind} `{failure.check}`)"


def as_operand(path: str) -> str:
    """A command would take a leading dash for a flag."""
    return f"./{path}" if path.startswith("-") else path


def command(verb: str, path: str, backend: str | None, names_any_backend: bool = False) -> str:
    """A fixture runs on its own backend with no flag, if that is a registered one."""
    words = ["pagefuzz", *verb.split(), as_operand(path)]
    if backend and (names_any_backend or not is_registered(backend)):
        words += ["--backend", as_operand(backend)]
    return shlex.join(words)


def what_went_wrong(failure: Failure) -> Iterator[str]:
    place = {"step": failure.step, "layer": failure.layer}
    where = ", ".join(f"{name} {value}" for name, value in place.items() if value is not None)
    if failure.diagnosis:
        yield f"What it did: {failure.diagnosis.text}."
    yield f"{f'In {where}: ' * bool(where)}{failure.message}"
    if failure.largest:
        error, output = failure.largest
        yield f"The call's largest error is {error:g}, on outputs of up to {output:g}."


def how_often(seen: Recurrence) -> str:
    return f"It is intermittent: {seen.failed} of {seen.runs} runs failed."


def evidence(fixture: Fixture, failure: Failure) -> Iterator[str]:
    """What went wrong, and what it takes."""
    yield from what_went_wrong(failure)
    if fixture.needs:
        any_one = "any one of: " * (len(fixture.needs) > 1)
        yield f"It passes without {any_one}{'; '.join(fixture.needs)}."
    if "a graph replay" in fixture.needs:
        yield "Only the graph is wrong: the same steps pass when run eagerly."
    elif fixture.shrunk and any(step.bucket for step in fixture.scenario.steps):
        yield "The same steps could not be run eagerly."
    if fixture.preceded_by:
        earlier = plural(len(fixture.preceded_by), "earlier scenario")
        yield f"It fails only after {earlier} in the same process; the fixture holds that history."
    if fixture.intermittent:
        yield how_often(fixture.intermittent)


def failure_text(fixture: Fixture, failure: Failure) -> str:
    parts = ["\n".join(evidence(fixture, failure))]
    if failure.log:
        parts.append(failure.log.rstrip())
    parts.append("\n".join(describe_history(fixture.scenario, failure)))
    return printable("\n\n".join(parts))


def finding_text(finding: Finding) -> str:
    fixture = finding.fixture
    assert fixture.failure is not None
    closing = [
        f"Saved{'' if fixture.shrunk else ', not fully shrunk,'} as {finding.path}",
        f"Replay it: {command('replay', finding.path, fixture.backend)}",
    ]
    parts = [failure_text(fixture, fixture.failure), finding.advice, "\n".join(closing)]
    body = indent("\n\n".join(filter(None, parts)), "  ")
    return printable(f"{title(fixture.backend, fixture.failure)}\n{body}")


def with_advice(result: Replayed) -> Replayed:
    """An engine's page table often ends in -1 entries that its kernel is never given."""
    if result.outcome is Outcome.SKIPPED and result.detail.endswith("negative_entries"):
        return dataclasses.replace(result, detail=result.detail + _ABOUT_NEGATIVE_ENTRIES)
    return result


def replay_text(spec: str, path: Path, fixture: Fixture, result: Replayed) -> str:
    line = f"{path} on {spec}: {result.outcome.value}{f' ({result.detail})' * bool(result.detail)}"
    if result.outcome is not Outcome.FAILED or result.failure is None:
        return printable(line)
    fixture = result.case or fixture
    # What the failure needs was measured on the fixture's own backend only.
    own = fixture if spec == fixture.backend else replace(fixture, needs=(), shrunk=False)
    body = f"{title(spec, result.failure)}\n{failure_text(own, result.failure)}"
    return printable(f"{line}\n{indent(body, '  ')}\n")


def not_replayed(backend: BackendInfo) -> str:
    return gaps_text({"any other scenario": "a replay draws none"} | never_judged(backend))


def ranked(tally: Mapping[str, int], most: int) -> list[tuple[str, int]]:
    """The highest counts, then the rest as one."""
    counts = Counter(tally).most_common()
    if rest := counts[most:]:
        counts[most:] = [(f"and {len(rest):,} more", sum(count for _, count in rest))]
    return counts


def _tally_text(tally: Mapping[str, int], most: int) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in ranked(tally, most))


def status_of(report: BackendReport) -> str:
    if report.findings:
        failures = [finding.fixture.failure for finding in report.findings]
        opt_in = sum(each.check in OPT_IN_CHECKS for each in failures if each)
        counts = {"finding": len(failures) - opt_in, "opt-in finding": opt_in}
        return " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    return report.status


def name_of(report: BackendReport) -> str:
    device = report.device and f"on {report.device}"
    return " ".join(filter(None, (report.backend, report.version, device)))


def summary_text(reports: Sequence[BackendReport]) -> str:
    return printable("\n".join(map(_summary, reports)))


def _summary(report: BackendReport) -> str:
    if report.skipped:
        return f"{report.backend}: skipped, {report.skipped}"
    lines = (indent(line, "  ") for line in details(report))
    return "\n".join([f"{name_of(report)}: {status_of(report)}", *lines])


def tallies_of(report: BackendReport) -> dict[str, dict[str, int]]:
    tallies = {
        "covered": report.covered if report.calls else {},
        "refused by the adapter": report.refused,
        "scenarios that lost some or all steps to avoid known defects": report.avoided,
        "failures excused as known defects": report.excused,
    }
    return {heading: each for heading, each in tallies.items() if each}


def details(report: BackendReport, tallies: bool = True) -> Iterator[str]:
    if problem := report.problem():
        yield problem
    yield from (f"warning: {warning}" for warning in report.warnings())
    if report.scenarios and not report.calls:
        ran = plural(report.scenarios, "scenario")
        yield f"ran {ran}, and each failed before any output was judged"
    elif report.scenarios:
        worst = f"; the worst passing output used {report.worst_ratio:.2f} of the bound"
        lse = f"{report.lse_calls:,} with their LSE" if report.lse_calls else "no LSE"
        yield (
            f"checked {plural(report.scenarios, 'scenario')} in {report.seconds:.1f} s: "
            f"{plural(report.calls, 'call')}, {lse}{worst * bool(report.worst_ratio)}"
        )
    if report.largest:
        keys = report.largest.get("selected")
        selected = f"; selected keys {keys:,}" if keys else ""
        yield f"largest sizes: {_LARGEST.format_map(report.largest)}{selected}"
    if report.status != "error" or report.scenarios:
        yield f"not tested: {report.not_tested()}"
    for heading, tally in tallies_of(report).items() if tallies else ():
        most = _MOST_REASONS if tally is report.refused else len(tally)
        yield f"{heading}: {_tally_text(tally, most)}"
    if report.opt_in:
        yield f"opt-in checks passed: {_tally_text(report.opt_in, len(report.opt_in))}"
    if report.graphs == "recorder":
        yield "graphs ran on the CPU recorder, which only approximates CUDA graphs"
    if duplicates := sum(finding.duplicates for finding in report.findings):
        yield f"counted as duplicates of the findings: {plural(duplicates, 'more failure')}"
    if report.out_of_memory:
        yield f"not judged, since memory ran out: {plural(report.out_of_memory, 'scenario')}"
    for risk in report.model.known_defects if report.model else ():
        yield f"the model can meet the known defect {risk}: {risk.summary}"
    yield from report.notes
