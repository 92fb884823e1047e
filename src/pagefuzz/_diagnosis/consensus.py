"""Settles on one diagnosis, given what the same history showed on several sets of data."""

from collections import Counter
from collections.abc import Sequence

from pagefuzz._verdict import Diagnosis

_KEYS = {"missed_keys", "saw_masked_keys", "counted_twice"}
_SLOTS = {*_KEYS, "read_foreign_slots", "nan_leak"}
# What else a fault of each kind looks like, on data that shows only part of it.
_PARTIAL_VIEWS = {
    "stale_metadata": _SLOTS,
    "wrong_layout": {*_SLOTS, "wrong_kv_head"},
    "read_foreign_slots": _SLOTS,
    "option_ignored": {"missed_keys", "saw_masked_keys"},
    "saw_masked_keys": {"missed_keys", "wrong_merge"},
    "counted_twice": {"missed_keys"},
    "wrong_merge": {"missed_keys", "counted_twice"},
    "wrong_scale": {"missed_keys", "equal_weights"},
    "wrong_query": {"missed_keys"},
    "lost_precision": {"wrong_merge", "wrong_scale"},
}
_HEDGES = (
    "at least",
    "at least one",
    "another query",
    "parts of its context",
    ", or used",
    "as when",
)


def consensus(diagnoses: Sequence[Diagnosis | None]) -> int | None:
    """The index of the least hedged diagnosis of the kind that they agree on."""
    kind = _agreed_kind(diagnoses)
    hedges = {
        index: sum(map(each.text.count, _HEDGES))
        for index, each in enumerate(diagnoses)
        if each and each.kind == kind
    }
    return min(hedges, key=hedges.__getitem__, default=None)


def _agreed_kind(diagnoses: Sequence[Diagnosis | None]) -> str | None:
    """The kind that accounts for them all. One fit among several failures may be chance."""
    votes = Counter(each.kind for each in diagnoses if each)
    # Any fault looks like lost precision on data that barely shows it.
    if votes["lost_precision"] <= len(diagnoses) / 2:
        del votes["lost_precision"]
    for kind, count in votes.items():
        is_repeated = count > 1 or len(diagnoses) <= 2
        if is_repeated and votes.keys() <= {kind, *_PARTIAL_VIEWS.get(kind, ())}:
            return kind
    return None
