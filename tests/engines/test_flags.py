"""An operator's flags, sorted without an engine."""

import pytest

from pagefuzz._engines.flags import FlagNames
from pagefuzz._errors import UsageError

NAMES = FlagNames("engine", ["page-size"], ["drafts"], ["page-sizer"], {"p": "page-size"})


def test_values_go_with_their_flags_and_only_names_are_noted():
    flags = "model --page_size 4 --key SECRET --drafts -1 --page-sizer=SECRET -p 8"
    assert NAMES.split(flags.split()) == (
        ["--page_size", "4", "-p", "8"],
        ["--drafts", "-1"],
        ["these flags were left out: --key, --page-sizer"],
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--page-sise", "did you mean --page-size"), ("--config=x", "give the file's keys as flags")],
)
def test_a_flag_that_would_be_missed_is_refused(flag, message):
    with pytest.raises(UsageError, match=message):
        NAMES.split([flag])
