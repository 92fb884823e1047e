"""Faults that need hundreds or thousands of steps, with requests coming and going."""

from engine import Engine, Sequence, ceil_div
from kernel import Block

from pagefuzz import Batch, Layer


class OwnerTagWraps(Engine):
    """A line of the page table knows its owner by an 8-bit serial number.

    Shows when a request takes a line whose last owner was admitted a multiple of 256 requests
    before it. The line seems to be its own already, so its first step reads the old owner's pages.
    """

    def setup(self) -> None:
        self.admitted = 0
        self.tags: dict[int, int] = {}
        self.mistaken: list[int] = []

    def allocate(self, request: int) -> int:
        line = super().allocate(request)
        self.admitted += 1
        if self.tags.get(line) == self.admitted % 256:
            self.mistaken.append(line)
        self.tags[line] = self.admitted % 256
        return line

    def update_tables(self, batch: Batch) -> None:
        lines, self.mistaken = self.mistaken, []
        kept = [table[lines] for table in self.tables]
        super().update_tables(batch)
        for table, old in zip(self.tables, kept, strict=True):
            table[lines] = old


class DecodeOutgrowsReservation(Engine):
    """A request's line has room for its prompt and 1,024 more tokens, and decodes never extend it.

    Shows when a request stays in the batch and decodes more than 1,024 tokens. Pages past the
    reservation read as page 0.
    """

    def setup(self) -> None:
        self.reserved: dict[int, int] = {}

    def release(self, request: int) -> None:
        super().release(request)
        del self.reserved[request]

    def update_tables(self, batch: Batch) -> None:
        super().update_tables(batch)
        for each in self.sequences:
            if each.request not in self.reserved or not each.is_decode:
                self.reserved[each.request] = each.kv_len + 1024
            if each.kv_len > self.reserved[each.request]:
                for table, pool in zip(self.tables, self.pools, strict=True):
                    table[each.line, ceil_div(self.reserved[each.request], pool.page_size) :] = 0


class RingLapsLiveRequest(Engine):
    """Requests take descriptors from a ring of 512, or one a row, with no check that one is free.

    Shows when a request is still running a full ring of admissions after its own. It then shares
    a line of the page table with the newcomer.
    """

    def setup(self) -> None:
        self.admitted = 0
        self.descriptors: dict[int, int] = {}

    def allocate(self, request: int) -> int:
        self.descriptors[request] = self.admitted % max(512, self.capacity)
        self.admitted += 1
        return super().allocate(request)

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        lines = {self.descriptors[each.request]: each.line for each in sequences}
        return [each._replace(line=lines[self.descriptors[each.request]]) for each in sequences]


class CompactionAfterPlanning(Engine):
    """Every 1,000 steps the page table is compacted, after the step's work has named its lines.

    Shows at such a step, if requests that left have made holes and a live line moves over another.
    """

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        if batch.is_capture or self.steps % 1000:
            return
        requests = sorted(self.lines, key=self.lines.__getitem__)
        old = [self.lines[request] for request in requests]
        free = self.capacity - len(requests)
        for table in self.tables:
            table[free:] = table[old]
        self.lines = {request: free + index for index, request in enumerate(requests)}
        self.free_lines = list(range(free))


class EvictedPlanStillIndexed(Engine):
    """Launch plans are cached by shape in 128 slots, and reusing a slot leaves its old key behind.

    A shape is the rows, the tokens and the longest context in units of 256. Shows when a shape
    returns after 128 new ones, and its slot now holds a grid for fewer rows or shorter contexts.
    """

    def setup(self) -> None:
        self.index: dict[tuple[int, int, int], int] = {}
        self.grids: dict[int, tuple[int, int]] = {}

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences = super().admit(batch)
        units = ceil_div(max((each.kv_len for each in sequences), default=0), 256)
        shape = len(sequences), sum(each.q_len for each in sequences), units
        if shape not in self.index:
            self.index[shape] = len(self.index) % 128
            self.grids[self.index[shape]] = len(sequences), 256 * units
        self.grid = self.grids[self.index[shape]]
        return sequences

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        rows, keys = self.grid
        blocks = super().schedule(layer, sequences[:rows])
        return [each._replace(end=min(each.end, keys)) for each in blocks if each.start < keys]
