"""The checks that compare bits, and the drivers that answer each step a second time for them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._harness import device as devices
from pagefuzz._harness.backend_code import backend_code
from pagefuzz._harness.buffers import UNWRITTEN_BITS, changed
from pagefuzz._harness.drive import Driver
from pagefuzz._harness.frames import LayerTensors
from pagefuzz._harness.recording import Recording, Rerun, Results
from pagefuzz._harness.staging import Staged
from pagefuzz._verdict import Failure
from pagefuzz.backends._protocol import Batch
from pagefuzz.scenario._types import OptInCheck


def difference(
    recording: Recording, check: OptInCheck, how_first: str, how_second: str
) -> Iterator[Failure]:
    """The first element that a rerun gave other bits for, if there is one."""
    for step, first_token, outs, lses in recording.reruns:
        seen, rows = recording.observed[step], recording.scenario.steps[step].rows
        places = [(n, r.kv_len - r.q_len + i) for n, r in enumerate(rows) for i in range(r.q_len)]
        pairs = [("output", id, seen.out(id), out) for id, out in outs.items()]
        pairs += [("LSE", id, seen.lses[id], lses[id]) for id in lses.keys() & seen.lses]
        for name, layer, first, second in pairs:
            tokens = range(first_token, min(len(places), first_token + len(second)))
            live = [token for token in tokens if not rows[places[token][0]].is_padding]
            first, second = first[live], second[[token - first_token for token in live]]
            if len(where := changed(first, second).nonzero()):
                token, head, *_ = index = tuple(where[0].tolist())
                row, position = places[live[token]]
                message = (
                    f"the {name} of row {row}, position {position}, head {head} is "
                    f"{first[index].item():.9g} {how_first}, and "
                    f"{second[index].item():.9g} {how_second}"
                )
                yield Failure(
                    check=check,
                    message=message,
                    step=step,
                    layer=layer,
                    row=row,
                    position=position,
                    head=head,
                )
                return


class _SecondCall(NamedTuple):
    first_token: int
    batch: Batch
    tensors: dict[int, LayerTensors]
    forward: Callable[[], Results]


class _Repeating(Driver):
    def _serve(
        self, step: int, staged: Staged, forward: Callable[[], Results], outs: list[Tensor]
    ) -> None:
        super()._serve(step, staged, forward, outs)
        for call in self._second_calls(staged, forward):
            # The host runs ahead only where the scenario says so, which the ledger goes by.
            devices.synchronize(self.device)
            with backend_code():
                self._plan(call.batch)
                returned, lses, _ = call.forward()
            again = {layer: tensors.out for layer, tensors in call.tensors.items()} | returned
            copies = Results(again, lses, {}).copy()
            self.recording.reruns.append(Rerun(step, call.first_token, copies.outs, copies.lses))
        self._restore_tails(step)
        self.allocations.take()

    def _second_calls(
        self, staged: Staged, forward: Callable[[], Results]
    ) -> Iterator[_SecondCall]:
        staged.refresh()
        yield _SecondCall(0, staged.batch, staged.frame.layers, forward)


class _Isolating(_Repeating):
    """Runs the first, the longest and the last live row each alone, eagerly."""

    def _second_calls(
        self, staged: Staged, forward: Callable[[], Results]
    ) -> Iterator[_SecondCall]:
        rows = staged.batch.rows
        live = [number for number, row in enumerate(rows) if not row.is_padding]
        chosen = {live[0], max(live, key=lambda number: rows[number].kv_len), live[-1]}
        for number in sorted(chosen) if len(rows) > 1 or staged.batch.bucket else ():
            start = sum(row.q_len for row in rows[:number])
            alone = _alone(staged, number, slice(start, start + rows[number].q_len))
            yield _SecondCall(start, *alone, partial(self._forward, *alone))


DRIVERS: dict[OptInCheck, type[Driver]] = {"repeat": _Repeating, "batch-invariance": _Isolating}


def _alone(staged: Staged, number: int, tokens: slice) -> tuple[Batch, dict[int, LayerTensors]]:
    """In tensors of its own, since a slice need not be aligned."""
    batch, row = staged.batch, staged.batch.rows[number]
    pages, blocks = list[Tensor](), list[Tensor]()
    for own, by_page, by_block in zip(
        row.pages, batch.page_tables, batch.block_tables, strict=True
    ):
        span = by_page.shape[1] // by_block.shape[1]
        width = -(-len(own) // span)
        pages.append(by_page[number : number + 1, : width * span].clone())
        blocks.append(by_block[number : number + 1, :width].clone())
    one_row = Batch(
        rows=(row,),
        bucket=None,
        max_q_len=row.q_len,
        max_kv_len=row.kv_len,
        q_indptr=batch.q_indptr.new_tensor([0, row.q_len]),
        kv_lens=batch.kv_lens[number : number + 1].clone(),
        page_tables=tuple(pages),
        block_tables=tuple(blocks),
        slots=tuple(slots[tokens].clone() for slots in batch.slots),
        masks={id: mask[tokens, : row.kv_len].clone() for id, mask in batch.masks.items()},
        selected={id: lists[tokens].clone() for id, lists in batch.selected.items()},
    )
    layers = {
        id: LayerTensors(*(tensor[tokens].clone() for tensor in tensors))
        for id, tensors in staged.frame.layers.items()
    }
    for tensors in layers.values():
        tensors.out.view(torch.int16).fill_(UNWRITTEN_BITS)
    return one_row, layers
