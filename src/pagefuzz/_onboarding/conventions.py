"""Plain cases that each add one convention of the contract, so the first to fail points at it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pagefuzz._onboarding.plain import EXAMPLES, Case, plain_case, scenario_of
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._formats import misfit
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits
from pagefuzz.scenario._validate import MAX_HEADS

# Runs a scenario with a diagnosis, or returns None if it may not be run.
Run = Callable[[Scenario], Verdict | None]

_WRONG_KEYS = ("missed_keys", "saw_masked_keys", "read_foreign_slots", "nan_leak", "option_ignored")
_DECODE_ONLY = "A kernel that only decodes declares `@pagefuzz.supports(max_q_len=1)`."
_LAYOUT = (
    "The cache is `[pages, page_size, kv_heads, dim]`. For a kernel that wants HND, pass "
    '`k_cache.transpose(1, 2)`; if that must be contiguous, declare `layouts=["HND"]` and '
    '`storages=["separate"]`.'
)
_LSE_RULES = {
    "lse_base_2": "The LSE is a natural log. Multiply one in base 2 by `math.log(2)`.",
    "misplaced_lse": "The LSE is `[tokens, q_heads]`. Transpose one that has its heads first.",
}


class Miss(NamedTuple):
    scenario: Scenario
    failures: tuple[Failure, ...]
    advice: str
    # No answer can be right until this is, so a search would only find it again.
    spoils_all: bool = False


class _Convention(NamedTuple):
    subject: str
    case: Case
    rule: str
    # The diagnoses that a breach of the rule can get.
    kinds: tuple[str, ...] = _WRONG_KEYS
    # Another reason to fail it, which a malformed answer may have too.
    hint: str = ""


def first_miss(run: Run, supports: Supports) -> Miss | None:
    for convention in _conventions(supports):
        scenario = scenario_of(**convention.case)
        verdict = run(scenario)
        if verdict and verdict.failures:
            miss = Miss(scenario, verdict.failures, _advice(convention, verdict.failures[0]))
            return _swapped_axes(run, supports, miss) or miss
    return None


def _conventions(supports: Supports) -> Iterator[_Convention]:
    plain = plain_case(supports)
    if supports.indexer:
        q_len, kv_len = min(3, supports.max_q_len or 3), plain["topk"] + plain["page_size"] + 3
        yield _Convention("a short context", plain | {"lengths": ((1, 3),)}, "")
        longer = {"lengths": ((q_len, kv_len),), "pages_reversed": True}
        yield _Convention("a context longer than k", plain | longer, "")
        return
    yield _Convention(
        "one token",
        plain | {"lengths": ((1, 1),)},
        "`kv_lens` counts a row's new tokens, and they are in the cache already.",
    )
    yield _Convention(
        "earlier context",
        plain,
        "A row's queries are the last tokens of its context, so the causal mask is aligned "
        "bottom-right. SDPA's `is_causal` aligns it top-left.",
    )
    several = plain_case(supports, 2, plain["group"])
    yield _Convention("several KV heads", several, _LAYOUT, ("wrong_layout",))
    yield _Convention(
        "grouped heads",
        plain_case(supports, 2, preferred(supports.groups, 2, 4, 8)),
        "Query head `h` reads KV head `h // group`, as after `repeat_interleave`, "
        "and not `h % kv_heads`.",
        ("wrong_kv_head",),
    )
    yield _Convention(
        "pages out of order",
        plain | {"lengths": ((1, max(5, plain["page_size"] + 3)),), "pages_reversed": True},
        "Position `p` is slot `p % page_size` of page `page_table[row, p // page_size]`.",
    )
    yield _Convention(
        "a scale other than 1/√d",
        plain | {"scale_factor": 2.0},
        "`scale` is not always `dim ** -0.5`, so pass it on to the kernel.",
        ("wrong_scale",),
    )
    q_len = min(3, supports.max_q_len or 3)
    prefill = plain | {"lengths": ((q_len, 7),)}
    yield _Convention(
        "several queries in a row",
        prefill,
        "Attention is causal, and query `i` of `q_len` is at position `kv_len - q_len + i`.",
        hint=_DECODE_ONLY * (q_len > 1),
    )
    kinds = (*_WRONG_KEYS, "wrong_scale", "wrong_merge")
    for option, examples in EXAMPLES.items():
        # Code often takes a 0 for off.
        others = [each for each in examples[1:] if option.kinds or each[option.field] == 0]
        for example in (examples[0], *others):
            yield _Convention(option.label, prefill | example, option.rule, kinds)
    fp8, mask = BY_FIELD["cache_dtype"], BY_FIELD["mask"]
    for dtype in supports.cache_dtypes:
        case = plain | {"cache_dtype": dtype, "k_scale": 0.5, "v_scale": 0.5}
        yield _Convention(fp8.label, case, fp8.rule, kinds)
    by_head, scaled = BY_FIELD["head_scales"], BY_FIELD["token_scales"]
    for dtype in supports.cache_dtypes if supports.head_scales and not plain["latent"] else ():
        case = several | {"cache_dtype": dtype, "head_scales": by_head.examples[0]}
        yield _Convention(by_head.label, case, by_head.rule, kinds)
    for kind in supports.token_scales:
        if not misfit(str(kind), scenario_of(**several).layers[0]):
            case = several | {"token_scales": kind}
            yield _Convention(scaled.label, case, scaled.rule, (*kinds, "wrong_layout"))
    case = plain | {"lengths": ((3, 7),), "mask": mask.examples[0]}
    yield _Convention(mask.label, case, mask.rule)


def _advice(convention: _Convention, failure: Failure) -> str:
    if failure.origin == PROTOCOL:
        return convention.hint
    if failure.overrun:
        return ""
    opening = f"It fails the plainest case with {convention.subject}"
    kind = failure.diagnosis.kind if failure.diagnosis else None
    if failure.check == "output" and kind in (None, *convention.kinds):
        rule = f"{convention.rule}\n{convention.hint}".rstrip()
    elif kind in _LSE_RULES:
        rule = _LSE_RULES[kind]
    else:
        page = "indexer" if convention.case.get("indexer") else "contract"
        return f"{opening}, so check the adapter against docs/{page}.md first."
    return f"{opening}. Check this convention in the adapter:\n{rule}"


def _swapped_axes(run: Run, supports: Supports, miss: Miss) -> Miss | None:
    """With as many KV heads as slots in a page, a swap of the two breaks no shape, and shows."""
    plain = plain_case(supports)
    sizes = (size for size in (plain["page_size"], 16, 8, 4) if admits(supports.page_sizes, size))
    size = next((size for size in sizes if 1 < size <= MAX_HEADS // plain["group"]), None)
    if size is None or miss.failures[0].check not in ("output", "error"):
        return None
    plain.update(page_size=size, kv_heads=size, lengths=((1, size),))
    scenario = scenario_of(**plain)
    verdict = run(scenario)
    diagnosis = verdict.failures[0].diagnosis if verdict and verdict.failures else None
    if verdict and diagnosis and diagnosis.kind == "wrong_layout" and "HND" in diagnosis.text:
        advice = "It reads the cache as HND, so the search was not run. Check this convention:\n"
        return Miss(scenario, verdict.failures, advice + _LAYOUT, spoils_all=True)
    return None
