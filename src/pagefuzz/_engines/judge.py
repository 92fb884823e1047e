"""Every output of every layer against the oracle, and what a wrong one read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz._data.rows import offsets
from pagefuzz._data.tokens import Ints
from pagefuzz._data.upload import upload
from pagefuzz._engines.probe import NOTES
from pagefuzz._engines.trace import Trace
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.oracle._batched import evaluate
from pagefuzz.oracle._bound import Reference, error_ratio
from pagefuzz.oracle._call import Call, Queries
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Supports

# Output elements that are judged at once.
_ELEMENTS = 2**23


class Judgement(NamedTuple):
    worst_ratio: float
    failure: Failure | None = None
    # The failure's row in the trace, and the index of its layer.
    row: int | None = None
    layer: int = 0


def judge(trace: Trace) -> Iterator[Judgement]:
    """The first failure of each layer and of the model's input, earliest first; or one pass."""
    scripts, layers = trace.scripts, trace.probe.layers
    tokens = np.flatnonzero(trace.is_judged)
    # In this order a sequence's keys are gathered once for all its steps.
    tokens = tokens[trace.places[tokens].argsort(kind="stable")]
    contexts = scripts.starts[:-1, None] + np.arange(scripts.lengths.max())
    contexts = np.minimum(contexts, scripts.starts[1:, None] - 1)
    ratios = trace.hidden.new_zeros((len(trace.hidden), len(layers)), dtype=torch.float64)
    for index, layer in enumerate(layers):
        height = max(1, _ELEMENTS // (layer.q_heads * layer.head_dim))
        for start in range(0, len(tokens), height):
            some = tokens[start : start + height]
            owners = trace.sequences[trace.rows[some]]
            exact = _reference(trace, index, some, contexts, owners, trace.positions[some])
            ratio = error_ratio(_outputs(trace, index, some), exact.out, exact.out_bound)
            ratios[upload(some, ratios.device), index] = ratio.amax((1, 2))
    found = ratios.cpu().numpy()
    worst, columns = float(found.max()), enumerate([trace.is_misfed, *(found > 1).T], -1)
    firsts = sorted((int(wrong.argmax()), index) for index, wrong in columns if wrong.any())
    if not firsts:
        yield Judgement(worst)
    for token, index in firsts:
        row = int(trace.rows[token])
        if index < 0:
            failure = _misfed(trace, token)
        else:
            failure = _wrong_output(trace, token, index, contexts[trace.sequences[row]])
        place = {"step": int(trace.steps[row]), "row": int(trace.index_in_step[row])}
        failure = replace(failure, position=int(trace.positions[token]), **place)
        yield Judgement(worst, failure, row, max(0, index))


def _outputs(trace: Trace, index: int, tokens: Ints) -> Tensor:
    layers = trace.probe.layers
    start, end = NOTES + offsets([each.q_heads * each.head_dim for each in layers])[index:][:2]
    rows = trace.hidden[:, start:end][upload(tokens, trace.hidden.device)]
    return rows.view(len(tokens), layers[index].q_heads, -1)


def _reference(
    trace: Trace, index: int, tokens: Ints, contexts: Ints, rows: Ints, positions: Ints
) -> Reference:
    """For these tokens' queries, each at a position in its row of `contexts`, which has places."""
    probe, facts = trace.probe, trace.facts
    layer, (q, k, v) = probe.layers[index], probe.tables[index]
    q = q[upload(trace.places[tokens], probe.device)]
    kv_lens = trace.scripts.lengths[trace.sequences[trace.rows[tokens]]]
    asked = Queries.of(layer, np.arange(len(tokens)), positions, kv_lens)
    indptr = offsets(np.bincount(rows, minlength=len(contexts)))
    call = Call(layer, q, k[:, None], v[:, None], upload(contexts, probe.device), indptr, asked)
    declared = Supports(
        logit_error=facts.logit_error,
        tanh_error=facts.tanh_error,
        fp8_queries=facts.computes_in_fp8,
    )
    return evaluate(call, declared)


def _misfed(trace: Trace, token: int) -> Failure:
    row, position = trace.rows[token], trace.positions[token]
    sequence, due = trace.sequences[row], trace.positions[trace.starts[row]] + token
    message = f"{trace.scripts.name(sequence)} gave the model "
    if position != due - trace.starts[row]:
        message += f"position {position} after position {trace.positions[token - 1]}"
    else:
        right = trace.scripts.of(sequence)[position]
        message += f"token {trace.tokens[token]} at position {position}, not {right}"
    return Failure(check="output", origin="model input", message=message)


def _wrong_output(trace: Trace, token: int, index: int, context: Ints) -> Failure:
    one, position = np.array([token]), trace.positions[token]
    exact = _reference(trace, index, one, context[None], 0 * one, trace.positions[one])
    actual = _outputs(trace, index, one)
    ratio = error_ratio(actual, exact.out, exact.out_bound)[0]
    head, channel = divmod(int(ratio.argmax()), ratio.shape[1])
    got, right, bound = (float(x[0, head, channel]) for x in (actual, exact.out, exact.out_bound))
    name = trace.scripts.name(trace.sequences[trace.rows[token]])
    return Failure(
        check="output",
        origin="attention",
        message=f"{name}, position {position}, head {head}, channel {channel} is {got:.6g}, "
        f"not {right:.6g} ± {bound:.2g}",
        layer=trace.probe.layers[index].id,
        head=head,
        diagnosis=_diagnose(trace, token, index, context),
    )


def _diagnose(trace: Trace, token: int, index: int, context: Ints) -> Diagnosis | None:
    """Follows the engine's own slots, tables and lengths, and speaks if they give its answer."""
    row, pool = trace.rows[token], trace.facts.pools[index]
    step, size, scripts = trace.steps[row], trace.facts.page_sizes[pool], trace.scripts
    batch, name = trace.batches[step], scripts.name(trace.sequences[row])
    if (table := batch.tables[pool]) is None:
        return None
    kv_len = int(batch.kv_lens[trace.index_in_step[row]])
    position = kv_len - (trace.starts[row + 1] - token)
    if not 0 <= position < table.shape[1] * size:
        return None
    keys = np.arange(position + 1)
    slots = table[trace.index_in_step[row]].numpy().astype(np.int64)[keys // size] * size
    slots += keys % size
    written = _last_writes(trace, pool, step)
    writers = np.array([written.get(slot, (-1, -1)) for slot in slots.tolist()])
    held = np.where(writers[:, 1] >= 0, trace.places[writers[:, 1]], trace.probe.junk)
    held[writers[:, 0] < 0] = trace.probe.blank

    one = np.array([token])
    exact = _reference(trace, index, one, held[None], 0 * one, np.array([position]))
    if error_ratio(_outputs(trace, index, one), exact.out, exact.out_bound).max() > 1:
        return None
    if position != trace.positions[token]:
        due = kv_len + trace.positions[token] - position
        return Diagnosis(kind="length", text=f"{name} was given a length of {kv_len}, not {due}")
    identities = np.append(scripts.identities, -1)
    is_other = identities[np.minimum(held, len(identities) - 1)] != identities[context[keys]]
    first = key_range(trace.probe.layers[index], keys[-1:], kv_len)[0][0]
    if not len(others := np.flatnonzero(is_other & (keys >= first))):
        return None
    key = int(others[0])
    when, writer = writers[key]
    source = "a slot that nothing wrote" if when < 0 else "padding"
    if writer >= 0:
        source = scripts.name(trace.sequences[trace.rows[writer]])
        if trace.places[writer] == trace.probe.junk:
            source = f"a rejected draft of {source}"
        elif trace.positions[writer] != key:
            source = f"position {trace.positions[writer]} of {source}"
    page, slot = divmod(int(slots[key]), size)
    text = f"{name} read position {key} from {source}, in slot {slot} of page {page}"
    text += f", written in step {when}" if when >= 0 else ""
    text += f"; {len(others)} of its keys were wrong" * (len(others) > 1)
    return Diagnosis(kind="page", text=text, position=key, page=page, slot=slot)


def _last_writes(trace: Trace, pool: int, last_step: int) -> dict[int, tuple[int, int]]:
    """By slot, the step and the token that wrote it last. Padding is token -1."""
    writes, first = {}, 0
    for step, batch in enumerate(trace.batches[: last_step + 1]):
        count, slots = sum(batch.q_lens), batch.slots[pool]
        assert slots is not None
        for index, slot in enumerate(slots.tolist()):
            writes[slot] = (step, first + index if index < count else -1)
        first += count
    return writes
