"""`pagefuzz.testing.check` and `step_tensors`, as a user's own tests call them."""

import subprocess
import sys

import pytest
import torch
from building import eager, layer, replay, row, scenario
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from msgspec.structs import replace
from sampling import EVERYTHING, is_small, sample

import pagefuzz
from pagefuzz._errors import UsageError
from pagefuzz.backends.tiled import Tiled
from pagefuzz.oracle import paged_attention, reference
from pagefuzz.scenario import Data
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.testing import check, step_tensors, supports_of

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def with_context(kv_len, **fields):
    return scenario(eager(row(0, 1, kv_len, range(1, 1 + -(-kv_len // 4)))), **fields)


def right(q, window, **core):
    return paged_attention(q, window=window, **core)[0].to(q.dtype)


def drops_a_key_after_8(q, kv_lens, **core):
    return right(q, None, kv_lens=kv_lens - (kv_lens > 8).int(), **core)


@pagefuzz.supports(max_kv_len=20)
def picky(q, **core):
    if core["kv_lens"].max() > 10:
        raise pagefuzz.Unsupported("too long")
    return right(q, None, **core)


@pytest.mark.parametrize("backend", [right, Tiled, "tiled", f"{__file__}:right"])
def test_a_right_backend_passes_in_each_form(backend):
    assert supports_of(backend, device="cpu").window
    check(backend, with_context(9, layers=[layer(window=3)]), device="cpu")


def test_a_failure_has_the_findings_text():
    text = r"(?s)drops_a_key_after_8: wrong output.*What it did: .*In step 0, layer 0: row 0"
    with pytest.raises(AssertionError, match=text):
        check(drops_a_key_after_8, with_context(9), device="cpu")


def test_checks_other_than_the_outputs_are_made():
    def scribbles(q, **core):
        core["k_cache"][11].zero_()
        return right(q, None, **core)

    with pytest.raises(AssertionError, match="check `cache`"):
        check(scribbles, with_context(3), device="cpu")


def test_hypothesis_shrinks_a_failure_and_the_last_example_is_diagnosed():
    tried = []

    @SEEDED
    @given(st.integers(1, 40))
    def users_test(kv_len):
        tried.append(kv_len)
        check(drops_a_key_after_8, with_context(kv_len, data=Data(queries="plain")), device="cpu")

    with pytest.raises(AssertionError, match="What it did"):
        users_test()
    assert tried[-1] == 9


@pytest.mark.parametrize(
    ("kv_len", "reason"),
    [(11, "picky refused: too long"), (21, "does not declare a context of 21")],
)
def test_what_is_not_judged_does_not_pass(kv_len, reason):
    with pytest.raises(pagefuzz.Unsupported, match=reason):
        check(picky, with_context(kv_len), device="cpu")

    @SEEDED
    @given(st.integers(kv_len, kv_len + 3))
    def users_test(length):
        check(picky, with_context(length), device="cpu")

    with pytest.raises(Unsatisfiable):
        users_test()


def test_bad_input_is_explained():
    case = with_context(3)
    for call, error, message in [
        (lambda: check(right, replace(case, steps=())), ValueError, "steps: "),
        (lambda: check(lambda *args, **named: None, case), UsageError, "cannot be read"),
        (lambda: check("tild", case), UsageError, "did you mean tiled"),
        (lambda: check(right, case, device="gpu"), ValueError, "device must be"),
        (lambda: step_tensors(case, 1), ValueError, "no step 1"),
        (lambda: step_tensors(case, layer=2), ValueError, "no layer 2"),
        (lambda: step_tensors(case, also=["windw"]), ValueError, "did you mean window"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_steps_tensors_are_those_that_the_adapter_is_given():
    calls = []

    def keeps(q, window, max_kv_len, **core):
        named = {"q": q, "window": window, "max_kv_len": max_kv_len, **core}
        calls.append({n: v.clone() if torch.is_tensor(v) else v for n, v in named.items()})
        return right(q, window, **core)

    steps = eager(row(4, 2, 6, [5, 2])), eager(row(4, 1, 7, [5, 2]), row(7, 3, 5, [9, 1]))
    history = scenario(*steps, layers=[layer(window=2), layer(id=3, window=5)])
    check(keeps, history, device="cpu")
    for kept, (step, id) in zip(calls, [(0, 0), (0, 3), (-1, None), (1, 3)], strict=True):
        torch.testing.assert_close(step_tensors(history, step, id, also=["max_kv_len"]), kept)


def test_the_oracle_takes_them_with_every_feature():
    in_a_graph = scenario(replay(row(0, 1, 3, [1]), tokens=2, max_q_len=2))
    masked = scenario(eager(replace(row(0, 2, 3, [1]), mask=("10", "01"))))
    in_fp8 = with_context(3, layers=[layer(cache_dtype="float8_e4m3fn", k_scale=0.5)])
    names = set()
    for drawn in (in_a_graph, masked, in_fp8, *sample(EVERYTHING, 40, keep=is_small)):
        arguments = step_tensors(drawn, layer=cached_layers(drawn)[-1].id)
        names |= arguments.keys()
        finite = reference(**arguments).out.isfinite().all(-1).all(-1)
        assert finite.sum() >= sum(r.q_len for r in drawn.steps[-1].rows if not r.is_padding)
    assert names >= {"window", "softcap", "mask", "k_scale"}


def test_importing_it_does_not_load_torch():
    program = "import sys, pagefuzz.testing; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
