"""What an incident's keys mean. Stored incidents rely on every value here."""

import json

import pytest
from building import eager, layer, pool, replay, row, scenario
from incident_files import opened

from pagefuzz._store.fixture import load_fixture

LAYER = layer(q_heads=4, kv_heads=2)


def tables(case, step=0, pool=0):
    return [list(each.pages[pool]) for each in case.steps[step].rows]


def test_the_least_that_opens(tmp_path):
    path = tmp_path / "least.toml"
    path.write_text("q_heads = 2\nhead_dim = 16\npage_size = 4\nkv_lens = [9, 2]\n")
    assert load_fixture(path).scenario == scenario(
        eager(row(0, 1, 9, [6, 4, 3]), row(1, 1, 2, [5])),
        layers=[layer(kv_heads=2)],
        pools=[pool(pages=7)],
        dtype="bfloat16",
    )


def test_every_option_reaches_the_scenario(tmp_path):
    options = {"v_head_dim": 8, "scale": 0.3, "window": 6, "causal": False, "softcap": 30.0}
    more = {"layout": "HND", "pool_pages": 50, "seed": 7, "knobs": {"splits": 3}}
    case = opened(
        tmp_path, kv_lens=[5], q_lens=2, dtype="torch.float16", sinks=[1, 2, 3, 4], **options | more
    )
    assert case.layers == (layer(q_heads=4, kv_heads=2, sinks=(1, 2, 3, 4), **options),)
    assert case.pools == (pool(pages=50, layout="HND"),)
    assert case.steps == (eager(row(0, 2, 5, [49, 48])),)
    assert (case.dtype, case.data.seed, case.knobs) == ("float16", 7, {"splits": 3})


def test_the_libraries_ways_to_say_off(tmp_path):
    assert opened(tmp_path, kv_lens=[5], window=-1, softcap=0.0).layers == (LAYER,)


def test_a_table_may_use_page_0_and_large_ids(tmp_path):
    case = opened(tmp_path, kv_lens=[6, 3], page_table=[[0, 900_000], [1]])
    assert tables(case) == [[0, 900_000], [1]]
    assert (case.pools[0].scratch_page, case.pools[0].pages) == (2, 900_004)


@pytest.mark.parametrize(("unused", "filler"), [(0, "scratch"), (-1, "negative"), (77, "free")])
def test_a_padded_table_keeps_its_width_and_its_kind_of_filler(tmp_path, unused, filler):
    table = [[5, 2, unused, unused], [3, unused, unused, unused]]
    case = opened(tmp_path, kv_lens=[6, 3], page_table=table)
    assert (tables(case), case.filler, case.spare_context) == ([[5, 2], [3]], filler, 10)
    assert opened(tmp_path, kv_lens=[6, 3], page_table=table, filler="free").filler == "free"


def test_rows_may_share_a_prefix(tmp_path):
    table = [[7, 8, 1], [7, 8, 2]]
    assert tables(opened(tmp_path, kv_lens=[9, 11], page_table=table)) == table


@pytest.mark.parametrize("null", [0, -1])
def test_pages_behind_the_window_may_be_gone(tmp_path, null):
    case = opened(tmp_path, kv_lens=[14], window=4, page_table=[[null, null, 5, 6]])
    assert tables(case) == [[-1, -1, 5, 6]]


def test_padding_rows_as_engines_dump_them(tmp_path):
    case = opened(
        tmp_path,
        kv_lens=[3, 0, 1, 1, 0],
        q_lens=[1, 1, 1, 1, 0],
        requests=[40, 41, -1, -1, 42],
        page_table=[[2], [0], [9], [9], [0]],
    )
    dummy = row(None, 1, 1, [9])
    rows = (row(40, 1, 3, [2]), row(None, 1, 0, []), dummy, dummy, row(None, 0, 0, []))
    assert case.steps == (eager(*rows),)


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        (..., row(None, 2, 2, [0])),
        ("no_context", row(None, 2, 0, [])),
        ("no_queries", row(None, 0, 0, [])),
    ],
)
def test_a_graph_is_padded_to_its_rows(tmp_path, kind, padding):
    case = opened(tmp_path, kv_lens=[3], q_lens=2, graph_rows=3, padding=kind)
    assert case.steps == (replay(row(0, 2, 3, [3]), padding, padding),)


def test_steps_keep_their_requests_pages_and_share_a_graph(tmp_path):
    steps = [
        {"kv_lens": [4, 2], "q_lens": [4, 2], "graph_rows": 0},
        {"kv_lens": [5, 4], "q_lens": [1, 2]},
        {"kv_lens": [5], "requests": [1]},
    ]
    case = opened(tmp_path, steps=steps, graph_rows=2, graph_tokens=4)
    graph = {"tokens": 4, "max_q_len": 2}
    assert case.steps == (
        eager(row(0, 4, 4, [6]), row(1, 2, 2, [5])),
        replay(row(0, 1, 5, [6, 4]), row(1, 2, 4, [5]), **graph),
        replay(row(1, 1, 5, [5, 3]), row(None, 1, 1, [0]), **graph),
    )


@pytest.fixture
def of_model(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"]
    config = {"model_type": "gpt_oss", "num_hidden_layers": 4, "layer_types": kinds}
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    shape = {"model": "config.json", "q_heads": ..., "kv_heads": ..., "head_dim": ...}
    return lambda **keys: opened(tmp_path, kv_lens=[200], **shape | keys)


def test_a_model_gives_the_first_layer_of_each_kind(of_model):
    case = of_model()
    seen = [(each.id, each.kv_heads, each.window, each.pool) for each in case.layers]
    assert seen == [(0, 8, 128, 0), (3, 8, None, 1)]
    assert (case.dtype, len(case.pools)) == ("float16", 2)


def test_an_incident_picks_layers_and_shards_heads(of_model):
    (only,) = of_model(layers=[3], q_heads=16, kv_heads=2).layers
    assert (only.id, only.pool, only.group, only.head_dim, len(only.sinks)) == (3, 0, 8, 64, 16)
    assert only.sinks[:4] == (2.5, 6.0, -2.0, 1.5)


def test_a_config_that_names_no_family_opens(tmp_path):
    config = {"num_hidden_layers": 2, "num_attention_heads": 6, "hidden_size": 192}
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": 9}))
    shape = {"q_heads": ..., "kv_heads": ..., "head_dim": ...}
    (only,) = opened(tmp_path, kv_lens=[5], model="config.json", **shape).layers
    assert (only.q_heads, only.kv_heads, only.head_dim, only.window) == (6, 6, 32, 9)
