from dataclasses import replace
from itertools import islice

import pytest
from building import eager, layer, pool, replay, row, scenario
from incident_files import opened

from pagefuzz.scenario import Supports
from pagefuzz.scenario._facts import shared_pages
from pagefuzz.scenario._geometry import live_rows, mask_kind
from pagefuzz.scenario._supports import JUNK_LEVELS, refusal
from pagefuzz.scenario._validate import validate
from pagefuzz.strategies._around import around

EVERYTHING = Supports(graphs=True, window=True, tolerates=JUNK_LEVELS, knobs={"splits": [1, 4]})
DECODE_ONLY = Supports(max_q_len=1, max_rows=3, max_kv_len=12, padding=[], strided_q=False)
UNIFORM = Supports(graphs=True, uniform_q_len=True, padding=["dummy_page"], padding_tokens=False)

DECODE = scenario(eager(row(0, 1, 10, [1, 2, 3]), row(1, 1, 3, [4])))
HISTORY = scenario(
    eager(row(0, 9, 9, [2, 3, 4], [1, 2, 3])),
    replay(
        row(0, 1, 10, [2, 3, 4], [-1, 2, 3]),
        row(1, 2, 12, [2, 3, 6], [-1, 2, 5]),
        row(None, 1, 0, [], []),
        tokens=6,
    ),
    layers=[layer(), layer(id=3, window=3, pool=1)],
    pools=[pool(pages_per_block=2), pool()],
    filler="negative",
)


def neighbours(case, supports, count):
    return list(islice(around("test", case, supports), count))


@pytest.mark.parametrize(
    ("case", "supports"), [(HISTORY, EVERYTHING), (DECODE, DECODE_ONLY), (DECODE, UNIFORM)]
)
def test_neighbours_are_valid_taken_and_of_the_same_model(case, supports):
    found = neighbours(case, supports, 150)
    for each in found:
        validate(each)
        assert refusal(supports, each) is None
        assert (each.layers, each.dtype) == (case.layers, case.dtype)
        assert [p.page_size for p in each.pools] == [p.page_size for p in case.pools]
    assert len({each.steps for each in found}) > 30


def requests(case):
    return [each.request for each in live_rows(case.steps[0])]


KINDS = {
    "only other data": lambda s: s.steps == DECODE.steps and s.data != DECODE.data,
    "another style": lambda s: s.data.queries != "aimed",
    "one past a page": lambda s: any(r.kv_len in (5, 9, 13) for r in s.steps[0].rows),
    "more queries": lambda s: any(r.q_len > 1 for r in s.steps[0].rows),
    "reordered": lambda s: requests(s) == [1, 0],
    "dropped": lambda s: len(requests(s)) == 1,
    "added": lambda s: len(requests(s)) > 2,
    "shared": lambda s: shared_pages(s.steps[0], 0),
    "moved": lambda s: s.pools[0].scratch_page,
    "padded": lambda s: any(r.is_padding for r in s.steps[0].rows),
    "one graph twice": lambda s: (
        len(s.steps) > 1 and s.steps[0].bucket and s.steps[0].bucket == s.steps[1].bucket
    ),
    "junk": lambda s: s.nan_tails,
    "a knob": lambda s: s.knobs == {"splits": 4},
}


def test_every_kind_of_neighbour_turns_up():
    found = neighbours(DECODE, EVERYTHING, 600)
    assert [name for name, holds in KINDS.items() if not any(map(holds, found))] == []


@pytest.mark.parametrize(
    ("kind", "mask"), [("tree", ["100", "110", "101"]), ("custom", ["01100", "10010", "00011"])]
)
def test_masks_and_special_caches_survive_and_masks_vary(tmp_path, kind, mask):
    caches = {"latent": True, "kv_heads": 1, "v_head_dim": 8, "shared_cache": True}
    fp8 = {"cache_dtype": "fp8", "k_scale": 0.5}
    case = opened(tmp_path, kv_lens=[9, 6], q_lens=[3, 1], masks=[mask, []], **caches, **fp8)
    operands = {"latent_dims": [(16, 8)], "cache_dtypes": "float8_e4m3fn", "shared_cache": True}
    supports = replace(EVERYTHING, masks=kind, **operands)
    found = neighbours(case, supports, 100)
    for each in found:
        validate(each)
        assert (refusal(supports, each), each.layers) == (None, case.layers)
    masked = [[r for step in each.steps for r in step.rows if r.mask] for each in found]
    assert sum(map(bool, masked)) > 70
    assert (
        len({r.mask for each in masked for r in each if r.q_len == 3 and mask_kind(r) == kind}) > 2
    )


def test_what_lies_round_the_batch_gives_way_to_the_backend():
    plain = Supports(window=True, padding=[])
    assert refusal(plain, HISTORY)
    assert not any(refusal(plain, each) for each in neighbours(HISTORY, plain, 20))
