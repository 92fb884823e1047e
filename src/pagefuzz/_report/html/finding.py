"""One finding: what went wrong, how to see it again, and its pictures."""

from pagefuzz._report.history import describe_setting
from pagefuzz._report.html.errors import error_grid
from pagefuzz._report.html.markup import Content, Html, sampled, tag
from pagefuzz._report.html.mask import mask_grid
from pagefuzz._report.html.steps import Picture
from pagefuzz._report.text import command, evidence, plural, title
from pagefuzz._triage.finding import Finding

_MOST_SETTINGS = 10


def finding_section(finding: Finding, number: int) -> Html:
    fixture, failure = finding.fixture, finding.fixture.failure
    assert failure is not None
    first, *rest = evidence(fixture, failure)
    picture, setting = Picture(fixture.scenario, failure), describe_setting(fixture.scenario)
    shown = sampled(len(setting), _MOST_SETTINGS, [*range(7), len(setting) - 1])
    commands = (command(verb, finding.path, fixture.backend) for verb in ("replay", "repro"))
    purposes = ("Replay it", "Write a script for a bug report")
    facts = [
        f"Found after {plural(finding.found_after_scenarios, 'scenario')}"
        * bool(finding.found_after_scenarios),
        "Shrunk" if fixture.shrunk else "Not fully shrunk",
        f"{plural(finding.duplicates, 'more failure')} folded in" * bool(finding.duplicates),
    ]
    return tag(
        "article",
        tag("h3", tag("span.number", number), with_code(title(fixture.backend, failure))),
        tag("p.lead", first),
        tag("ul.evidence", (tag("li", line) for line in rest)) if rest else None,
        tag("pre", failure.log.rstrip()) if failure.log else None,
        tag("p.advice", finding.advice) if finding.advice else None,
        _part(
            "Model and pools",
            tag(
                "ul.setting", (tag("li", setting[i] if isinstance(i, int) else "…") for i in shown)
            ),
        ),
        _part("Steps and page tables", picture.steps()),
        _part("The mask", mask_grid(fixture.scenario, failure)),
        _part("The slot at fault", picture.slots()),
        _part("Errors by row and head", error_grid(fixture.scenario, failure)),
        (_part(why, tag("pre.command", how)) for why, how in zip(purposes, commands, strict=True)),
        tag("p.facts", " · ".join(filter(None, facts))),
        id=f"finding-{number}",
    )


def with_code(text: str) -> Content:
    return [tag("code", part) if index % 2 else part for index, part in enumerate(text.split("`"))]


def _part(heading: str, body: Html | None) -> Content:
    return [tag("h4", heading), body] if body else None
