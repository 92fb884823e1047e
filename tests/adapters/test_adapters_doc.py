import dataclasses
import importlib
import re
import tomllib
from functools import partial
from pathlib import Path

import pytest
from hypothesis import find, seed
from sampling import is_small, sample

import pagefuzz
from pagefuzz._onboarding.conventions import _conventions
from pagefuzz._onboarding.probe import as_advice
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz.backends._function import CORE_ARGUMENTS, EXTRA_ARGUMENTS, FEATURE_ARGUMENTS
from pagefuzz.strategies import page_tables

DOCS = Path(__file__).parents[2] / "docs"
PAGE, STRATEGIES, REFERENCE = (
    (DOCS / f"{name}.md").read_text(encoding="utf-8")
    for name in ("adapters", "strategies", "reference/adapters")
)
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE + STRATEGIES, re.DOTALL))


@pytest.fixture(autouse=True)
def examples(folder):
    for name, source in EXAMPLES.items():
        (folder / name).write_text(source)


def test_no_example_is_left_untested():
    adapters, tests = ["plain", "decode", "glue"], ["test_checks", "test_tensors", "test_slots"]
    assert list(EXAMPLES) == [f"{name}.py" for name in adapters + tests]
    assert (PAGE + STRATEGIES).count("```python") == len(EXAMPLES)


def test_a_plain_adapter_takes_at_most_15_lines():
    assert len(EXAMPLES["plain.py"].splitlines()) <= 15


@pytest.mark.parametrize("spec", ["plain.py:attention", "decode:attention", "glue.py:Glue"])
def test_an_example_adapter_fuzzes_clean(spec):
    backend = Host(Target(spec, "cpu"))
    verdicts = [backend.run(each) for each in sample(backend.info.supports, 12, keep=is_small)]
    assert not any(verdict.failures for verdict in verdicts)
    assert sum(verdict.checked for verdict in verdicts) >= 6


@pytest.mark.parametrize(
    ("module", "subject", "wrong"),
    [
        ("test_checks", "attention", lambda q, **rest: q),
        ("test_tensors", "attention", lambda q, **rest: q),
        ("test_slots", "slots_of", lambda *arguments: [0, 0]),
    ],
)
def test_a_property_test_passes_and_can_fail(module, subject, wrong, monkeypatch):
    example = importlib.import_module(module)
    if module == "test_checks":
        monkeypatch.setattr(example, "check", partial(example.check, device="cpu"))
    (test,) = (each for name, each in vars(example).items() if name.startswith("test_"))
    seed(1)(test)()
    monkeypatch.setattr(example, subject, wrong)
    value = sample(example.SMALL, 1)[0] if subject == "attention" else find(page_tables(), bool)
    with pytest.raises(AssertionError):
        test.hypothesis.inner_test(value)


def test_the_entry_point_registers_a_name(folder):
    (toml,) = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    ((group, points),) = tomllib.loads(toml)["project"]["entry-points"].items()
    ((name, target),) = points.items()
    (info := folder / "my_kernel-3.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-kernel\nVersion: 3.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\nbare = plain:attention")
    backend = Host(Target(name, "cpu")).info
    assert (backend.version, backend.supports.max_q_len) == ("1.2", 1)
    assert Host(Target("bare", "cpu")).info.version == "3.0"


def test_every_argument_and_member_is_documented():
    rows = " ".join(re.findall(r"^\|(.*?)\|", REFERENCE, re.MULTILINE))
    for name in (*CORE_ARGUMENTS, *EXTRA_ARGUMENTS, *FEATURE_ARGUMENTS):
        assert f"`{name}`" in rows
    for record in (pagefuzz.Model, pagefuzz.Limits, pagefuzz.Batch):
        (row,) = re.findall(rf"^\| `{record.__name__}` \|.*", REFERENCE, re.MULTILINE)
        assert [f.name for f in dataclasses.fields(record) if f"`{f.name}`" not in row] == []


def test_the_quoted_advice_is_what_is_printed():
    assert as_advice({"head_dims": [64, 128], "page_sizes": [16], "max_q_len": 1}) in PAGE
    rungs = {rung.subject: rung for rung in _conventions(pagefuzz.Supports())}
    assert rungs["a window"].rule in PAGE
