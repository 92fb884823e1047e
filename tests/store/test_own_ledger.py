"""Most of the fixtures here replay only on a GPU, but their entries can be checked anywhere."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from pagefuzz._store.fixture import load_fixture
from pagefuzz._store.ledger import load_ledger

FOLDER = Path(__file__).parents[2] / "regressions"
DEFECTS = [defect for defect in load_ledger(FOLDER).defects if defect.fixtures]


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.id)
def test_each_fixture_meets_the_condition_of_its_entry(defect):
    for fixture in (load_fixture(FOLDER / name) for name in {*defect.fixtures, *defect.evidence}):
        # A case that sets no knob runs with the backend's first values, which need its library.
        when = [each for each in defect.when if fixture.scenario.knobs or "knobs." not in each]
        assert any(map(replace(defect, when=tuple(when)).steps_hit, fixture.scenarios))
        assert fixture.backend in defect.backends
        assert fixture.failure.check in defect.checks


def test_every_entry_can_expire():
    defects = load_ledger(FOLDER).defects
    assert [each.id for each in defects if not (each.evidence or "<" in each.versions)] == []
