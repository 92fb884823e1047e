import pytest
from newcomers import BUGS, LIMITS, changed, checks, with_line
from sampling import sample

from pagefuzz._onboarding.probe import Probe, as_advice

DECLARATIONS = {
    "page_256s": {"page_sizes": [256, 512]},
    "contiguous": {"layouts": ["NHD"], "storages": ["separate"], "strided_q": False},
    "uniform": {"uniform_q_len": True},
    "small": {"max_rows": 3, "max_kv_len": 500, "max_q_len": 5, "window": False},
    "one_assert": {"dtypes": ["bfloat16"], "head_dims": [128], "page_sizes": [32]},
    "everything": {
        "dtypes": ["bfloat16"],
        "head_dims": [80],
        "page_sizes": [48],
        "groups": [6, 7],
        "max_q_len": 1,
        "padding": ["dummy_page"],
    },
}
# Only to keep the tests quick: the probe works within whatever is declared.
CHEAP = "@pagefuzz.supports(max_kv_len=600, max_rows=4, max_q_len=8)"


def source_with(*conditions):
    return with_line(changed(checks(*conditions)), CHEAP)


def declaration(backend, allowed=lambda scenario: True):
    return Probe(backend, backend.info.supports, allowed).declaration


@pytest.mark.parametrize("name", DECLARATIONS)
def test_the_printed_line_gives_a_clean_run(host, name):
    source = source_with(*LIMITS[name])
    found = declaration(host(source))
    assert found == DECLARATIONS[name]
    line = as_advice(found).splitlines()[-1]
    pasted = host(source.replace(CHEAP, f"{line}\n{CHEAP}"))
    for scenario in sample(pasted.info.supports, 12, key=name):
        verdict = pasted.run(scenario)
        assert verdict.calls
        assert not verdict.failures


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_that_raises_is_not_taken_for_a_limit(host, name):
    assert declaration(host(source_with(BUGS[name]))) == {}


def test_a_bug_beside_a_limit_takes_no_size_away(host):
    source = source_with("page_size in (1, 4, 16)", BUGS["full_last_page"])
    assert declaration(host(source)) == {"page_sizes": [1, 4, 16]}


def test_a_kernel_that_never_runs_gets_no_declaration(host):
    assert declaration(host(source_with("False"))) is None


def test_what_may_not_be_run_is_not_probed(host):
    backend = host(source_with("page_size != 3"))
    assert declaration(backend, lambda scenario: scenario.pools[0].page_size != 3) == {}
