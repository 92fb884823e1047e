"""Comparisons on the named facts of a call, such as `window > 0`. They hold no code."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from pagefuzz._errors import BadField, within
from pagefuzz._spelling import did_you_mean
from pagefuzz.scenario import Supports
from pagefuzz.scenario._facts import KNOB_PREFIX, Fact, Facts, call_facts, workload_facts
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._simple import one_step
from pagefuzz.scenario._types import CacheDType, DType, Filler, Flaw, Layout, OptInCheck, Storage
from pagefuzz.scenario._workload import Request, Workload

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FORM = re.compile(
    r"\s*([\w.]+(?:\s*\*\s*[\w.]+)*)\s*(==|!=|<=|>=|=|<|>)\s*(['\"]?)([\w.+-]+)\3\s*"
)
_WORDS = {
    "dtype": get_args(DType),
    "cache_dtype": ("same", *get_args(CacheDType)),
    "cache_format": ("none", *FORMATS),
    "layout": get_args(Layout),
    "storage": get_args(Storage),
    "filler": get_args(Filler),
    "opt_in": ("none", *get_args(OptInCheck)),
    "flaw": ("none", *get_args(Flaw)),
}


@cache
def example_facts(of_engine: bool = False) -> Facts:
    plain = one_step(Supports())
    if of_engine:
        workload = Workload(requests=(Request(id=0, prompt=1),))
        return workload_facts(plain.layers, workload, plain.layers[0].id)
    return call_facts(plain, 0, 0)


@cache
def parse(text: str, of_engine: bool = False) -> Callable[[Facts], bool]:
    if not (match := _FORM.fullmatch(text)):
        raise BadField(f"{text!r} is not of the form `fact > value`")
    left, symbol, _, right = match.groups()
    known, factors, compare = example_facts(of_engine), _factors(left), _OPERATORS[symbol]
    for fact in factors:
        if fact not in known and (of_engine or not fact.startswith(KNOB_PREFIX)):
            hint = did_you_mean(fact, known) or f"; the facts are {', '.join(known)}"
            raise BadField(f"{text!r}: there is no fact {fact!r}{hint}")
        if len(factors) > 1 and isinstance(known.get(fact), str | bool):
            raise BadField(f"{text!r}: {fact} is not a number")
    if isinstance(example := known.get(left), str | bool):
        choices = _WORDS[left] if isinstance(example, str) else ("true", "false")
        if right not in choices or compare not in (operator.eq, operator.ne):
            raise BadField(f"{text!r}: {left} can only be = or != one of {', '.join(choices)}")
        word = right if isinstance(example, str) else right == "true"
        return lambda facts: left in facts and compare(facts[left], word)

    def holds(facts: Facts, limit: Fact) -> bool:
        numbers: list[Any] = [facts[each] for each in factors if each in facts]
        return len(numbers) == len(factors) and compare(math.prod(numbers), limit)

    if right in known and not isinstance(known[right], str | bool):
        return lambda facts: right in facts and holds(facts, facts[right])
    with suppress(ValueError):
        if math.isfinite(number := float(right)):
            return lambda facts: holds(facts, number)
    raise BadField(f"{text!r}: {right!r} is neither a number nor a numeric fact")


def _factors(product: str) -> list[str]:
    return [each.strip() for each in product.split("*")]


def facts_in(text: str) -> set[str]:
    """The facts that a valid comparison names."""
    left, right = _FORM.findall(text)[0][::3]
    return {*_factors(left)} | ({right} & example_facts().keys())


def all_hold(conditions: Iterable[str], facts: Facts, of_engine: bool = False) -> bool:
    return all(parse(text, of_engine)(facts) for text in conditions)


def validate(when: Iterable[str], of_engine: bool = False) -> None:
    for index, comparison in enumerate(when):
        with within(f"when[{index}]: "):
            parse(comparison, of_engine)
