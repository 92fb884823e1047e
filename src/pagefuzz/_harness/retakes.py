"""Drivers that answer each step a second time, for the checks that compare bits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pagefuzz._harness import device as devices
from pagefuzz._harness.drive import Driver, Lses, backend_code
from pagefuzz._harness.frames import UNWRITTEN_BITS, LayerTensors
from pagefuzz._harness.memory_checks import changed
from pagefuzz._harness.staging import Staged
from pagefuzz._verdict import Failure
from pagefuzz.backends._protocol import Batch
from pagefuzz.scenario._types import OptInCheck


class _Take(NamedTuple):
    first_token: int
    batch: Batch
    tensors: dict[int, LayerTensors]
    forward: Callable[[], Lses]


class _Retake(NamedTuple):
    """A step's second answer, for the tokens from `first_token` on."""

    step: int
    first_token: int
    outs: dict[int, Tensor]
    lses: Lses


class Retaking(Driver):
    check: OptInCheck
    # Say how the first answer and the second came about.
    occasions: tuple[str, str]
    retakes: list[_Retake]

    def run(self) -> None:
        self.retakes = []
        super().run()

    def _serve(self, staged: Staged, forward: Callable[[], Lses]) -> None:
        super()._serve(staged, forward)
        for take in self._second_takes(staged, forward):
            # The host runs ahead only where the scenario says so, which the ledger goes by.
            devices.synchronize(self.device)
            with backend_code():
                self.adapter.plan(take.batch)
                lses = {layer: lse.clone() for layer, lse in take.forward().items()}
            outs = {layer: tensors.out.clone() for layer, tensors in take.tensors.items()}
            self.retakes.append(_Retake(len(self.observed) - 1, take.first_token, outs, lses))
        self.allocations.take()

    def _second_takes(self, staged: Staged, forward: Callable[[], Lses]) -> Iterator[_Take]:
        raise NotImplementedError

    def difference(self) -> Failure | None:
        for step, first_token, outs, lses in self.retakes:
            seen, rows = self.observed[step], self.scenario.steps[step].rows
            places = [
                (n, r.kv_len - r.q_len + i) for n, r in enumerate(rows) for i in range(r.q_len)
            ]
            pairs = [("output", id, seen.frame.out(id), out) for id, out in outs.items()]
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
                        f"{first[index].item():.9g} {self.occasions[0]}, and "
                        f"{second[index].item():.9g} {self.occasions[1]}"
                    )
                    return Failure(
                        check=self.check,
                        message=message,
                        step=step,
                        layer=layer,
                        row=row,
                        position=position,
                        head=head,
                    )
        return None


class Repeating(Retaking):
    check, occasions = "repeat", ("the first time", "the second")

    def _second_takes(self, staged: Staged, forward: Callable[[], Lses]) -> Iterator[_Take]:
        staged.refresh()
        yield _Take(0, staged.batch, staged.frame.layers, forward)


class Isolating(Retaking):
    """Runs the first, the longest and the last live row each alone, eagerly."""

    check, occasions = "batch-invariance", ("in its batch", "alone")

    def _second_takes(self, staged: Staged, forward: Callable[[], Lses]) -> Iterator[_Take]:
        rows = staged.batch.rows
        live = [number for number, row in enumerate(rows) if not row.is_padding]
        chosen = {live[0], max(live, key=lambda number: rows[number].kv_len), live[-1]}
        for number in sorted(chosen) if len(rows) > 1 or staged.batch.bucket else ():
            start = sum(row.q_len for row in rows[:number])
            alone = _alone(staged, number, slice(start, start + rows[number].q_len))
            yield _Take(start, *alone, partial(self._forward, *alone))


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
    )
    layers = {
        id: LayerTensors(*(tensor[tokens].clone() for tensor in tensors))
        for id, tensors in staged.frame.layers.items()
    }
    for tensors in layers.values():
        tensors.out.view(torch.int16).fill_(UNWRITTEN_BITS)
    return one_row, layers
