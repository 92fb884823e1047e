import pytest
from hypothesis.errors import InvalidArgument
from sampling import sample

from pagefuzz import Supports
from pagefuzz._errors import UsageError
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies import batch_mixes, graph_replays, layer_layouts, page_tables, scenarios

NO_PAGE = Supports(graphs=True, page_sizes=64, max_pool_tokens=100)


@pytest.mark.parametrize(
    ("strategy", "arguments", "message"),
    [
        (scenarios, {"device": "gpu"}, "device must be 'cpu' or 'cuda', not 'gpu'"),
        (scenarios, {"supports": {"graphs": True}}, "supports must be a pagefuzz.Supports"),
        (scenarios, {"supports": Supports}, "supports must be a pagefuzz.Supports"),
        (scenarios, {"supports": NO_PAGE}, "no batch fits in max_pool_tokens=100"),
        (layer_layouts, {"max_layers": 0}, "max_layers must be an integer from 1 to 1024, not 0"),
        (batch_mixes, {"page_size": 1.5}, "page_size must be an integer"),
        (batch_mixes, {"supports": NO_PAGE}, "two pages of 64 do not fit"),
        (batch_mixes, {"supports": NO_PAGE, "page_size": 8}, "not among the page_sizes"),
        (page_tables, {"window": -1}, "window must be an integer"),
        (page_tables, {"lengths": []}, "lengths must list one or more"),
        (page_tables, {"lengths": [5, 7]}, "pairs .* not 5"),
        (page_tables, {"lengths": [(3, 2)]}, r"q_len <= kv_len .* not \(3, 2\)"),
        (page_tables, {"supports": Supports(max_pool_tokens=9), "lengths": [(1, 9)]}, "no batch"),
        (graph_replays, {"supports": Supports()}, "needs supports with graphs=True"),
        (graph_replays, {"supports": NO_PAGE}, "no batch fits"),
        (graph_replays, {"max_steps": True}, "max_steps must be an integer"),
    ],
)
def test_bad_arguments_are_rejected_before_any_draw(strategy, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        strategy(**arguments)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"dtypes": ["float64"]}, "dtypes has 'float64'; the choices are float16, bfloat16"),
        ({"dtypes": []}, "dtypes is empty"),
        ({"tolerates": ["nan"]}, "tolerates has 'nan'"),
        ({"page_sizes": []}, "page_sizes must hold positive integers"),
        ({"page_sizes": [16, 0]}, "page_sizes must hold positive integers"),
        ({"head_dims": lambda size: size % 8 == 0}, "head_dims must be a list, .* a function"),
        ({"max_q_len": 0}, "max_q_len must be a positive integer"),
        ({"logit_error": 0.5}, "logit_error must be between"),
        ({"roundings": 9}, "roundings must be an integer from 4 to 8"),
        ({"knobs": {"splits": []}}, r"knobs\['splits'\] must list integers"),
        ({"knobs": {"splits": 4}}, r"knobs\['splits'\] must list integers"),
        ({"head_dim_pairs": (192, 128)}, "head_dim_pairs"),
        ({"head_dim_pairs": [(192, 0)]}, "head_dim_pairs"),
        ({"head_dim_pairs": [(1024, 128)]}, "head_dim_pairs"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_declaration_names_its_field(declared, message):
    with pytest.raises(ValueError, match=message):
        Supports(**declared)


def test_a_single_value_stands_for_a_list_of_one():
    assert Supports(dtypes="bfloat16", page_sizes=16) == Supports(
        dtypes=["bfloat16"], page_sizes=[16]
    )


def test_a_range_with_no_practical_end_is_not_listed():
    for scenario in sample(Supports(page_sizes=range(16, 2**62, 16)), 10):
        assert all(pool.page_size % 16 == 0 for pool in scenario.pools)


@pytest.mark.parametrize("declared", [{"head_dims": [128, 1024]}, {"groups": [8, 512]}], ids=str)
def test_declared_sizes_past_the_formats_limits_are_never_drawn(declared):
    """Otherwise a finding's fixture could not be loaded."""
    for scenario in sample(Supports(**declared), 40):
        validate(scenario)


def test_a_declaration_that_no_scenario_fits_is_a_usage_error():
    with pytest.raises(UsageError, match="no batch fits in max_pool_tokens=64"):
        sample(Supports(page_sizes=[64], max_pool_tokens=64, max_rows=1, max_kv_len=1), 1)
