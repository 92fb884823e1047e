import json
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from building import eager, row, scenario
from hypothesis import HealthCheck, given, settings
from sampling import WITH_OPERANDS
from stored_files import FIXTURE, OPERANDS

from pagefuzz._errors import UsageError
from pagefuzz._store.files import require_writable, write_atomically
from pagefuzz._store.fixture import Fixture, file_name, load_fixture, save_fixture
from pagefuzz._store.fixture_paths import fixture_paths
from pagefuzz._verdict import Failure
from pagefuzz.strategies import scenarios

PLAIN = scenario(eager(row(0, 1, 3, [1])))


def opened(folder, content):
    (folder / "case.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_fixture(folder / "case.json")


def test_format_1_keeps_its_values_and_its_defaults(tmp_path):
    fixture = opened(tmp_path, FIXTURE)
    stored = json.loads(FIXTURE)
    saved = json.loads(save_fixture(fixture, tmp_path).read_bytes())
    assert saved["preceded_by"][0].pop("data")["recipe"] == 1
    del stored["scenario"]["layers"][0]["pool"]
    assert saved == stored

    (plain,) = fixture.preceded_by
    defaults = msgspec.structs.astuple(plain.layers[0])[5:12]
    assert defaults == (0, None, None, None, True, None, None)
    assert msgspec.structs.astuple(plain.pools[0])[2:6] == (0, "NHD", "separate", 1)
    assert msgspec.structs.astuple(plain.data)[:7] == (1, 0, "aimed", "dense", 1, 0, 1)
    assert msgspec.structs.astuple(plain)[5:14] == ({}, 0, "free", *[False] * 6)


def test_masks_alibi_and_special_caches_are_saved_as_they_were_read(tmp_path):
    saved = json.loads(save_fixture(opened(tmp_path, OPERANDS), tmp_path).read_bytes())
    del saved["scenario"]["data"], saved["preceded_by"][0]["data"]
    assert saved == json.loads(OPERANDS)


def test_a_fixture_that_names_none_of_them_has_none(tmp_path):
    case = opened(tmp_path, FIXTURE).scenario
    (only,) = case.layers
    assert (only.alibi, only.cache_dtype, only.shares_cache) == (None, None, None)
    assert (only.k_scale, only.v_scale, only.latent) == (1, 1, False)
    assert [each.mask for each in case.steps[0].rows] == [None, None]


@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(case=scenarios(WITH_OPERANDS))
def test_a_saved_scenario_opens_as_it_was(tmp_path, case):
    fixture = Fixture(format=1, backend="dir/é.py:f", scenario=case)
    assert load_fixture(save_fixture(fixture, tmp_path)) == fixture


@pytest.mark.parametrize(
    "content",
    [
        FIXTURE.encode("utf-8-sig"),
        FIXTURE.encode("utf-16"),
        FIXTURE.replace("\n", "\r\n"),
        json.dumps(json.loads(FIXTURE), sort_keys=True, indent="\t"),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "other key order"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert opened(tmp_path, content) == opened(tmp_path, FIXTURE)


def test_toml_with_a_byte_order_mark_and_crlf(tmp_path):
    text = "kv_lens = [3]\r\nq_heads = 2\r\nhead_dim = 16\r\npage_size = 4\r\n"
    (tmp_path / "CASE.TOML").write_bytes(text.encode("utf-8-sig"))
    assert load_fixture(tmp_path / "CASE.TOML").scenario.steps[0].rows[0].kv_len == 3


def test_an_edit_that_removes_the_failing_layer_leaves_no_stale_place(tmp_path):
    failure = opened(tmp_path, FIXTURE.replace('"id": 4', '"id": 0')).failure
    assert (failure.check, failure.layer, failure.step, failure.row) == ("output", None, None, None)


def test_a_folder_stands_for_its_fixtures_and_incidents(tmp_path):
    wanted = ["a.json", "b.JSON", "deep.json/c.toml"]
    others = ["ledger.toml", "config.json", "gemma.config.json", "._a.json", ".git/x.json", "a.md"]
    folder = tmp_path / ".hidden itself"
    for name in wanted + others:
        write_atomically(folder / name, "")
    assert fixture_paths([folder, folder / "a.json"]) == [folder / name for name in wanted]
    with pytest.raises(UsageError, match="absent: no such file"):
        fixture_paths([tmp_path / "absent"])


@pytest.mark.parametrize(("rows", "is_kept"), [(4, True), (400, False)])
def test_only_a_small_grid_of_errors_is_saved(tmp_path, rows, is_kept):
    failure = Failure(check="output", message="wrong", errors=((1.5,) * 32,) * rows)
    path = save_fixture(Fixture(format=1, failure=failure, scenario=PLAIN), tmp_path)
    kept = msgspec.structs.replace(failure, errors=failure.errors if is_kept else None)
    assert load_fixture(path).failure == kept


def test_a_name_stays_in_its_folder_and_follows_the_case():
    fixture = Fixture(format=1, backend="../../k.py:f", scenario=PLAIN)
    assert file_name(fixture).startswith("k-f-case-")
    assert file_name(msgspec.structs.replace(fixture, shrunk=True)) == file_name(fixture)
    other = msgspec.structs.replace(fixture, scenario=scenario(eager(row(0, 1, 4, [1]))))
    assert file_name(other) != file_name(fixture)


def test_a_fixture_from_another_process_is_saved_alike(tmp_path):
    fixture = Fixture(format=1, scenario=PLAIN)
    ours = save_fixture(fixture, tmp_path / "ours")
    theirs = save_fixture(pickle.loads(pickle.dumps(fixture)), tmp_path / "theirs")
    assert (theirs.name, theirs.read_bytes()) == (ours.name, ours.read_bytes())


def test_a_write_that_runs_out_of_room_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "case.json"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"case.json: File too large"):
            write_atomically(path, "new" * 10_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_writers_of_one_file_do_not_mix(tmp_path):
    path, texts = tmp_path / "case.json", [letter * 100_000 for letter in "abcd" * 5]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda text: write_atomically(path, text), texts))
    assert path.read_text() in texts
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_that_cannot_be_made_is_noticed_early(tmp_path):
    require_writable(tmp_path / "new" / "deep")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory"):
        require_writable(tmp_path / "file" / "regressions")
