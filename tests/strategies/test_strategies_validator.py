"""That drawn scenarios are valid means something only if the validator rejects others."""

import re

import pytest
from building import eager, layer, pool, replay, row, scenario

from pagefuzz._errors import BadField

# name: (rows, other fields, the field at fault)
INVALID = {
    "a page outside the pool": ([row(0, 1, 3, [12])], {}, "rows[0].pages[0]"),
    "too few pages": ([row(0, 1, 5, [1])], {}, "rows[0].pages[0]"),
    "owning the scratch page": ([row(0, 1, 3, [0])], {}, "rows[0].pages[0]"),
    "one page twice in a row": ([row(0, 1, 9, [1, 1, 2])], {}, "rows[0].pages[0]"),
    "more queries than keys": ([row(0, 4, 3, [1])], {}, "rows[0].q_len"),
    "one request in two rows": ([row(0, 1, 3, [1]), row(0, 1, 3, [2])], {}, "rows"),
    "only padding": ([row(None, 1, 0, [])], {}, "rows"),
    "padding on a live page": ([row(0, 1, 3, [1]), row(None, 1, 1, [1])], {}, "rows[1].pages[0]"),
    "writing a shared page": ([row(0, 1, 4, [1]), row(1, 1, 5, [1, 2])], {}, "rows[1].pages[0]"),
    "sharing at two places": (
        [row(0, 1, 5, [1, 2]), row(1, 1, 9, [3, 1, 4])],
        {},
        "rows[1].pages[0]",
    ),
    "a hole with no window": ([row(0, 1, 5, [-1, 2])], {}, "rows[0].pages[0]"),
    "a hole that the first query sees": (
        [row(0, 2, 7, [-1, 2])],
        {"layers": [layer(window=3)]},
        "rows[0].pages[0]",
    ),
    "a hole that another layer sees": (
        [row(0, 1, 7, [-1, 2])],
        {"layers": [layer(window=3), layer(id=1, window=4)]},
        "rows[0].pages[0]",
    ),
    "a broken block": (
        [row(0, 1, 5, [3, 4])],
        {"pools": [pool(pages_per_block=2)]},
        "rows[0].pages[0]",
    ),
}


@pytest.mark.parametrize("name", INVALID)
def test_an_impossible_step_is_rejected(name):
    rows, fields, at_fault = INVALID[name]
    with pytest.raises(BadField, match=re.escape(f"steps[0].{at_fault}: ")):
        scenario(eager(*rows), **fields)


@pytest.mark.parametrize("bucket", [{"tokens": 2}, {"tokens": 5}, {"max_q_len": 1}], ids=str)
def test_a_bucket_must_fit_its_rows(bucket):
    with pytest.raises(BadField, match=re.escape(f"bucket.{next(iter(bucket))}: ")):
        scenario(replay(row(0, 2, 3, [1]), row(1, 1, 3, [2]), **bucket))
