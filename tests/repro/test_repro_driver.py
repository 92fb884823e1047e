"""The driver never fails by itself, and its reference is the oracle's."""

import pytest
import torch
from building import layer
from hypothesis import given
from hypothesis import strategies as st
from sampling import is_small, sample, seeded
from scripting import execute, writer_for

from pagefuzz._repro import checks
from pagefuzz._repro.literals import literal
from pagefuzz._repro.needs import ATTEMPTS
from pagefuzz._repro.template import rendered
from pagefuzz._verdict import Failure
from pagefuzz.backends.tiled import Tiled
from pagefuzz.oracle import reference
from pagefuzz.oracle._bound import LSE_SLACK


def test_a_correct_backend_passes_drawn_cases():
    def is_tiny(case):
        return is_small(case) and sum(r.kv_len for s in case.steps for r in s.rows) < 200

    for number, case in enumerate(sample(Tiled.supports, 15, keep=is_tiny)):
        check = ("output", "lse", "cache", "inputs", "guards")[number % 5]
        writer = writer_for("tiled", case, Failure(check=check, message="wrong"))
        attempt = ATTEMPTS[number % len(ATTEMPTS)]
        assert execute(writer.script(attempt)).output == "", (check, attempt, case)


@pytest.mark.parametrize("check", ["output", "lse"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"window": 3, "softcap": 2.0}, {"causal": False, "window": 5}]
)
def test_the_answer_and_the_bound_are_the_oracles(check, dtype, options):
    flags = {check, "windows", "non_causal", "softcaps"}
    values = {"logit_error": " + 0.001", "tanh_error": 0.002, "lse_slack": LSE_SLACK}
    scope = {"torch": torch}
    exec(rendered(checks.REFERENCE, flags, values | {"options": ""}), scope)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (3 * torch.randn(n, 16, generator=generator).to(dtype) for n in (4, 9, 9))
    ours = scope["reference"](layer(**options), q, k, v)

    ints = (torch.tensor(each) for each in ([[0]], [9], [0, 4]))
    tensors = (q[:, None], k[None, :, None], v[None, :, None])
    oracle = reference(*tensors, *ints, 0.25, logit_error=0.001, tanh_error=0.002, **options)
    theirs = (oracle.out, oracle.out_bound) if check == "output" else (oracle.lse, oracle.lse_bound)
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(actual, expected.view(actual.shape), rtol=1e-9, atol=0)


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
