"""vLLM's and SGLang's real kernels, under Triton's interpreter in a child process."""

from importlib.util import find_spec
from itertools import islice

import pytest
from building import eager, layer, pool, row, scenario
from interpreting import needs_the_interpreter
from msgspec.structs import replace
from sampling import sample

from pagefuzz._store.ledger import load_ledger
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.worker import Worker

LIBRARIES = {"vllm-triton": "vllm", "sglang-decode": "sglang", "sglang-extend": "sglang"}


@pytest.fixture(scope="module", params=LIBRARIES)
def worker(request):
    if find_spec(LIBRARIES[request.param]) is None:
        pytest.skip(f"{LIBRARIES[request.param]} is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with Worker(Target(request.param, "cpu")) as started:
            yield started


def assert_right(worker, case):
    verdict = worker.run(case)
    assert not verdict.failures
    assert verdict.calls, verdict.refusal


def is_quick_and_ordinary(case):
    """Defects of the libraries' own lie at a window of 1, extreme logits and FP8."""
    heads = sum(each.q_heads for each in case.layers)
    rows = sum(len(step.rows) for step in case.steps)
    extreme = case.data.logit_shift or case.data.gain > 1
    odd_window = any(each.window and (each.window == 1 or not each.causal) for each in case.layers)
    fp8 = any(each.cache_dtype for each in case.layers)
    return heads <= 6 and 4 <= heads * rows <= 12 and not (extreme or odd_window or fp8)


@needs_the_interpreter
def test_drawn_scenarios_agree_with_the_oracle(worker):
    known = load_ledger().for_backend(worker.info)
    drawn = sample(worker.info.supports, 12, keep=is_quick_and_ordinary)
    # An adapter may refuse what `Supports` cannot express, such as rows with different trees.
    verdicts = (worker.run(case) for case in drawn if not any(e.steps_hit(case) for e in known))
    answered = list(islice((each for each in verdicts if each.failures or not each.refusal), 3))
    assert [(each.failures, each.checked) for each in answered] == [((), True)] * 3


@needs_the_interpreter
def test_every_option_at_once_agrees_on_each_path(worker):
    supports = worker.info.supports
    q_len = min(3, supports.max_q_len)
    options = {"window": 40, "softcap": 5.0, "sinks": (0.5, 2.0), "scale": 0.3}
    # The first two values of each knob are a split context and a less split one.
    settings = [{knob: value} for knob, values in supports.knobs.items() for value in values[:2]]
    for knobs in settings or [{}]:
        case = scenario(
            eager(row(0, q_len, 70, [5, 2, 7, 1, 3]), row(None, 1, 0, []), row(1, 1, 16, [4])),
            layers=[layer(head_dim=32, **options)],
            pools=[pool(page_size=16, pages=8, storage="fused")],
            knobs=knobs,
            nan_free_pages=True,
            nan_tails=True,
        )
        assert_right(worker, case)


@needs_the_interpreter
def test_an_fp8_cache_is_exact_unless_sglang_computes_in_fp8(worker):
    def failed(q_heads, **knobs):
        case = scenario(
            eager(row(0, 1, 20, [3, 1])),
            layers=[layer(q_heads=q_heads, head_dim=32, cache_dtype="float8_e4m3fn", k_scale=0.5)],
            pools=[pool(page_size=16, pages=4)],
            knobs=knobs,
        )
        verdict = worker.run(case)
        assert verdict.calls
        return bool(verdict.failures)

    name = worker.info.name
    assert (failed(1), failed(2)) == (name == "sglang-extend", name != "vllm-triton")
    if name == "sglang-extend":
        assert not failed(2, bf16_dot=1)


@needs_the_interpreter
def test_a_tree_that_fits_its_window_agrees(worker):
    if not worker.info.supports.masks:
        pytest.skip("it takes no masks")
    siblings = replace(row(0, 3, 20, [3, 1]), mask=("100", "110", "101"))
    layers, pools = [layer(head_dim=32, window=20)], [pool(page_size=16, pages=4)]
    assert_right(worker, scenario(eager(siblings), layers=layers, pools=pools))


def test_with_no_gpu_and_no_interpreter_it_is_a_skip_that_says_what_to_do(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Unavailable, match=r"pip install sglang.*TRITON_INTERPRET=1"):
        Worker(Target("sglang-decode", "cpu"))


def test_an_interpreter_that_numpy_breaks_is_no_finding(tmp_path, monkeypatch):
    (tmp_path / "old.py").write_text(
        "import sys, types, numpy\n"
        "sys.modules['triton'] = types.SimpleNamespace(__version__='3.6.0')\n"
        "numpy.__version__ = '2.4.0'\n"
        "def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale): ...\n"
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(Unavailable, match=r"numpy<2\.4"):
        Worker(Target(f"{tmp_path}/old.py:attention", "cpu"))


@needs_the_interpreter
def test_vllms_cache_write_rounds_and_saturates(worker):
    if worker.info.name != "vllm-triton":
        pytest.skip("pagefuzz writes its cache")
    layers = [layer(head_dim=32, cache_dtype="float8_e4m3fn", k_scale=0.75, v_scale=3 / 1024)]
    step, pools = eager(row(0, 9, 20, [3, 1])), [pool(page_size=16, pages=4)]
    assert_right(worker, scenario(step, layers=layers, pools=pools, off_grid=True))


@needs_the_interpreter
@pytest.mark.skipif(find_spec("vllm") is None, reason="vllm is not installed")
def test_vllms_4_bit_kernels_agree_on_each_path(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    step = eager(row(0, 3, 40, [5, 2, 7]), row(1, 1, 16, [4]))
    layers = [layer(kv_heads=2, head_dim=40, token_scales="int4")]
    with Worker(Target("vllm-triton-int4", "cpu")) as started:
        for split, storage in enumerate(("separate", "fused")):
            pools, knobs = [pool(page_size=16, pages=8, storage=storage)], {"split": split}
            case = scenario(step, layers=layers, pools=pools, knobs=knobs, off_grid=True)
            assert_right(started, case)
