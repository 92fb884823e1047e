"""Rewrites the marked tables in reference/ from the code. With --check, it only compares them.

The code has no words for some rows. There the last column is written by hand, and is kept.
"""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from unittest import mock

from pagefuzz import Supports
from pagefuzz._harness.checks import CHECKS
from pagefuzz._settings import BackendSettings, declared
from pagefuzz._store.conditions import example_facts
from pagefuzz._store.ledger import load_ledger
from pagefuzz._verdict import FLAWS, OPT_IN_CHECKS
from pagefuzz.backends._loading import load
from pagefuzz.backends._registry import Entry, registered
from pagefuzz.scenario._features import FEATURES, conflicts_of
from pagefuzz.scenario._supports import _CHOICES

DOCS = Path(__file__).parent
MARKED = re.compile(r"(<!-- generated: (.+) -->\n)((?:\|.*\n)*)")
BY_HAND = "TODO"
Rows = Iterator[Sequence[str]]


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names if name)


def settings() -> Rows:
    yield "Key", "Flag", "In pytest", "Meaning", "Default"
    for each in declared():
        key = code(each.key) + " †" * (each.name in BackendSettings.__struct_fields__)
        flag = f"{each.flag} {each.about.metavar}".strip()
        in_pytest = code(f"--fuzz-{each.flag}") * each.about.in_pytest
        yield key, code(each.about.short_flag, f"--{flag}"), in_pytest, each.help, each.default_text


def checks() -> Rows:
    yield "Check", "Fails when"
    for name, check in CHECKS.items():
        yield code(name) + " (opt-in)" * (name in OPT_IN_CHECKS), check.fails_when


def flaws() -> Rows:
    yield "Flaw", "The backend is given"
    yield from ((code(name), text) for name, text in FLAWS.items())


def features() -> Rows:
    yield "Feature", "Arguments", "In `Supports`", "In a ledger", "In `compiles_on`", "Never with"
    for each in FEATURES:
        yield (
            each.label,
            code(*(names[0] for names in each.arguments)),
            *map(code, (each.switch, each.condition, each.compile_axis)),
            code(*sorted(conflicts_of(each.field))),
        )


def supports() -> Rows:
    yield "Field", "Default", "Choices", "Meaning"
    for field in dataclasses.fields(Supports):
        default, choices = getattr(Supports(), field.name), _CHOICES.get(field.name, ())
        words = [((), "none"), ({}, "none"), (None, "any"), (choices, "all")]
        shown = next((word for value, word in words if value == default), f"`{default}`")
        yield code(field.name), shown, code(*choices), BY_HAND


def facts() -> Rows:
    yield "Fact", "Type", "Meaning"
    for name, value in example_facts().items():
        yield code(name), {bool: "boolean", str: "word"}.get(type(value), "number"), BY_HAND


def ledger() -> Rows:
    yield "Entry", "Backends", "Versions", "Checks", "When", "Summary"
    for each in load_ledger().defects:
        name = code(each.id) + " (never run)" * each.never_run
        torch = each.torch_versions and f", on torch {code(each.torch_versions)}"
        scope = code(*each.backends), (code(each.versions) or "all") + torch
        yield name, *scope, code(*each.checks), code(*each.when), each.summary


def engine_ledger() -> Rows:
    yield "Entry", "Engine", "Versions", "When", "Summary"
    for each in load_ledger().engine_defects:
        without = each.without_flags and f"no {code(*each.without_flags)}"
        when = ", ".join(filter(None, [code(*each.when, *each.flags), without]))
        yield code(each.id), code(each.engine), code(each.versions), when, each.summary


def shipped() -> dict[str, Entry]:
    return {name: it for name, it in registered().items() if it.target.startswith("pagefuzz.")}


def backends() -> Rows:
    yield "Backend", "Package", "GPU", "Calls"
    for name, each in shipped().items():
        package = f"{each.distribution}>={each.least_version}" if each.least_version else None
        least = f"sm{each.least_sm} or later" if each.least_sm else "any"
        gpu = (", ".join(each.architectures) or least) if each.gpu_only else "not needed"
        yield code(name), code(package or each.distribution), gpu, BY_HAND


def backend_features() -> Rows:
    def cell(declaration: bool | Iterable[object]) -> str:
        if isinstance(declaration, bool):
            return "yes" if declaration else "-"
        texts = (x if isinstance(x, str) else "/".join(map(str, x)) for x in declaration)
        return ", ".join(text.removeprefix("float8_") for text in texts) or "-"

    columns = {"graphs": "graphs", **{each.plural: each.switch for each in FEATURES}}
    columns["unequal QK/V sizes"] = "head_dim_pairs"
    yield "Backend", *columns, "most queries a row"
    for name in shipped():
        taken = load(name).supports
        queries = f"{taken.max_q_len or 'any'}" + ", alike" * taken.uniform_q_len
        yield code(name), *(cell(getattr(taken, field)) for field in columns.values()), queries


TABLES = [settings, checks, flaws, features, supports, facts]
TABLES += [ledger, engine_ledger, backends, backend_features]


def rewritten(marked: re.Match[str]) -> str:
    marker, name, old = marked.groups()
    kept = {cells[0]: cells[-1] for line in old.splitlines() for cells in [line[2:-2].split(" | ")]}
    header, *rows = {table.__name__: table for table in TABLES}[name]()
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for *cells, last in rows:
        cells.append(kept.get(cells[0], last) if last == BY_HAND else last)
        lines.append(f"| {' | '.join(cells)} |")
    return marker + "\n".join(lines) + "\n"


def main() -> None:
    # The tables must not depend on this machine's GPU or libraries.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")
    sys.path.insert(0, str(DOCS.parent / "tests"))
    from absent_libraries import StandIns, newest_version

    sys.meta_path.insert(0, StandIns())
    for page in sorted(DOCS.glob("reference/*.md")):
        old = page.read_text(encoding="utf-8")
        with mock.patch("importlib.metadata.version", newest_version):
            new = MARKED.sub(rewritten, old)
        if "--check" not in sys.argv:
            page.write_text(new, encoding="utf-8")
        elif new != old or BY_HAND in new:
            sys.exit(f"{page} is out of date: run {__file__}, and fill in each {BY_HAND}")


if __name__ == "__main__":
    main()
