"""Which options an adapter's own code looks at. One that it never reads cannot reach its kernel."""

import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pagefuzz._worker.messages import Target
from pagefuzz.backends._function import read_signature
from pagefuzz.backends._loading import load


def names_read(target: Target) -> set[str]:
    """A function's arguments, or the names in a class's code. This imports the backend."""
    os.chdir(target.folder)
    source: Any = load(target.spec).source
    return _names_in_class(source) if isinstance(source, type) else set(read_signature(source)[1])


def _names_in_class(adapter: type) -> set[str]:
    """Follows its methods into whatever they name in the same package or folder."""
    homes = {home for base in adapter.__mro__[:-1] for home in _homes(base)}
    names, seen, waiting = set[str](), set[int](), list[object]([adapter])
    while waiting:
        each = waiting.pop()
        if id(each) in seen or not homes & _homes(each):
            continue
        seen.add(id(each))
        if isinstance(each, type):
            waiting += [*each.__bases__, *map(_function_of, vars(each).values())]
        elif isinstance(each, FunctionType):
            used = set(_names_in_code(each.__code__))
            names |= used
            found = [each.__globals__.get(name) for name in used]
            found += inspect.getclosurevars(each).nonlocals.values()
            modules = [vars(module) for module in found if isinstance(module, ModuleType)]
            found += [module.get(name) for module in modules for name in used]
            waiting += map(_function_of, found)
    return names


def _function_of(member: object) -> object:
    """What lies under a property, a static method or a decorator."""
    for attribute in ("fget", "func", "__func__", "__wrapped__"):
        if not isinstance(member, type | ModuleType) and hasattr(type(member), "__get__"):
            member = getattr(member, attribute, member)
    return member


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)


def _homes(definition: object) -> set[object]:
    if not isinstance(definition, type | FunctionType):
        return set()
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return {definition.__module__.partition(".")[0], Path(file).parent} if file else set()
