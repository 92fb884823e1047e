"""Lays copied code out as a file would have it: imports, then each module's definitions."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable

from pagefuzz._repro.cutter.extract import Extract
from pagefuzz._repro.cutter.modules import Import, Module
from pagefuzz._repro.cutter.scopes import Definition

Named = tuple[Import, str]


def laid_out(extract: Extract) -> tuple[list[Named], dict[Module, str]]:
    """The imports for the top of the script, and each module's code."""
    top: list[Named] = []
    late: dict[ast.stmt, list[Named]] = defaultdict(list)
    for source, name, module, statement in extract.imports:
        # An import may depend on what ran before it, such as a change to the environment.
        effects = (each for each in module.effects if each in extract.kept.get(module, ()))
        is_late = any(
            x.lineno < statement.lineno and not isinstance(x, Definition) for x in effects
        )
        (late[statement] if is_late else top).append((source, name))

    # In the order in which their imports ended, so that each follows those that it needs.
    order, code = {name: index for index, name in enumerate(sys.modules)}, {}
    for module in sorted(
        extract.kept, key=lambda m: (m.loaded is m.neighbours.root, order[m.name])
    ):
        text, spacious = "", False
        for statement in module.tree.body:
            pieces = import_block(late[statement]), extract.kept[module].get(statement)
            if piece := "\n".join(filter(None, pieces)):
                stands_apart = isinstance(statement, Definition)
                text += "\n\n\n" if spacious or stands_apart else "\n"
                text, spacious = text + piece.rstrip(), stands_apart
        code[module] = text.lstrip()
    return top, code


def import_block(imports: Iterable[Named], set_up: str = "") -> str:
    """`set_up` is code that must run before any library is imported."""
    sections: dict[int, set[str]] = defaultdict(set, {2: {set_up}} if set_up else {})
    members: dict[tuple[int, str], set[str]] = defaultdict(set)
    for source, name in imports:
        standard = source.package in sys.stdlib_module_names
        section = 0 if source.module == "__future__" else 1 if standard else 3
        if source.member:
            members[section, source.module].add(source.clause(name))
        else:
            sections[section].add(f"import {source.clause(name)}")
    for (section, module), clauses in members.items():
        for listed in (clauses & {"*"}, clauses - {"*"}):
            if listed:
                sections[section].add(f"from {module} import {', '.join(sorted(listed))}")
    return "\n\n".join(
        "\n".join(sorted(lines, key=lambda line: (line.startswith("from"), line)))
        for _, lines in sorted(sections.items())
    )
