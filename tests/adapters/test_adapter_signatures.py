"""No argument of an adapter goes untested in silence."""

import pytest

from pagefuzz._errors import UsageError

CORE = "q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale"
KERNEL = f"import functools, torch, pagefuzz\ndef kernel({CORE}, window=None): ...\n"
WRAPPER = """
def logged(inner):
    {wraps}
    def wrapper({arguments}):
        return inner(**kwargs)
    return wrapper
attention = logged(kernel)
"""
HOLDER = """
class Logged:
    def __init__(self, inner): self.inner = inner
    def __call__(self, **kwargs): return self.inner(**kwargs)
attention = Logged(kernel)
"""


@pytest.mark.parametrize(
    "source",
    [
        *(
            WRAPPER.format(wraps="", arguments=arguments)
            for arguments in ("*args, **kwargs", "q, *args, **kwargs", "**kwargs", "q, **kwargs")
        ),
        HOLDER,
        "attention = torch.nn.functional.scaled_dot_product_attention",
        "attention = torch.ops.aten.matmul",
        "attention = torch.nn.Identity()",
    ],
)
def test_a_hidden_signature_is_an_error(host, source):
    with pytest.raises(UsageError, match=r"signature cannot be read.*functools\.wraps"):
        host(KERNEL + source)


@pytest.mark.parametrize(
    ("source", "takes_window"),
    [
        (WRAPPER.format(wraps="@functools.wraps(inner)", arguments="*args, **kwargs"), True),
        (WRAPPER.format(wraps="", arguments="window, **kwargs"), True),
        (WRAPPER.format(wraps="@pagefuzz.supports(window=False)", arguments="**kwargs"), False),
        ("attention = functools.partial(kernel)", True),
        ("def attention(q, window, **kwargs): ...", True),
        ("def attention(**kwargs): ...", False),
        (f"def attention({CORE}, *args, **kwargs): ...", False),
    ],
)
def test_a_signature_that_hides_nothing_is_read(host, source, takes_window):
    assert host(KERNEL + source).info.supports.window is takes_window


@pytest.mark.parametrize(
    ("argument", "meant"),
    [
        ("local_window_len=None", "window"),
        ("attn_logit_softcapping=0.0", "softcap"),
        ("sink_logits=None", "sinks"),
        ("useCausal=True", "causal"),
        ("tree_mask=None", "mask"),
        ("swa_window", "window"),
    ],
)
def test_a_feature_under_another_name_is_an_error_with_the_likely_one(host, argument, meant):
    with pytest.raises(UsageError, match=f"did you mean '{meant}'"):
        host(f"def attention({CORE}, {argument}): ...")


def test_other_arguments_that_keep_their_defaults_are_listed(host):
    own = "*, lookback=None, mask_value=-1e9, out=None, splits=1, tree_mask=None, **rest"
    line = "import pagefuzz\n@pagefuzz.supports(masks=(), knobs={'splits': [1, 2]})"
    info = host(f"{line}\ndef attention({CORE}, {own}): ...").info
    assert (info.unpassed, info.writes_cache) == (("lookback", "mask_value", "tree_mask"), False)


def test_a_class_lists_them_too_and_says_whether_it_writes_the_cache(host):
    source = """\
class Glue:
    def __init__(self, model, cache, limits, backend="auto"): ...
    def plan(self, batch): ...
    def attend(self, layer, q, out=None, splits=1): ...
class Writing(Glue):
    def write(self, layer, k, v): ...
"""
    assert host(source, "Glue").info.unpassed == ("splits", "backend")
    assert [host(source, name).info.writes_cache for name in ("Glue", "Writing")] == [False, True]
