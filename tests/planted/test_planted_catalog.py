"""The collection as a whole, and the names by which it is loaded."""

import re
import subprocess
import sys

import pytest

from pagefuzz._selftest.planted import by_name
from pagefuzz._selftest.planted._catalog import FAMILIES, catalog
from pagefuzz.backends._protocol import AdapterMistake

KINDS = {
    "missed_keys", "saw_masked_keys", "read_foreign_slots", "counted_twice", "wrong_kv_head",
    "wrong_query", "wrong_scale", "option_ignored", "stale_metadata", "wrong_merge",
    "wrong_layout", "lse_base_2", "misplaced_lse", "unwritten", "nan_leak", "stray_write",
    "wrong_write", "wrong_conversion", "wrong_sum", "wrong_rank",
}  # fmt: skip
REPORTS = ("rtp-llm-980", "trtllm-17643", "atom-1412", "vllm-ascend-5704", "trtllm-16714")
ENTRIES = list(catalog().values())


def test_a_cpu_can_show_every_family():
    assert {each.family for each in ENTRIES if not each.cuda_only} == {*FAMILIES.values()}


def test_every_kind_of_diagnosis_is_true_of_some_fault_and_no_other_is_named():
    assert {kind for each in ENTRIES for kind in each.kinds} == KINDS


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_is_rebuilt_on_the_cpu_and_on_both_libraries(report):
    wrapped = {each.wraps for each in ENTRIES if report in each.name}
    assert wrapped == {None, "fa3", "flashinfer-prefill-fa2"}


def test_names_fit_in_file_names_and_summaries_are_distinct_sentences():
    assert all(re.fullmatch(r"planted/[a-z0-9-]+", each.name) for each in ENTRIES)
    # A class without a docstring would inherit its base's.
    summaries = [each.summary for each in ENTRIES if not each.wraps]
    assert len(set(summaries)) == len(summaries)
    assert all(each.summary.endswith(".") for each in ENTRIES)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(AdapterMistake, match=r"did you mean planted/group-of-7\?"):
        by_name("planted/group-of-8")


@pytest.mark.parametrize(
    ("name", "library", "adapter"),
    [
        ("rtp-llm-980-fa3", "vllm.vllm_flash_attn", "flash_attn.fa3"),
        ("rtp-llm-980-flashinfer", "flashinfer", "flashinfer.prefill"),
    ],
)
def test_a_missing_library_is_an_import_error(monkeypatch, name, library, adapter):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"pagefuzz.backends.{adapter}", raising=False)
    with pytest.raises(ImportError, match=library):
        by_name(f"planted/{name}")


def test_the_parent_of_a_selftest_does_not_import_torch():
    check = "import sys, pagefuzz._cli.selftest; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
