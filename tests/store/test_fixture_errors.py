import pytest
from stored_files import FIXTURE

from pagefuzz._errors import UsageError
from pagefuzz._store.files import MAX_FILE_BYTES
from pagefuzz._store.fixture import load_fixture

ROW = '{"request": 0, "q_len": 1, "kv_len": 3, "pages": [[1]]}'
EDITS = [
    ("-1, 4]]", "-1, 40]]", "scenario.steps[0].rows[0].pages[0]: page 40 is outside the pool"),
    ("-1, 4]]", "-1, 10]]", "scenario.steps[0].rows[0].pages[0]: page 10 is the pool's scratch"),
    (
        ROW,
        f"{ROW}, {ROW.replace('0', '1')}",
        "preceded_by[0].steps[0].rows[1].pages[0]: rows 0 and 1 both use slot 2 of page 1",
    ),
    (
        '"window": 2',
        '"windwo": 2',
        "scenario.layers[0].windwo: there is no such key; did you mean window?",
    ),
    ('"scenario"', '"senario"', "senario: there is no such key; did you mean scenario?"),
    ('"slot": 1', '"zzz": 1', "failure.diagnosis.zzz: there is no such key; the keys are kind, "),
    ('"scale": 0.5, ', "", "scenario.layers[0].scale: this key is missing"),
    ('"format": 1', '"format": 3, "new": 1', "format 3 is newer than this pagefuzz reads (2)"),
    ('"HND"', '"hnd"', "scenario.pools[0].layout: 'hnd' is not one of HND, NHD"),
    ('"kv_len": 11', '"kv_len": 11.5', "scenario.steps[0].rows[0].kv_len: expected `int`, got"),
    ('"kv_len": 11', '"kv_len": 2000000', "scenario.steps[0].rows[0].kv_len: 2000000 is outside"),
    ('"pages": 12, ', '"pages": 200000000, ', "scenario.pools: a total of 19200000000 cache"),
    ('"gain": 4.0', '"gain": NaN', "scenario.data.gain: nan is outside"),
    ('"scale": 0.5', '"scale": 1e999', "scenario.layers[0].scale: inf is outside"),
    ("[1.0, -2.0]", "[1.0, NaN]", "scenario.layers[0].sinks: expected 2 numbers"),
    ('"splits": 3', f'"splits": {2**70}', "scenario.knobs.splits: "),
    ('"HND"', r'"\ud800"', r"'\ud800': half of a surrogate pair"),
    ('"seed": 5', '"seed": 5, "seed": 6', "seed: this key appears twice"),
]
FILES = [
    ("a.json", b" \n", "it is empty"),
    ("a.json", FIXTURE[:200].encode(), "not valid JSON: "),
    ("a.json", FIXTURE.encode("cp1252"), "it is not UTF-8 text"),
    ("a.json", b"[]", "expected a JSON object"),
    ("a.json", b'{"format": ' + b"9" * 5000 + b"}", "not valid JSON: "),
    ("a.json", b"[" * 100_000, "its lists or tables are nested too deeply"),
    ("a.toml", b"a = " + b"[" * 100_000, "its lists or tables are nested too deeply"),
    ("a.toml", b"kv_lens: [3]", "not valid TOML: "),
    ("a.json", b'{"model_type": "llama"}', "it is a model's config"),
    ("ledger.toml", b"format = 1", "it is the ledger"),
]


def assert_refused(path, message):
    with pytest.raises(UsageError) as error:
        load_fixture(path)
    assert str(error.value).startswith(f"{path}: {message}")


@pytest.mark.parametrize(("old", "new", "message"), EDITS, ids=[each[2] for each in EDITS])
def test_a_bad_field_is_named(tmp_path, old, new, message):
    (tmp_path / "a.json").write_bytes(FIXTURE.replace(old, new).encode())
    assert_refused(tmp_path / "a.json", message)


@pytest.mark.parametrize(("name", "content", "message"), FILES, ids=[each[2] for each in FILES])
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, message)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert_refused(tmp_path / "a.json", "it is larger than the limit, 256 MiB")
