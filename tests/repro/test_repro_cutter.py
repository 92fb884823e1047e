"""Cut code does what the whole did, for the values that it was cut for."""

from textwrap import dedent
from types import SimpleNamespace

import pytest

from pagefuzz._repro.cutter.branches import Branches, annotations
from pagefuzz._repro.cutter.inlining import inlining
from pagefuzz._repro.cutter.source import rewritten

LAYERS = [SimpleNamespace(on=True, off=None, size=size) for size in (1, 2)]


def outcomes(text):
    scope = {}
    exec(text, scope)
    return [scope["f"](layer, x) for layer in LAYERS for x in ([], [1])]


def cut(text, *rules):
    text = dedent(text).lstrip("\n")
    result = rewritten(text, *rules)
    assert outcomes(result) == outcomes(text)
    return result


def pruned(text):
    return cut(text, annotations, Branches([{"layer": each} for each in LAYERS]))


def inlined(text):
    return cut(text, inlining)


def test_decided_branches_go_with_their_comments():
    assert pruned("""
        def f(layer, x):
            # About off.
            if layer.off:
                x = 0
            if layer.off:
                return 1
            elif x and layer.on:
                x = 2  # stays
            elif layer.off:
                x = 3
            elif layer.on:
                # Stays too.
                x = 4
            else:
                x = 5
            if layer.size == 1:
                if not layer.on:
                    x = 7
            if layer.size:
                return x if layer.on else 8
            return 9
    """) == dedent("""\
        def f(layer, x):
            if x:
                x = 2  # stays
            else:
                # Stays too.
                x = 4
            if layer.size == 1:
                pass
            return x
    """)


def test_a_condition_that_only_some_values_give_a_meaning_stays():
    text = "def f(layer, x):\n    if x and not x and layer.missing:\n        return 1\n"
    assert pruned(text) == text


def test_annotations_go():
    assert (
        pruned("""
        def f(
            layer: object, x: list[int] = ()
        ) -> int:  # fmt: skip
            size: int = layer.size + len(x)
            return size
    """)
        == "def f(layer, x=()):\n    size = layer.size + len(x)\n    return size\n"
    )


def test_a_function_that_is_called_once_is_pasted_in():
    assert inlined('''
        def f(layer, x):
            total = summed(layer.size, [*x, 1])
            return total
        def summed(size, values):
            """Goes."""
            n = size + len(values)  # stays
            return n + sum(values)
    ''') == dedent("""\
        def f(layer, x):
            values = [*x, 1]
            n = layer.size + len(values)  # stays
            total = n + sum(values)
            return total
    """)


@pytest.mark.parametrize(
    ("caller", "callee"),
    [
        ("n = 5\n    y = g(x)\n    return n, y", "n = len(a)\n    return n"),
        ("y = g(x)\n    return x, y", "x = 1\n    return a"),
        ("return x and g(x)", "b = a[0]\n    return b"),
        ("return [g(each) for each in x]", "b = a\n    return b"),
        ("return g(x), g(x)", "return a"),
        ("y = g(x)\n    return y, 1", "if a:\n        return 1\n    return 2"),
        ("n = 0\n    for _ in 'ab':\n        x = [n]\n        g(x)\n    return x", "n = 1"),
    ],
)
def test_a_function_stays_if_pasting_it_could_change_the_meaning(caller, callee):
    assert "def g" in inlined(f"def f(layer, x):\n    {caller}\ndef g(a):\n    {callee}\n")
