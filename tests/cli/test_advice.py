"""Advice is given only where following it would help."""

import pytest
from cli.users import FIXED, SPEC, with_hook, write

ONE_ROW = "given['kv_lens'].item()\n"


def fuzz(pagefuzz, folder, hook):
    write(folder, {"my_kernel.py": with_hook(FIXED, hook)})
    return pagefuzz("fuzz", "--backend", SPEC, "--seed=1", "--examples=4")


def test_a_limit_is_suggested_where_the_rest_is_right(pagefuzz, tmp_path):
    assert "@pagefuzz.supports(max_rows=1)" in fuzz(pagefuzz, tmp_path, ONE_ROW)[1]


@pytest.mark.parametrize("fault", ["out = -out", "given['q'].zero_()"])
def test_no_limit_is_suggested_to_an_adapter_that_is_never_right(pagefuzz, tmp_path, fault):
    status, output = fuzz(pagefuzz, tmp_path, ONE_ROW + fault)
    assert status == 1
    assert "max_rows" not in output
    assert "0 calls" not in output
    assert "passing output" not in output
    if "zero_" in fault:
        assert "ran 4 scenarios, and each failed before any output was judged" in output
        assert "not tested: anything" in output
