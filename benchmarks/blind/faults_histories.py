"""Faults that need a long history, with requests coming and going."""

from engine import Engine, Sequence, ceil_div
from kernel import Block

from pagefuzz import Batch, Layer


class LineRingLapsLiveRequest(Engine):
    """Lines of the page table are handed out round a ring of 1,024, with no test for a tenant.

    A request that outlives 1,024 later arrivals has its line overwritten.
    """

    min_lines = 1024

    def setup(self) -> None:
        self.arrivals = 0

    def allocate(self, request: int) -> int:
        self.arrivals += 1
        return self.arrivals % self.capacity

    def release(self, request: int) -> None:
        del self.lines[request]


class PageAppendsLostAtRingEnd(Engine):
    """The pages that decode rows gain in a step go through a staging ring of 2,048 entries.

    The copy does not wrap. When a step's appends straddle the end, the rest stay at page 0.
    """

    def setup(self) -> None:
        self.cursor = 0
        self.lengths: dict[int, int] = {}
        self.lost: dict[int, list[tuple[int, int]]] = {}

    def release(self, request: int) -> None:
        super().release(request)
        self.lengths.pop(request, None)
        self.lost.pop(request, None)

    def update_tables(self, batch: Batch) -> None:
        sizes = [pool.page_size for pool in self.pools]
        for each in self.sequences:
            before = self.lengths.get(each.request)
            self.lengths[each.request] = each.kv_len
            if before is None or not each.is_decode:
                continue
            for pool, size in enumerate(sizes):
                for index in range(ceil_div(before, size), ceil_div(each.kv_len, size)):
                    if self.cursor >= 2048:
                        self.lost.setdefault(each.request, []).append((pool, index))
                    self.cursor += 1
        self.cursor %= 2048
        super().update_tables(batch)
        for request, entries in self.lost.items():
            for pool, index in entries:
                self.tables[pool][self.lines[request], index] = 0


class DecodeOutgrowsItsReservation(Engine):
    """A request's splits are reserved at its first decode step, with room for 768 more keys.

    The reservation is never renewed, so a request that generates more loses its newest keys.
    """

    def setup(self) -> None:
        self.reserved: dict[int, int] = {}

    def release(self, request: int) -> None:
        super().release(request)
        self.reserved.pop(request, None)

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        for each in sequences:
            if each.is_decode:
                self.reserved.setdefault(each.request, each.kv_len + 768)
            else:
                self.reserved.pop(each.request, None)
        return sequences

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        end = self.reserved[sequence.request]
        blocks = super().split(layer, sequence, splits)
        return [block._replace(end=min(block.end, end)) for block in blocks if block.start < end]


class LinesLeakWhenRequestsLeaveTogether(Engine):
    """Of the requests that leave in one step, every second one keeps its line for good.

    Once the 256 spare lines have leaked, the free list runs dry and new requests share line 0.
    """

    def setup(self) -> None:
        self.free_lines = list(range(self.capacity + 256))
        self.tables = [each.new_zeros(len(self.free_lines), each.shape[1]) for each in self.tables]

    def admit(self, batch: Batch) -> list[Sequence]:
        self.released = 0
        return super().admit(batch)

    def allocate(self, request: int) -> int:
        return self.free_lines.pop() if self.free_lines else 0

    def release(self, request: int) -> None:
        line = self.lines.pop(request)
        if self.released % 2 == 0:
            self.free_lines.append(line)
        self.released += 1


class CompactionLeavesScheduleBehind(Engine):
    """Every 1,000 steps, the live lines are moved together to close the gaps that others left.

    That step's schedule still names the old lines, which now hold other requests or nothing.
    """

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        if batch.is_capture or self.steps % 1000:
            return
        requests = sorted(self.lines, key=self.lines.__getitem__)
        old = [self.lines[request] for request in requests]
        free = self.capacity - len(old)
        for table in self.tables:
            table[free:] = table[old]
            table[:free] = 0
        self.lines = dict(zip(requests, range(free, self.capacity), strict=True))
        self.free_lines = list(range(free))
