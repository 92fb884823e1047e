"""ALiBi, masks and special caches show in the text and on the page."""

import pytest
from building import eager, layer, pool, row, scenario
from msgspec.structs import replace
from pages import body_of, having, report_of, text_of

from pagefuzz._report.history import describe_history
from pagefuzz._verdict import Diagnosis, Failure

WRONG = Failure(check="output", message="off", step=0, layer=0, row=1)
PLAIN = row(0, 1, 3, [1])
TREE = replace(row(1, 3, 7, [2, 3]), mask=("100", "110", "101"))
WIDE = replace(row(1, 20, 300, range(2, 77)), mask=("1" * 200,) * 20)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([layer(alibi=(0.5, 0.25))], "head size 16, ALiBi"),
        ([layer(v_head_dim=8, latent=True)], "head size 16/8, latent cache"),
        (
            [layer(cache_dtype="float8_e5m2", v_scale=0.5)],
            "float8_e5m2 cache, K scale 1, V scale 0.5",
        ),
        ([layer(k_scale=2.0)], "K scale 2, V scale 1 (both unused)"),
        ([layer(), layer(id=1, shares_cache=0)], "reads the cache of layer 0"),
    ],
)
def test_a_layer_says_what_is_special_about_it(layers, words):
    case = scenario(eager(PLAIN, row(1, 1, 3, [2])), layers=layers)
    assert any(line.endswith(words) for line in describe_history(case, WRONG))
    assert words in text_of(body_of(report_of(case, WRONG)))


def test_the_table_has_a_column_of_masks_only_if_there_are_some():
    assert describe_history(scenario(eager(PLAIN, TREE)), WRONG)[-3:] == [
        "step  run as  row  request  q_len  kv_len  pages  mask",
        "0     eager   0    0        1      3       1      -",
        "              1    1        3      7       2 3    100 110 101  <- wrong",
    ]
    assert "mask" not in "".join(describe_history(scenario(eager(PLAIN)), WRONG))


def test_the_page_draws_the_mask_of_the_wrong_row():
    body = body_of(report_of(scenario(eager(replace(PLAIN, mask=("011",)), TREE)), WRONG))
    (grid,) = having(body, "mask")
    drawn = {th.text: "".join(str(len(having(td, "seen"))) for td in tds) for th, *tds in grid}
    assert drawn == {"4": "100", "5": "110", "6": "101"}
    assert "kv_len 7 · tree mask" in text_of(body)
    assert "from 4 to 6. A filled cell is seen. Earlier keys are all seen." in text_of(body)


def test_a_large_mask_is_folded():
    case = scenario(eager(PLAIN, WIDE), pools=[pool(pages=80)])
    assert describe_history(case, WRONG)[-1].endswith("custom, 20 by 200  <- wrong")
    body = body_of(report_of(case, WRONG))
    assert len(having(body, "seen")) == 17 * 40
    assert "from 260 to 299. A filled cell is seen. This is only a part" in text_of(body)


@pytest.mark.parametrize(("query", "key"), [(280, 100), (290, 170), (299, 298)])
def test_a_folded_mask_keeps_the_worst_query_and_the_key_at_fault(query, key):
    holed = "1" * (key - 100) + "0" + "1" * (299 - key)
    mask = tuple(holed if position == query else "1" * 200 for position in range(280, 300))
    case = scenario(eager(PLAIN, replace(WIDE, mask=mask)), pools=[pool(pages=80)])
    diagnosis = Diagnosis(kind="missed_keys", text="missed it", position=key)
    body = body_of(report_of(case, replace(WRONG, position=query, diagnosis=diagnosis)))
    (grid,) = having(body, "mask")
    (line,) = (line for line in grid if having(line, "marked"))
    assert (line[0].text, len(having(line, "seen"))) == (str(query), 39)


@pytest.mark.parametrize(
    ("selected", "shown"),
    [
        ((4, -1, -1, 0, 1, 2), "4 none*2 0-2"),
        (tuple(range(0, 80, 2)), "0 2 4 6 8 10 12 14 16 18 20 22 24 26 ... 78"),
    ],
)
def test_a_selection_is_shown_in_its_own_order(selected, shown):
    failure = Failure(check="output", message="", row=0, position=80, selected=selected)
    lines = describe_history(scenario(eager(PLAIN)), failure)
    assert f"selection of row 0, position 80: {shown}" in lines
