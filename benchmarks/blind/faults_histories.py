"""Faults that need a long history, with requests coming and going."""

from collections import Counter

from engine import Engine, Sequence, ceil_div

from pagefuzz import Batch


class GenerationSaturates(Engine):
    """A line's generation, which tells that it has a new owner, is a byte that stops at 255.

    From a line's 256th owner on, the pages that its last owner had uploaded are left in place.
    """

    def setup(self) -> None:
        self.generations: Counter[int] = Counter()
        self.lengths: dict[int, int] = {}
        self.inherited: dict[int, int] = {}

    def allocate(self, request: int) -> int:
        line = super().allocate(request)
        if self.generations[line] == 255:
            self.inherited[line] = self.lengths[line]
        else:
            self.generations[line] += 1
        return line

    def update_tables(self, batch: Batch) -> None:
        stale = [
            (table, line, table[line, : ceil_div(length, pool.page_size)].clone())
            for table, pool in zip(self.tables, self.pools, strict=True)
            for line, length in self.inherited.items()
        ]
        super().update_tables(batch)
        for table, line, pages in stale:
            table[line, : len(pages)] = pages
        self.lengths.update((each.line, each.kv_len) for each in self.sequences)


class LineRingLapsLiveRequest(Engine):
    """Lines are handed out round a ring of at least 512, with no test that the next one is free.

    A request that outlives a lap of arrivals shares its line with a newcomer.
    """

    min_lines = 512

    def setup(self) -> None:
        self.arrivals = 0

    def allocate(self, request: int) -> int:
        self.arrivals += 1
        return self.arrivals % self.capacity

    def release(self, request: int) -> None:
        del self.lines[request]


class LengthDeltaIn10Bits(Engine):
    """A decoding request's length is its length on entry plus a count of steps, kept in 10 bits.

    After 1,024 plain decode steps in a row, the request loses all that it has generated.
    """

    def setup(self) -> None:
        self.runs: dict[int, tuple[int, int]] = {}

    def admit(self, batch: Batch) -> list[Sequence]:
        sequences, runs = [], {}
        for each in super().admit(batch):
            base, count = self.runs.get(each.request, (0, -2))
            if each.q_len == 1 and each.kv_len == base + count + 1:
                count += 1
            else:
                base, count = each.kv_len, 0
            runs[each.request] = base, count
            sequences.append(each._replace(kv_len=base + count % 1024))
        self.runs = runs
        return sequences


class UpdateRingLosesWrappedPart(Engine):
    """Each step's changes to the table go into a ring of 4,096 records, and are sent in one copy.

    A running request's new page is a record, and so is each arrival and departure. When a step's
    records straddle the ring's end, the new pages in the wrapped part come a step late.
    """

    def setup(self) -> None:
        self.head = 0
        self.lengths: dict[int, int] = {}

    def update_tables(self, batch: Batch) -> None:
        lengths = {each.request: each.kv_len for each in self.sequences}
        head, lost = self.head + len(lengths.keys() ^ self.lengths.keys()), []
        for each in self.sequences:
            if each.request not in self.lengths or not each.is_decode:
                continue
            for table, pool in zip(self.tables, self.pools, strict=True):
                last = ceil_div(each.kv_len, pool.page_size) - 1
                if last >= ceil_div(self.lengths[each.request], pool.page_size):
                    if head >= 4096:
                        lost.append((table, each.line, last, int(table[each.line, last])))
                    head += 1
        super().update_tables(batch)
        for table, line, column, page in lost:
            table[line, column] = page
        self.head, self.lengths = head % 4096, lengths


class CompactionAfterScheduling(Engine):
    """Every 600 steps the live lines are packed together, after the step has been scheduled.

    If departures have left holes, that step's blocks still name the lines as they were.
    """

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        if batch.is_capture or self.steps % 600:
            return
        requests = sorted(self.lines, key=self.lines.__getitem__, reverse=True)
        old = [self.lines[request] for request in requests]
        new = [self.capacity - 1 - index for index in range(len(old))]
        for table in self.tables:
            table[new] = table[old]
        self.lines = dict(zip(requests, new, strict=True))
        self.free_lines = list(range(self.capacity - len(new)))
