"""From a failure to its finding, on a worker that only applies a rule to what it has run."""

from itertools import count

import msgspec
from building import eager, layer, pool, row, scenario
from msgspec.structs import replace

from pagefuzz import Supports
from pagefuzz._triage.case import Case
from pagefuzz._triage.investigation import Investigation
from pagefuzz._verdict import Diagnosis, Failure, Verdict

WRONG = Failure(check="output", message="wrong")


class RuleWorker:
    timeout = 60.0

    def __init__(self, rule):
        self.rule, self.ran, self.runs = rule, [], 0

    def run(self, candidate, explain=False, timeout=None):
        failure = self.rule(self.ran, candidate)
        self.ran.append(candidate)
        self.runs += 1
        return Verdict(failures=(failure,) if failure else ())

    def history(self):
        return list(map(msgspec.msgpack.encode, self.ran))

    def refresh(self):
        self.ran = []

    def keep_spares(self, wanted):
        pass


def investigated(rule, *scenarios):
    worker = RuleWorker(rule)
    worker.ran = list(scenarios[:-1])
    seen = Case(scenarios[-1], worker.run(scenarios[-1]).failures[0])
    investigation = Investigation(worker, Supports(), lambda s: False, lambda s, f: [], 0.0)
    return investigation.run(seen, lambda case: None), worker.runs


def model(**fields):
    step = eager(row(0, 3, 20, [1, 2]), row(1, 1, 9, [3]))
    return scenario(step, step, layers=[layer(**fields)], pools=[pool(16, 8)])


def cached_by_shape(stale):
    """The first scenario with a shape decides `stale` for all later ones."""

    def rule(earlier, candidate):
        def shape(each):
            return each.layers[0].head_dim, each.layers[0].q_heads

        first = next((each for each in earlier if shape(each) == shape(candidate)), candidate)
        return WRONG if stale(first) != stale(candidate) else None

    return rule


OTHERS = [model(head_dim=8 + number) for number in range(50)] * 6


def test_a_long_history_becomes_a_twin_that_shrinks_with_the_case():
    rule = cached_by_shape(lambda each: each.layers[0].scale)
    first, last = (model(head_dim=80, q_heads=4, scale=scale) for scale in (0.3, 0.2))
    case, runs = investigated(rule, first, *OTHERS, last)
    (twin,) = case.preceded_by
    assert [(each.q_len, each.kv_len) for s in twin.steps for each in s.rows] == [(1, 1)]
    assert (twin.layers[0].head_dim, twin.layers[0].q_heads) == (64, 1)
    assert replace(twin, layers=case.scenario.layers) == case.scenario
    assert runs < len(OTHERS)


def test_a_long_history_that_does_not_shrink_is_still_seen_to_be_intermittent():
    long, runs = scenario(*[eager(row(0, 1, 9, [3]))] * 300, pools=[pool(16, 8)]), count()
    case, _ = investigated(lambda _, each: each == long and next(runs) % 3 < 2 and WRONG, long)
    assert case.scenario == long
    assert 0 < case.intermittent.failed < case.intermittent.runs


def test_without_a_twin_the_most_alike_scenario_is_tried_before_the_whole_history():
    first = replace(model(head_dim=80), dtype="bfloat16")
    last = replace(first, dtype="float16")
    case, runs = investigated(cached_by_shape(lambda each: each.dtype), first, *OTHERS, last)
    assert [(each.dtype, len(each.steps)) for each in case.preceded_by] == [("bfloat16", 1)]
    assert runs < len(OTHERS)


def diagnosed(say):
    def rule(earlier, candidate):
        kind, _, text = (say(candidate) or "").partition(": ")
        return replace(WRONG, diagnosis=Diagnosis(kind=kind, text=text) if kind else None)

    return investigated(rule, model())[0]


def test_a_guess_that_fits_only_one_seed_is_dropped():
    case = diagnosed(lambda s: "wrong_query" if s.data.seed == 0 else None)
    assert case.failure.diagnosis is None


def test_unlike_kinds_cancel():
    case = diagnosed(lambda s: "wrong_merge" if s.data.seed % 2 else "read_foreign_slots")
    assert case.failure.diagnosis is None


def test_a_partial_view_gives_way_to_the_whole_in_its_most_exact_words():
    said = {2: "wrong_merge: two parts of its context", 3: "wrong_merge: positions 0 and 1"}
    case = diagnosed(lambda s: said.get(s.data.seed, "missed_keys"))
    assert (case.failure.diagnosis.text, case.scenario.data.seed) == ("positions 0 and 1", 3)


def test_heads_are_added_only_if_one_tells_nothing():
    needs_heads = diagnosed(lambda s: "wrong_scale" if s.layers[0].q_heads > 1 else None)
    assert needs_heads.failure.diagnosis.kind == "wrong_scale"
    assert needs_heads.scenario.layers[0].q_heads == 4
    assert diagnosed(lambda s: "wrong_scale").scenario.layers[0].q_heads == 1


def test_a_case_that_shrank_on_leftover_state_is_placed_anew():
    def rule(earlier, candidate):
        """Layer 7 always fails. Any other does once the process has seen another scale."""
        last = candidate.layers[-1]
        stale = any(each.layers[-1].scale != last.scale for each in earlier)
        return replace(WRONG, step=0, layer=last.id) if last.id == 7 or stale else None

    case, _ = investigated(rule, model(id=7, scale=0.3))
    assert case.failure.layer == case.scenario.layers[-1].id
