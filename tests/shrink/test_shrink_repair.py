from random import Random

import pytest
from building import eager, layer, pool, replay, row, scenario
from msgspec.structs import replace
from sampling import EVERY_FEATURE, EVERYTHING, is_small, sample

from pagefuzz import Supports
from pagefuzz._shrink.needs import possible_needs, shape_needs
from pagefuzz.scenario import _edits as edits
from pagefuzz.scenario._geometry import live_rows
from pagefuzz.scenario._repair import repair
from pagefuzz.scenario._validate import validate

UNIFORM = Supports(**EVERY_FEATURE, uniform_q_len=True, padding_tokens=False)


def edited_forms(drawn, rng):
    for feature in (*possible_needs(EVERYTHING), *shape_needs(EVERYTHING)):
        yield feature.remove(drawn)
    yield edits.with_page_size(drawn, rng.choice((1, 3, 16, 64)))
    yield edits.rescaled(drawn, 1)
    yield edits.set_layers(drawn, window=rng.randint(1, 200))
    yield replace(drawn, steps=drawn.steps[::-2])
    for index, step in enumerate(drawn.steps):
        chosen = step.rows.index(rng.choice(live_rows(step)))
        yield edits.with_step(drawn, index, replace(step, rows=step.rows[chosen:]))
        for field in ("q_len", "kv_len"):
            length = rng.randint(1, 2 * step.rows[chosen].kv_len)
            yield edits.with_row(drawn, index, chosen, **{field: length})


@pytest.mark.parametrize("supports", [EVERYTHING, UNIFORM], ids=["anything", "uniform rows"])
def test_valid_scenarios_are_left_alone(supports):
    for drawn in sample(supports, 80, keep=is_small):
        assert repair(drawn, supports) == drawn


def test_edited_scenarios_are_mended_once_and_for_all():
    rng = Random(0)
    for drawn in sample(EVERYTHING, 60, keep=is_small):
        for edited in edited_forms(drawn, rng):
            if edited != drawn:
                mended = repair(edited, EVERYTHING)
                validate(mended)
                assert repair(mended, EVERYTHING) == mended


def mended_rows(history, **fields):
    """The rows of the first step, once its last row has been edited."""
    mended = repair(edits.with_row(history, 0, -1, **fields), EVERYTHING)
    validate(mended)
    return mended.steps[0].rows


def test_a_shorter_row_keeps_its_first_pages_and_a_longer_one_gets_free_ones():
    history = scenario(eager(row(0, 6, 10, [7, 1, 3])))
    assert mended_rows(history, kv_len=5) == (row(0, 5, 5, [7, 1]),)
    assert mended_rows(history, kv_len=17) == (row(0, 6, 17, [7, 1, 3, 2, 4]),)


def test_a_row_that_would_write_a_shared_page_gets_its_own():
    history = scenario(eager(row(0, 1, 9, [7, 5, 3]), row(1, 1, 9, [7, 5, 4])))
    assert mended_rows(history, kv_len=6) == (row(0, 1, 9, [7, 5, 3]), row(1, 1, 6, [7, 1]))


def test_only_the_holes_that_come_into_view_are_filled():
    history = scenario(eager(row(0, 1, 13, [-1, -1, -1, 5])), layers=[layer(window=1)])
    assert mended_rows(history, q_len=3) == (row(0, 3, 13, [-1, -1, 1, 5]),)


def test_a_pool_that_runs_out_grows_by_whole_blocks():
    history = scenario(eager(row(0, 1, 5, [2, 3])), pools=[pool(pages=4, pages_per_block=2)])
    mended = repair(edits.with_row(history, 0, 0, kv_len=9), EVERYTHING)
    assert (mended.steps[0].rows[0].pages, mended.pools[0].pages) == (((2, 3, 4),), 6)


def test_steps_that_shared_a_graph_still_do():
    full = replay(row(0, 1, 2, [1]), row(1, 1, 2, [2]))
    edited = edits.with_step(scenario(full, full), 1, replace(full, rows=full.rows[:1]))
    mended = repair(edited, Supports(graphs=True, padding=["no_context"]))
    assert mended.steps == (full, replay(full.rows[0], row(None, 1, 0, [])))
    assert repair(edited, Supports(graphs=True, padding=[])).steps == (full, replay(full.rows[0]))
