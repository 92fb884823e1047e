import pytest
from newcomers import CONVENTIONS, MALFORMED, NO_LSE, PLAIN, changed, returns

from pagefuzz._onboarding.conventions import first_miss
from pagefuzz._verdict import PROTOCOL
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

RULES = {
    "window_one_wider": "`window` counts the query's own key",
    "window_one_narrower": "`window` counts the query's own key",
    "lse_base_2": "natural log",
    "hnd": "wants HND",
    "lengths_without_queries": "`kv_lens` counts a row's new tokens",
    "top_left": "aligned bottom-right",
    "no_mask": "Attention is causal",
    "interleaved_groups": "`h // group`",
    "default_scale": "`scale` is not always",
    "consecutive_pages": "`page_table[row, p // page_size]`",
}
MESSAGES = {
    "none": "returned None",
    "flat_heads": "out has shape [1, 64], not [tokens, q_heads, dim]",
    "heads_first": "first two axes look swapped",
    "float32": "out has dtype torch.float32, not torch.float16",
    "device": "out is on meta",
    "numpy": "not a tensor",
    "lse_heads_first": "lse has shape [2, 1], not [tokens, q_heads]",
    "lse_half": "lse has dtype torch.float16",
}


def miss_of(backend):
    supports = backend.info.supports

    def run(scenario):
        validate(scenario)
        return None if refusal(supports, scenario) else backend.run(scenario, explain=True)

    return first_miss(run, supports)


def test_a_right_adapter_misses_nothing(host):
    assert miss_of(host(PLAIN)) is None
    assert miss_of(Host(Target("tiled", "cpu"))) is None


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_wrong_convention_is_named(host, name):
    for lse in ([],) if name == "lse_base_2" else ([], [NO_LSE]):
        miss = miss_of(host(changed(*CONVENTIONS[name], *lse)))
        assert RULES[name] in miss.advice
        assert miss.spoils_all == (name == "hnd")


@pytest.mark.parametrize(("is_on", "misses"), [("is not None", False), ("", True)])
def test_a_right_edge_of_zero_is_not_off(host, is_on, misses):
    edge = f"0 if causal else window_right if window_right {is_on} else kv_len"
    edits = ("window=None", "window, causal, window_right"), ("behind < 0", f"-behind > ({edge})")
    miss = miss_of(host(changed(*edits)))
    assert bool(miss and "no key after `p + window_right`" in miss.advice) == misses


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_answer_is_named(host, name):
    (failure,) = miss_of(host(changed(*MALFORMED[name]))).failures
    assert failure.origin == PROTOCOL
    assert MESSAGES[name] in failure.message


@pytest.mark.parametrize(
    ("argument", "rule"),
    [("causal", "sees to the end"), ("softcap", "cap comes after"), ("sinks", "one more key")],
)
def test_an_ignored_option_is_named(host, argument, rule):
    assert rule in miss_of(host(changed(("window=None", f"window, {argument}")))).advice


def test_a_silent_decode_kernel_is_told_how_to_say_so(host):
    assert "max_q_len=1" in miss_of(host(changed(returns("out[: len(kv_lens)]")))).advice


def test_a_convention_is_not_blamed_against_the_diagnosis(host):
    miss = miss_of(host(changed(("scale * torch", "2 * scale * torch"), NO_LSE)))
    assert miss.failures[0].diagnosis.kind == "wrong_scale"
    assert "convention" not in miss.advice
