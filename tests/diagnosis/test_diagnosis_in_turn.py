"""The calls of one run are diagnosed in turn, and each starts from what explained the last."""

from faulty import batch, verdict_of
from msgspec.structs import replace

from pagefuzz._diagnosis import tables

ONE_LAYER = batch((1, 40))
THREE_LAYERS = replace(
    ONE_LAYER,
    layers=tuple(replace(ONE_LAYER.layers[0], id=n, scale=(n + 1) / 8) for n in range(3)),
)


def kinds(**hooks):
    failures = verdict_of(THREE_LAYERS, **hooks).failures
    return [each.diagnosis.kind for each in failures if each.check == "output"]


def test_one_fault_in_every_call_costs_all_the_guesses_once(monkeypatch):
    rows, guesser = [], tables.stale_metadata
    monkeypatch.setattr(tables, "stale_metadata", lambda row: rows.append(row) or guesser(row))
    assert kinds(q=lambda q, row: q.roll(1, 1)) == ["wrong_query"] * 3
    assert len(rows) == 1


def test_another_fault_in_a_later_call_is_named_as_itself():
    def is_second(row):
        return row.call.scale == 2 / 8

    found = kinds(
        q=lambda q, row: q if is_second(row) else q.roll(1, 1),
        keys=lambda keys, row: keys[16:] if is_second(row) else keys,
    )
    assert found == ["wrong_query", "missed_keys", "wrong_query"]
