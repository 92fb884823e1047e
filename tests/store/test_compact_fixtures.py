"""Format 2: runs are written once, and open as they were."""

import json
from random import Random

import msgspec
import pytest
from building import eager, layer, pool, replay, row, scenario
from sampling import WITH_OPERANDS, is_small, sample
from stored_files import COMPACT

from pagefuzz._errors import UsageError
from pagefuzz._store.compact import CompactScenario, compacted, expanded
from pagefuzz._store.fixture import Fixture, load_fixture, save_fixture
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import ceil_div

PADDING = row(None, 1, 1, [0])
PAGES = Random(0).sample(range(1, 4000), 3999)


def decodes(steps, kv_lens):
    def decode(request, kv_len):
        return row(request, 1, kv_len, PAGES[500 * request :][: ceil_div(kv_len, 4)])

    rows = ([decode(r, kv_len + n) for r, kv_len in enumerate(kv_lens)] for n in range(steps))
    return [replay(*each, PADDING) for each in rows]


DECODES = decodes(300, [1])
# name: (steps, layers, the most bytes)
REGULAR = {
    "one step again": ([eager(row(0, 1, 1, [1]))] * 2000, 1, 600),
    "decode steps": (decodes(300, [1, 7]), 1, 1800),
    "new requests": ([eager(row(n, 1, 1, [1])) for n in range(300)], 1, 600),
    "new requests on new pages": ([eager(row(n, 1, 1, [n + 1])) for n in range(300)], 1, 600),
    "new requests beside one that decodes": (
        [eager(*step.rows[:1], row(n + 1, 1, 1, [PAGES[-1]])) for n, step in enumerate(DECODES)],
        1,
        1200,
    ),
    "eager steps and replays in turn": (
        [step if n % 2 else eager(step.rows[0]) for n, step in enumerate(DECODES)],
        1,
        1400,
    ),
    "like layers": ([eager(row(0, 1, 1, [1]))], 128, 600),
    "like rows": (
        [
            replay(
                *(row(n, 1, 120, range(1 + 30 * n, 31 + 30 * n)) for n in range(99)),
                *[PADDING] * 29,
            )
        ],
        1,
        800,
    ),
    "a prefill between replays": (
        [*decodes(50, [9]), eager(row(5, 2000, 2000, range(500, 0, -1))), *decodes(50, [59])],
        1,
        1400,
    ),
}


@pytest.mark.parametrize("name", REGULAR)
def test_a_regular_history_is_short_and_opens_as_it_was(tmp_path, name):
    steps, layers, most_bytes = REGULAR[name]
    case = scenario(*steps, layers=[layer(id=2 * n) for n in range(layers)], pools=[pool(4, 4000)])
    fixture = Fixture(format=1, scenario=case)
    path = save_fixture(fixture, tmp_path)
    assert json.loads(path.read_bytes())["format"] == 2
    assert path.stat().st_size <= most_bytes
    assert load_fixture(path) == fixture
    both = Fixture(format=1, preceded_by=(case,), scenario=case)
    assert load_fixture(save_fixture(both, tmp_path)) == both


def test_an_irregular_history_lists_each_page_once(tmp_path):
    steps = decodes(120, [1500, 1200])
    case = scenario(*(step for n, step in enumerate(steps) if n % 3), pools=[pool(4, 4000)])
    path = save_fixture(Fixture(format=1, scenario=case), tmp_path)
    assert path.read_text().count(f" {PAGES[1]},") == 1
    assert load_fixture(path).scenario == case


def test_any_scenario_opens_as_it_was():
    # The first row's -1 is no page, though it is as far from the second's 2 as the rest are.
    rows = (row(n, 1, 8, [3 * n - 1, 3 * n + 1]) for n in range(4))
    evicted = scenario(eager(*rows), layers=[layer(window=1)])
    for case in (evicted, *sample(WITH_OPERANDS, 150, keep=is_small)):
        stored = json.loads(json.dumps(compacted(msgspec.to_builtins(case))))
        msgspec.convert(stored, CompactScenario)
        assert msgspec.convert(expanded(stored), Scenario) == case


def test_any_nearly_regular_history_opens_as_it_was():
    rng, kinds = Random(0), set()

    def pattern(request):
        adds = rng.choice((0, 0, 10, -10)), rng.choice((0, 0, 1, 2)), rng.choice((0, 0, 1))
        return lambda n: (
            500 + request + adds[0] * n,
            1 + adds[1] * n,
            1 + 50 * request + adds[2] * n,
        )

    def row_of(request, kv_len, page):
        return row(request, 1, kv_len, range(page, page + ceil_div(kv_len, 4)))

    for _ in range(1500):
        patterns = [pattern(request) for request in range(3)]
        turns = [rng.sample(patterns, rng.randint(1, 2)) for _ in range(rng.randint(1, 3))]
        steps = [eager(*(row_of(*each(n)) for each in turn)) for n in range(12) for turn in turns]
        del steps[rng.randrange(len(steps))]
        case = scenario(*steps, pools=[pool(4, 200)])
        stored = json.loads(json.dumps(compacted(msgspec.to_builtins(case))))
        kinds.update(*stored["steps"])
        msgspec.convert(stored, CompactScenario)
        assert msgspec.convert(expanded(stored), Scenario) == case
    assert kinds >= {"steps", "keep_requests", "add_pages", "add_kv_len", "add_request"}


@pytest.mark.parametrize(
    "steps",
    [[eager(row(0, 1, 20, [1, 2, 3, 4, 5]))] * 5, [eager(row(0, 1, 1996, PAGES[:998:2]))]],
    ids=["short", "without runs"],
)
def test_what_needs_no_runs_stays_format_1(tmp_path, steps):
    case = scenario(*steps, pools=[pool(4, 4000)])
    saved = json.loads(save_fixture(Fixture(format=1, scenario=case), tmp_path).read_bytes())
    assert saved["format"] == 1
    assert saved["scenario"]["steps"] == json.loads(msgspec.json.encode(steps))


def opened(folder, text):
    (folder / "case.json").write_text(text)
    return load_fixture(folder / "case.json").scenario


def test_format_2_keeps_its_meaning(tmp_path):
    assert opened(tmp_path, COMPACT) == scenario(
        eager(row(0, 1, 8, [1, 2]), row(1, 1, 8, [4, 5])),
        eager(row(0, 1, 9, [1, 2, 3]), row(1, 1, 9, [4, 5, 6])),
        eager(row(1, 1, 20, [4, 5, 6, 9, 8]), row(0, 1, 5, [1, 2]), row(None, 1, 8, [0, 0])),
        eager(row(7, 1, 1, [1])),
        eager(row(9, 1, 1, [1])),
        layers=[layer(id=1), layer(id=3)],
    )


def with_steps(*steps):
    table = json.loads(COMPACT)
    return json.dumps(table | {"scenario": table["scenario"] | {"steps": steps}})


STAYS = {"request": 0, "q_len": 1, "kv_len": 1, "pages": [[1]]}
ARRIVES = {"request": 1, "q_len": 1, "kv_len": 1, "pages": [[2]]}


def test_steps_in_turn_keep_their_meaning(tmp_path):
    turns = [{"rows": [STAYS]}, {"rows": [STAYS | {"kv_len": 2}, ARRIVES]}]
    adds = {"keep_requests": 1, "add_kv_len": 2, "add_request": 5, "add_pages": 1}
    assert opened(tmp_path, with_steps({"steps": turns, "repeat": 2} | adds)).steps == (
        eager(row(0, 1, 1, [1])),
        eager(row(0, 1, 2, [1]), row(1, 1, 1, [2])),
        eager(row(0, 1, 3, [1])),
        eager(row(0, 1, 4, [1]), row(6, 1, 1, [3])),
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"repeat": 2}, r"steps\[0].rows: it is missing"),
        ({"rows": [STAYS], "steps": [{"rows": [STAYS]}]}, r"steps\[0].steps: `rows` and `bucket`"),
        ({"steps": [{"steps": [{"rows": [STAYS]}]}]}, r"steps\[0].steps\[0].steps: .*no such key"),
        ({"steps": [{"rows": [STAYS], "repeat": 9999}], "repeat": 9999}, "more rows and pages"),
    ],
)
def test_a_mistake_in_steps_that_take_turns_names_its_field(tmp_path, step, message):
    with pytest.raises(UsageError, match=message):
        opened(tmp_path, with_steps(step))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 1', r"layers\[0].repeat: there is no such key"),
        ('"add_kv_len"', '"add_kv_lens"', r"steps\[0].add_kv_lens: .*did you mean add_kv_len"),
        ('"1..3"', '"1-3"', r"steps\[0].rows\[0].pages: '1-3' is not a page"),
        ('"1..3"', "1.5", "1.5 is not a page"),
        ('0, "q_len": 1, "kv_len": 5', '3, "q_len": 1, "kv_len": 5', "request 3: .* earlier row"),
        ('"1..3"', '"1..2"', r"steps\[1].rows\[0].pages\[0]: 9 tokens take 3 pages"),
        ('"1..3"', '"1..9999999999"', "more rows and pages than can be run"),
        ('"0*2"', '"0*9999999999"', "a row has 1 to"),
        ('["0*2"]', '["0*2"], []', "one list of pages a pool"),
        (
            '"repeat": 2, "add_id"',
            '"repeat": 0, "add_id"',
            r"layers\[0].repeat: expected `int` >= 1",
        ),
        ('"page_size": 4', '"page_size": 0', "page_size: 0 is outside"),
    ],
)
def test_a_mistake_names_its_field(tmp_path, old, new, message):
    assert COMPACT.count(old) == 1
    with pytest.raises(UsageError, match=message):
        opened(tmp_path, COMPACT.replace(old, new))


def test_runs_of_runs_are_refused_before_they_are_built(tmp_path):
    text = COMPACT.replace('"repeat": 2, "add_request": 1', '"repeat": 8000, "add_request": 1')
    with pytest.raises(UsageError, match=r"steps\[0]: it stands for more rows and pages"):
        opened(tmp_path, text.replace('"repeat": 2, "add_kv_len"', '"repeat": 9999, "add_kv_len"'))
