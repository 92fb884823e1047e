"""Says what a stage of an indexer got wrong for one query, and what it did instead."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from pagefuzz._harness.indexer import IndexedLayer
from pagefuzz._harness.wording import slot_owner
from pagefuzz._verdict import Check, Diagnosis, Failure, reported_ratio
from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._geometry import ceil_div

_MOST_OTHER_PAGES, _MOST_OTHER_QUERIES, _FEWEST_KEYS_OF_A_PAGE = 256, 64, 4
# The rest of the message; the diagnosis's kind and text, if there is one; the query's selection.
_Wrong = tuple[str, tuple[str, str] | None, Any]


def failure(judged: IndexedLayer, stage: Check, token: int) -> Failure:
    rows, row = judged.inputs.rows, judged.rows[token]
    step, index = int(rows.steps[row]), int(rows.index_in_step[row])
    length, explain = (
        int(judged.lengths[token]),
        {"logits": _logits, "topk": _topk, "slots": _slots},
    )
    message, cause, selected = explain[stage](judged, token, length, step)
    return Failure(
        check=stage,
        message=f"row {index}, position {length - 1} {message}",
        step=step,
        layer=judged.layer.id,
        row=index,
        position=length - 1,
        diagnosis=cause and Diagnosis(kind=cause[0], text=cause[1]),
        # A guess about logits may fit on some data only, so it cannot tell failures apart.
        origin=cause[0] if cause and stage != "logits" else None,
        ratio=reported_ratio(judged.ratios[stage][token]) if stage == "logits" else None,
        selected=selected and tuple(selected),
    )


def _logits(judged: IndexedLayer, token: int, length: int, step: int) -> _Wrong:
    actual, exact, bound, ratios = (
        each[token, :length].cpu()
        for each in (judged.actual["logits"], *judged.products, judged.logit_ratios)
    )
    key, wrong = int(ratios.argmax()), (ratios > 1).nonzero()[:, 0]
    message = (
        f"gives key {key} the logit {actual[key]:.6g}, not {exact[key]:.6g} ± {bound[key]:.2g}"
    )
    message += f"; {len(wrong)} are wrong, from key {wrong[0]} to {wrong[-1]}" * (len(wrong) > 1)
    if actual[wrong].isnan().all():
        return message, ("unwritten", f"left key {wrong[0]} unwritten, or computed NaN there"), None
    fitting = {
        (kind, text)
        for kind, text, keys, guess in _guesses(judged, token, length, step, int(wrong[0]))
        if ((actual[keys] - guess).abs() <= bound[keys]).all()
    }
    return message, fitting.pop() if len(fitting) == 1 else None, None


def _guesses(
    judged: IndexedLayer, token: int, length: int, step: int, first_wrong: int
) -> Iterator[tuple[str, str, slice, Tensor]]:
    """Each with the keys that it covers, and their logits."""
    timeline, vectors = judged.timeline, judged.inputs.on_cpu.vectors[judged.layer.id]
    size, row, all_keys = timeline.pool.page_size, judged.rows[token], slice(length)
    q, weights = (each[token].cpu() for each in judged.operands)

    def keys_in(pages: np.ndarray) -> Tensor:
        held = timeline.tokens_at(step, (pages[:, None] * size + np.arange(size)).ravel())
        return vectors.pair(held)[0][:, 0].double()

    table = timeline.pages_at(row, np.arange(ceil_div(length, size)))
    products = q @ (keys := keys_in(table)[:length]).T
    terms, scales = products.relu(), keys.abs().amax(1)
    sums = {
        "left out the ReLU": weights @ products,
        "weighed its heads before the ReLU": (weights[:, None] * products).relu().sum(0),
        "ignored the heads' weights": terms.sum(0),
        "dropped the signs of the heads' weights": weights.abs() @ terms,
    }
    for heads in (n for n in (8, 16, 32, 64) if n < len(q)):
        sums[f"summed only its first {heads} heads"] = weights[:heads] @ terms[:heads]
    yield from (("wrong_sum", text, all_keys, guess) for text, guess in sums.items())
    unscaled = weights @ terms / scales
    largest = FORMATS[str(judged.layer.token_scales)].largest
    yield "wrong_scale", "ignored the keys' scales", all_keys, unscaled * largest
    by_page = unscaled * scales[::size].repeat_interleave(size)[:length]
    yield "wrong_scale", "gave each key the scale of its page's first slot", all_keys, by_page
    for other in np.flatnonzero(judged.rows == row)[:_MOST_OTHER_QUERIES].tolist():
        text = f"used the weights of position {int(judged.lengths[other]) - 1}"
        yield "wrong_query", text, all_keys, judged.operands[1][other].cpu() @ terms
    entry, pages = first_wrong // size, timeline.pages[:_MOST_OTHER_PAGES]
    if (count := min(size, length - entry * size)) >= _FEWEST_KEYS_OF_A_PAGE:
        logits = (weights @ (q @ keys_in(pages).T).relu()).view(-1, size)[:, :count]
        for page, guess in zip(pages, logits, strict=True):
            text = f"read page {page} for entry {entry} of its table, which is page {table[entry]}"
            yield "read_foreign_slots", text, slice(entry * size, entry * size + count), guess


def _topk(judged: IndexedLayer, token: int, length: int, step: int) -> _Wrong:
    selected, logits = (each[token].tolist() for each in judged.ranked[:2])
    listed, due = [each for each in selected if each != -1], min(length, len(selected))
    flaw = next(name for name, flags in judged.flaws.items() if flags[token])
    if flaw == "outside":
        stray = next(each for each in listed if not 0 <= each < length)
        cause = "saw_masked_keys", f"selected {stray}, which is no position that the query sees"
    elif flaw == "repeated":
        cause = "counted_twice", f"selected position {np.bincount(listed).argmax()} more than once"
    elif flaw == "short":
        cause = "missed_keys", f"selected {len(listed)} of {length} positions, not {due}"
    else:
        low = min(listed, key=logits.__getitem__)
        high = max({*range(length)} - {*listed}, key=logits.__getitem__)
        text = f"selected position {low} ({logits[low]:.9g}) over {high} ({logits[high]:.9g})"
        is_close = logits[high] - logits[low] < 2**-10 * abs(logits[high])
        cause = "wrong_rank", text + ", which differ only past float16's precision" * is_close
    return f"does not get a top {len(selected)} of its {length} keys", cause, selected


def _slots(judged: IndexedLayer, token: int, length: int, step: int) -> _Wrong:
    lists = (judged.actual["slots"], judged.slots, judged.given("selected"))
    actual, exact, selected = (each[token].tolist() for each in lists)
    entry = next(n for n, slot in enumerate(actual) if slot != exact[n])
    message = f"has {actual[entry]} in entry {entry} of its slots, not {exact[entry]}"
    strays = sorted({*actual} - {*exact, -1}, key=actual.index)
    lost = next((p for p, slot in zip(selected, exact, strict=True) if slot not in actual), -1)
    instead = f"position {lost}" if lost >= 0 else "an entry of -1"
    if strays:
        page, slot = divmod(strays[0], judged.timeline.pool.page_size)
        owner = slot_owner(judged.inputs.scenario, step, judged.layer.pool, page, slot)
        cause = "read_foreign_slots", f"gave slot {slot} of page {page}, {owner}, for {instead}"
    elif lost >= 0:
        cause = "missed_keys", f"gave no slot for position {lost}"
    else:
        cause = "counted_twice", "gave a position's slot again, for an entry of -1"
    return message, cause, selected
