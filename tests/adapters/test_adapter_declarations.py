import pytest
import torch
from newcomers import PLAIN, changed, with_line
from sampling import is_small, sample

import pagefuzz
from pagefuzz._errors import UsageError
from pagefuzz.scenario._simple import one_step

CORE = "q, k_cache, v_cache, page_table, kv_lens, q_indptr"
CLASS = """\
class Glue:
    def __init__(self, model, cache, limits): ...
    def plan(self, batch): ...
    def attend(self, layer, q, out): ...
"""


@pytest.mark.parametrize(
    "sizes", ["[32, 16]", "(16, 32)", "{16, 32}", "range(16, 33, 16)", "range(32, 0, -16)"]
)
def test_sizes_are_any_collection(host, sizes):
    line = f"@pagefuzz.supports(page_sizes={sizes}, head_dims={sizes}, max_q_len=1, max_kv_len=99)"
    backend = host(with_line(PLAIN, line))
    drawn = sample(backend.info.supports, 40)
    assert {pool.page_size for each in drawn for pool in each.pools} == {16, 32}
    assert {layer.head_dim for each in drawn for layer in each.layers} == {16, 32}
    verdict = backend.run(drawn[-1])
    assert (verdict.failures, verdict.checked) == ((), True)


def test_an_endless_range_is_cut_at_the_limit():
    assert pagefuzz.Supports(head_dims=range(8, 10**15, 8)).head_dims == range(8, 577, 8)


def test_every_optional_argument_arrives_as_documented(host):
    backend = host(f"""\
import torch, pagefuzz
from pagefuzz.oracle import paged_attention

@pagefuzz.supports(knobs={{"splits": [3, 5]}})
def attention(
    {CORE}, scale, *, window, causal, softcap, sinks, max_q_len, max_kv_len, out, splits, tile=7
):
    assert page_table.dtype == kv_lens.dtype == q_indptr.dtype == torch.int32
    assert (max_q_len, max_kv_len) == (q_indptr.diff().max(), kv_lens.max())
    assert (type(scale), type(causal), type(max_q_len), type(max_kv_len)) == (float, bool, int, int)
    assert sinks is None or (sinks.dtype, sinks.shape) == (torch.float32, q.shape[1:2])
    assert out.isnan().all() and splits in (3, 5) and tile == 7
    options = dict(window=window, causal=causal, softcap=softcap, sinks=sinks)
    out.copy_(paged_attention({CORE}, scale, **options)[0])
""")
    drawn = sample(backend.info.supports, 25, keep=is_small)
    layers = [layer for each in drawn for layer in each.layers]
    for option in ("window", "softcap", "sinks"):
        assert any(getattr(layer, option) for layer in layers)
    assert not all(layer.causal for layer in layers)
    for scenario in drawn:
        verdict = backend.run(scenario)
        assert (verdict.failures, verdict.checked) == ((), True)


def test_a_refusal_keeps_its_reason(host):
    source = "import pagefuzz\n" + changed(("# checks", "raise pagefuzz.Unsupported('why')"))
    backend = host(source)
    assert backend.run(one_step(backend.info.supports)).refusal == "why"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"page_size": 16}, "no argument 'page_size'; did you mean 'page_sizes'"),
        ({"causal": False}, "did you mean 'non_causal'"),
        ({"page_sizes": []}, "page_sizes must hold positive integers"),
        ({"page_sizes": range(0, 10**15, 16)}, "page_sizes must hold positive integers"),
        ({"page_sizes": "16"}, "page_sizes must hold positive integers"),
        ({"page_sizes": True}, "page_sizes must hold positive integers"),
        ({"page_sizes": lambda size: True}, "not a function"),
        ({"page_sizes": iter([16])}, "not an iterator"),
        ({"head_dims": [1024]}, "no size within pagefuzz's limit, 576"),
        ({"head_dim_pairs": (192, 128)}, r"must list \(QK, V\) sizes"),
        ({"head_dim_pairs": None}, r"must list \(QK, V\) sizes"),
        ({"dtypes": [torch.float64]}, "dtypes has 'float64'; the choices are float16, bfloat16"),
        ({"max_q_len": 0}, "max_q_len must be a positive integer"),
        ({"graphs": "no"}, "graphs must be True or False"),
        ({"window": 128}, "window must be True or False"),
        ({"knobs": ["splits"]}, "knobs must map names"),
        ({"knobs": {"splits": 4}}, "must list integers"),
        ({"logit_error": "small"}, "logit_error must be between"),
    ],
)
def test_a_bad_declaration_is_explained(declared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pagefuzz.supports(**declared)


@pytest.mark.parametrize(
    ("line", "arguments", "message"),
    [
        ("", "q, block_table", "'block_table'; did you mean 'page_table'"),
        ("", f"{CORE}, sm_scale=None", "keep its default; did you mean 'scale'"),
        ("", f"{CORE}, scale, window_size=None", r"did you mean 'window'.*\(window=False\)"),
        ("", f"{CORE}, scale, soft_cap=None", "did you mean 'softcap'"),
        ("", "*args", "must name its arguments"),
        ("", "q, /", "positional-only"),
        ("@pagefuzz.supports", "q", "keywords only"),
        ("@pagefuzz.supports(window=True)", "q", "has no argument 'window'"),
        ("@pagefuzz.supports(knobs={'splits': [1]})", "q", "knob 'splits' but has no such"),
        ("@pagefuzz.supports(knobs={'scale': [1]})", "q, scale", "has the name of an argument"),
    ],
)
def test_a_bad_signature_is_explained(host, line, arguments, message):
    with pytest.raises(UsageError, match=message):
        host(with_line(f"def attention({arguments}): ...", line))


def test_arguments_of_its_own_are_left_alone(host):
    own = "k_scale=1.0, out_dtype=None, block_size=16, is_causal=True, window=None, window_left=0"
    line = "@pagefuzz.supports(non_causal=False)"
    supports = host(with_line(f"def attention({CORE}, scale, {own}): ...", line)).info.supports
    assert (supports.window, supports.non_causal) == (True, False)


def test_a_missing_object_lists_those_that_are_there(host):
    with pytest.raises(UsageError, match=r"defines no 'attend'; it has attention$"):
        host("from math import log\n" + PLAIN, "attend")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("q, out", "q", r"cannot be called as attend\(layer, q, out\)"),
        ("model, cache, limits", "cache", r"cannot be called as __init__\(model, cache, limits\)"),
        ("__init__", "start", r"cannot be called as __init__\(model, cache, limits\)"),
        ("Glue:", "Glue:\n    supports = {'graphs': True}", "must be a pagefuzz.Supports"),
        (
            "class Glue:",
            "import pagefuzz\nclass Glue:\n    support = pagefuzz.Supports()",
            "no `support`; did you mean `supports`",
        ),
        ("Glue:", "Glue:\n    def write_cache(self, layer, k, v): ...", "did you mean `write`"),
    ],
)
def test_a_bad_class_is_explained(host, old, new, message):
    with pytest.raises(UsageError, match=message):
        host(CLASS.replace(old, new), "Glue")


@pytest.mark.parametrize(
    "helper",
    ["def _append(self, layer, k, v): ...", "def update(self, batch): ...", "store = None"],
)
def test_a_helper_is_not_taken_for_a_misspelt_write(host, helper):
    assert host(f"{CLASS}    {helper}\n", "Glue").info.supports == pagefuzz.Supports()


def test_the_decorator_adds_to_a_class_and_leaves_its_base_alone():
    class Base:
        supports = pagefuzz.Supports(graphs=True, max_q_len=4)

    @pagefuzz.supports(max_q_len=1)
    class Decode(Base): ...

    assert Decode.supports == pagefuzz.Supports(graphs=True, max_q_len=1)
    assert Base.supports.max_q_len == 4
