"""Says where a backend wrote to memory that it must leave alone."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.timeline import row_columns
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.frames import Frame, changed
from pagefuzz._harness.recording import Recording
from pagefuzz._harness.staging import tail_slots
from pagefuzz._harness.wording import slot_owner
from pagefuzz._verdict import Diagnosis, Failure
from pagefuzz.oracle._cache import differs

# Bounds the temporaries, since pools reach several GiB.
_ELEMENTS_AT_ONCE = 2**26
_TAIL_ADVICE = (
    ". All are past a row's context in its own last page; if the backend clears those on purpose, "
    "declare clears_tail=True"
)


def _tensors(frame: Frame) -> Iterator[tuple[str, int | None, Tensor]]:
    """Each with its name and layer."""
    yield from ((name, None, tensor) for name, tensor in frame.metadata.items())
    for layer, tensors in frame.layers.items():
        yield from ((name, layer, tensor) for name, tensor in tensors._asdict().items())


def changed_input(recording: Recording, step: int) -> Iterator[Failure]:
    """The first, if there is one."""
    frames = recording.observed[step].frame, recording.stage.steps[step].image
    for (name, layer, actual), (*_, given) in zip(*map(_tensors, frames), strict=True):
        if len(where := changed(actual, given).nonzero()):
            index = tuple(where[0].tolist())
            message = (
                f"the backend changed {name}: element {list(index)} went from "
                f"{given[index].item():g} to {actual[index].item():g}"
            )
            yield Failure(check="inputs", message=message, step=step, layer=layer, origin=name)
            return


def changed_canary(recording: Recording, step: int) -> Failure:
    after, image = recording.observed[step].frame, recording.stage.steps[step].image
    in_ints = bool(differs(after.ints, image.ints))
    buffers = (after.ints, image.ints) if in_ints else (after.floats, image.floats)
    offset = int(changed(*buffers).nonzero()[0])
    gaps = []
    for name, owner, actual in _tensors(after):
        if actual.dtype == buffers[0].dtype and actual.numel():
            first = int(actual.storage_offset())
            last = first + sum(
                (n - 1) * s for n, s in zip(actual.shape, actual.stride(), strict=True)
            )
            gaps.append((abs(offset - last), "past the end", name, owner))
            gaps.append((abs(first - offset), "before the start", name, owner))
    distance, side, name, owner = min(gaps, key=lambda gap: gap[0])
    message = f"the backend wrote {distance} element{'s' * (distance > 1)} {side} of {name}"
    return Failure(check="guards", message=message, step=step, layer=owner)


def wrong_slots(recording: Recording, cache: GuardedCache, step: int) -> Iterator[Failure]:
    """`cache` is as the last step left it, which is later than `step` if the host ran ahead."""
    inputs, last_step = recording.stage.inputs, len(recording.observed) - 1
    layer, size = cache.layer, cache.pool.page_size
    wrong_k, wrong_v = map(_changed_slots, cache.actual, cache.expected)
    wrong = (wrong_k | wrong_v).flatten().nonzero().flatten().cpu().numpy()
    if not len(wrong):
        if not cache.is_wrong():
            message = "the cache was wrong after this step, until a later step overwrote the slots"
            yield Failure(check="cache", message=message, step=step, layer=layer.id)
        return

    timeline = inputs.timelines[layer.pool]
    state = timeline.steps[last_step]
    due = timeline.slots[state.written_cells[state.written_cells >= 0]]
    stray = wrong[~np.isin(wrong, due)]
    page, slot = divmod(int(stray[0] if len(stray) else wrong[0]), size)
    half = "K" if wrong_k[page, slot] else "V"
    count = f"{len(wrong)} slot{'s differ' if len(wrong) > 1 else ' differs'}"
    message = f"{count} from the expected cache; see {half} in slot {slot} of page {page}"
    tails = [tail_slots(inputs.scenario, each, layer.pool) for each in inputs.scenario.steps]
    if np.isin(wrong, np.concatenate(tails[step : last_step + 1])).all():
        message += _TAIL_ADVICE
    owner = slot_owner(inputs.scenario, last_step, layer.pool, page, slot)
    source = _source(inputs, cache, last_step, half, page, slot)
    if len(stray):
        kind, text = "stray_write", f"wrote {source or 'over'} slot {slot} of page {page}, {owner}"
    elif source:
        kind, text = "wrong_write", f"wrote {source} slot {slot} of page {page}, {owner}"
    else:
        kind, text = "wrong_write", f"did not store the new token in slot {slot} of page {page}"
    diagnosis = Diagnosis(kind=kind, text=text, page=page, slot=slot)
    yield Failure(check="cache", message=message, step=step, layer=layer.id, diagnosis=diagnosis)


def _changed_slots(actual: Tensor, expected: Tensor) -> Tensor:
    pages = max(1, _ELEMENTS_AT_ONCE // actual[0].numel())
    return torch.cat(
        [each.any(-1).any(-1) for each in map(changed, actual.split(pages), expected.split(pages))]
    )


def _source(inputs: Inputs, cache: GuardedCache, step: int, half: str, page: int, slot: int) -> str:
    """Which of the step's tokens is in the slot, if exactly one matches."""
    call = inputs.calls[step][cache.layer.id]
    k, v = cache.vectors.stored(call.k, call.v)
    given, found = (k, cache.actual.k) if half == "K" else (v, cache.actual.v)
    same = ~changed(given.cpu(), found[page, slot].cpu()).flatten(1).any(-1)
    if int(same.sum()) != 1:
        return ""
    token = int(same.nonzero())
    q_lens, _, requests = row_columns(inputs.scenario.steps[step])
    row = int(np.searchsorted(q_lens.cumsum(), token, side="right"))
    if row == len(q_lens):
        return f"padding token {token} to"
    return f"token {token}, of {'padding ' * int(requests[row] < 0)}row {row}, to"
