"""Faults that need a long history."""

from engine import Engine, Sequence, ceil_div
from kernel import Block

from pagefuzz import Batch, Layer


class RoundRobinLines(Engine):
    """Table lines are handed out in a ring of 256, even one that an old request still holds."""

    min_lines = 256

    def setup(self) -> None:
        self.arrivals = 0

    def allocate(self, request: int) -> int:
        self.arrivals += 1
        return self.arrivals % self.capacity

    def release(self, request: int) -> None:
        del self.lines[request]


class EpochFlags(Engine):
    """Splits signal with a 10-bit step number, so at 0 the merge takes cleared flags for done."""

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        blocks = super().split(layer, sequence, splits)
        return blocks if self.steps % 1024 else blocks[:1]


class KeptSchedule(Engine):
    """While the same requests decode, the schedule is kept, and it has room for 96 more keys."""

    def setup(self) -> None:
        self.planned: dict[int, int] = {}

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        is_steady = [each.request for each in sequences] == list(self.planned)
        if not (is_steady and all(each.is_decode for each in sequences)):
            self.planned = {each.request: each.kv_len for each in sequences}
        return sequences

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        end = self.planned[sequence.request] + 96
        blocks = super().split(layer, sequence, splits)
        return [block._replace(end=min(block.end, end)) for block in blocks if block.start < end]


class LeakSweep(Engine):
    """A sweep for leaked lines frees those 500 steps past their admission, not their last use."""

    def setup(self) -> None:
        self.admitted: dict[int, int] = {}

    def allocate(self, request: int) -> int:
        for old in [each for each, step in self.admitted.items() if self.steps - step > 500]:
            del self.admitted[old]
            self.free_lines.append(self.lines[old])
        self.admitted[request] = self.steps
        return super().allocate(request)

    def release(self, request: int) -> None:
        self.admitted.pop(request, None)
        super().release(request)


class ReservedPages(Engine):
    """A prefill reserves table entries for 256 more tokens, and decodes never add to them."""

    def setup(self) -> None:
        self.reserved: dict[int, int] = {}

    def release(self, request: int) -> None:
        del self.reserved[request]
        super().release(request)

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for each in self.sequences:
            if each.request not in self.reserved or not each.is_decode:
                self.reserved[each.request] = each.kv_len + 256
            if each.kv_len > (reserved := self.reserved[each.request]):
                for pool, table in zip(self.pools, self.tables, strict=True):
                    table[each.line, ceil_div(reserved, pool.page_size) :] = pool.scratch_page
