"""The driver never fails by itself, and its reference is the oracle's."""

import re
import sys

import pytest
import torch
from building import eager, layer, row, scenario
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import is_small, sample, seeded
from scripting import (
    CLASS,
    FUNCTION,
    GRAPHS,
    ONE_CALL,
    STEPS,
    assert_fails_until_fixed,
    execute,
    writer_for,
)

from pagefuzz import Supports, oracle
from pagefuzz._repro.literals import literal
from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._repro.standalone import checks, driver
from pagefuzz._verdict import Failure
from pagefuzz.backends._function import CORE_ARGUMENTS
from pagefuzz.backends._loading import load
from pagefuzz.backends.tiled import Tiled
from pagefuzz.oracle._arguments import checked_call
from pagefuzz.oracle._batched import evaluate
from pagefuzz.scenario._features import OPTIONS

CORE = ", ".join(CORE_ARGUMENTS)


def test_a_correct_backend_passes_drawn_cases():
    def is_tiny(case):
        return is_small(case) and sum(r.kv_len for s in case.steps for r in s.rows) < 200

    for number, case in enumerate(sample(Tiled.supports, 15, keep=is_tiny)):
        check = ("output", "lse", "cache", "inputs", "guards")[number % 5]
        writer = writer_for("tiled", case, Failure(check=check, message="wrong"))
        attempt = ATTEMPTS[number % len(ATTEMPTS)]
        assert execute(writer.script(attempt)).output == "", (check, attempt, case)


@pytest.mark.parametrize(
    ("spec", "case"), [(FUNCTION, ONE_CALL), (FUNCTION, STEPS), (CLASS, ONE_CALL), (CLASS, GRAPHS)]
)
@pytest.mark.parametrize("check", ["output", "lse", "cache", "inputs", "guards"])
def test_the_driver_works_before_it_is_cut(check, spec, case, monkeypatch):
    monkeypatch.setattr(torch, "set_deterministic_debug_mode", lambda mode: None)
    # Only a faithful attempt gives a class every field, and its guard zones rule out one call.
    _, (built,) = writer_for(spec, case, Failure(check=check, message="wrong")).parts(ATTEMPTS[2])
    built.is_one_call = case is ONE_CALL and check not in ("inputs", "guards")
    driver.run(built, load(spec).source)
    monkeypatch.setenv("DEFECT", check)
    with pytest.raises(SystemExit, match=f"^FAILED {check}: "):
        driver.run(built, load(spec).source)


@pytest.mark.parametrize("check", ["output", "lse"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.field)
def test_the_answer_and_the_bound_are_the_oracles(check, dtype, option):
    value = (0.5, 0.25) if option.per_head else option.example(2)
    errors = {"logit_error": 0.001, "tanh_error": 0.002, "rounded_sum": True, "roundings": 6}
    case = scenario(eager(row(0, 4, 9, [1, 2, 3])), layers=[layer(**option.setting(value))])
    writer = writer_for("tiled", replace(case, dtype=dtype), Failure(check=check, message=""))
    _, (built,) = writer.parts(ATTEMPTS[0])
    vars(built).update(errors)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        3 * torch.randn(*shape, 16, generator=generator).to(built.dtype)
        for shape in ((4, 2), (9,), (9,))
    )
    ours = checks.reference(built, built.steps[0], built.layers[0], 1, slice(4), q, k, v)

    ints = (torch.tensor(each) for each in ([[0]], [9], [0, 4]))
    caches = k[None, :, None], v[None, :, None]
    exact = evaluate(
        checked_call(q, *caches, *ints, 0.25, **option.setting(value)), Supports(**errors)
    )
    theirs = (exact.out, exact.out_bound) if check == "output" else (exact.lse, exact.lse_bound)
    for actual, expected in zip(ours[check == "lse" :: 2], theirs, strict=True):
        torch.testing.assert_close(actual.flatten(), expected[:, 1].flatten(), rtol=1e-9, atol=0)


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.field)
def test_a_script_follows_each_option_in_the_table(option, tmp_path, monkeypatch):
    """It fails while the function ignores the option, and names no option that is off."""
    adapter, field = tmp_path / f"ignores_{option.field}.py", option.field
    names = [field, *option.needs]
    adapter.write_text(
        "import os, definition\n"
        f"def attention({CORE}, {', '.join(names)}):\n"
        f"    options = dict({', '.join(f'{name}={name}' for name in names)})\n"
        f"    os.environ.get('DEFECT') and options.pop('{field}')\n"
        f"    return definition.paged_attention({CORE}, **options)[0].to(q.dtype)\n"
    )
    monkeypatch.setitem(sys.modules, "definition", oracle)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DEFECT", "ignored")
    case = scenario(
        eager(row(0, 4, 9, [1, 2, 3])), layers=[layer(**option.setting(option.example(2)))]
    )
    script = assert_fails_until_fixed(writer_for(f"{adapter}:attention", case), monkeypatch)
    named = {each.field for each in OPTIONS if re.search(rf"layer\.{each.field}\b", script.text)}
    assert named <= {*names}


RUNS = st.one_of(
    st.builds(lambda a, n, s: [*range(a, a + n * s, s)], *[st.integers(1, 20)] * 3),
    st.builds(
        lambda unit, n: unit * n, st.lists(st.none() | st.integers(-1, 3)), st.integers(0, 12)
    ),
)


@seeded(60)
@given(st.lists(RUNS, max_size=5), st.booleans())
def test_folded_lists_keep_their_values(runs, backwards):
    values = [value for run in runs for value in run][:: -1 if backwards else 1]
    assert eval(literal([values])) == [values]
