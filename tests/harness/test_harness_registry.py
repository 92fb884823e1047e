from typing import get_args

from pagefuzz._harness.checks import CHECKS
from pagefuzz._verdict import Check


def test_every_check_that_a_fixture_can_name_is_registered():
    assert set(CHECKS) == set(get_args(Check))
