"""Plain cases that each add one convention of the contract, so the first to fail points at it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from pagefuzz._onboarding.plain import Plain
from pagefuzz._verdict import PROTOCOL, Failure, Verdict
from pagefuzz.scenario import Scenario, Supports
from pagefuzz.scenario._features import BY_FIELD, OPTIONS
from pagefuzz.scenario._simple import preferred
from pagefuzz.scenario._supports import admits
from pagefuzz.scenario._types import CacheDType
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
    case: Plain
    rule: str
    # The diagnoses that a breach of the rule can get.
    kinds: tuple[str, ...] = _WRONG_KEYS


def first_miss(run: Run, supports: Supports) -> Miss | None:
    for convention in _conventions(supports):
        scenario = convention.case.scenario()
        verdict = run(scenario)
        if verdict and verdict.failures:
            miss = Miss(scenario, verdict.failures, _advice(convention, verdict.failures[0]))
            return _swapped_axes(run, supports, miss) or miss
    return None


def _conventions(supports: Supports) -> Iterator[_Convention]:
    plain = Plain.within(supports)
    yield _Convention(
        "one token",
        plain._replace(lengths=((1, 1),)),
        "`kv_lens` counts a row's new tokens, and they are in the cache already.",
    )
    yield _Convention(
        "earlier context",
        plain,
        "A row's queries are the last tokens of its context, so the causal mask is aligned "
        "bottom-right. SDPA's `is_causal` aligns it top-left.",
    )
    several = plain.with_heads(supports, 2, plain.group)
    yield _Convention("several KV heads", several, _LAYOUT, ("wrong_layout",))
    yield _Convention(
        "grouped heads",
        plain.with_heads(supports, 2, preferred(supports.groups, 2, 4, 8)),
        "Query head `h` reads KV head `h // group`, as after `repeat_interleave`, "
        "and not `h % kv_heads`.",
        ("wrong_kv_head",),
    )
    yield _Convention(
        "pages out of order",
        plain._replace(lengths=((1, max(5, plain.page_size + 3)),), pages_reversed=True),
        "Position `p` is slot `p % page_size` of page `page_table[row, p // page_size]`.",
    )
    yield _Convention(
        "a scale other than 1/√d",
        plain._replace(scale_factor=2.0),
        "`scale` is not always `dim ** -0.5`, so pass it on to the kernel.",
        ("wrong_scale",),
    )
    prefill = plain._replace(lengths=((min(3, supports.max_q_len or 3), 7),))
    yield _Convention(
        "several queries in a row",
        prefill,
        "Attention is causal, and query `i` of `q_len` is at position `kv_len - q_len + i`.",
    )
    kinds = (*_WRONG_KEYS, "wrong_scale", "wrong_merge")
    for option in OPTIONS:
        yield _Convention(option.label, prefill._replace(option=(option, 0)), option.rule, kinds)
    fp8, mask = BY_FIELD["cache_dtype"], BY_FIELD["mask"]
    for dtype in supports.cache_dtypes:
        case = plain._replace(cache_dtype=cast(CacheDType, dtype), cache_scale=0.5)
        yield _Convention(fp8.label, case, fp8.rule, kinds)
    yield _Convention(
        mask.label, plain._replace(lengths=((3, 7),), mask=mask.examples[0]), mask.rule
    )


def _advice(convention: _Convention, failure: Failure) -> str:
    is_first_prefill = convention.case.lengths[0][0] > 1 and not (
        convention.case.option or convention.case.mask
    )
    if failure.origin == PROTOCOL:
        return _DECODE_ONLY * is_first_prefill
    if failure.overrun:
        return ""
    opening = f"It fails the plainest case with {convention.subject}"
    kind = failure.diagnosis.kind if failure.diagnosis else None
    if failure.check == "output" and kind in (None, *convention.kinds):
        rule = convention.rule + f"\n{_DECODE_ONLY}" * is_first_prefill
    elif kind in _LSE_RULES:
        rule = _LSE_RULES[kind]
    else:
        return f"{opening}, so check the adapter against docs/contract.md first."
    return f"{opening}. Check this convention in the adapter:\n{rule}"


def _swapped_axes(run: Run, supports: Supports, miss: Miss) -> Miss | None:
    """With as many KV heads as slots in a page, a swap of the two breaks no shape, and shows."""
    plain = Plain.within(supports)
    sizes = (size for size in (plain.page_size, 16, 8, 4) if admits(supports.page_sizes, size))
    size = next((size for size in sizes if 1 < size <= MAX_HEADS // plain.group), None)
    if size is None or miss.failures[0].check not in ("output", "error"):
        return None
    scenario = plain._replace(page_size=size, kv_heads=size, lengths=((1, size),)).scenario()
    verdict = run(scenario)
    diagnosis = verdict.failures[0].diagnosis if verdict and verdict.failures else None
    if verdict and diagnosis and diagnosis.kind == "wrong_layout" and "HND" in diagnosis.text:
        advice = "It takes slots for heads, so the search was not run. Check this convention:\n"
        return Miss(scenario, verdict.failures, advice + _LAYOUT, spoils_all=True)
    return None
