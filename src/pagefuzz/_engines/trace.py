"""What an engine did with a workload, from the batches that reached the model."""

from collections import Counter

import numpy as np
import torch

from pagefuzz._data.rows import offsets, ragged
from pagefuzz._data.tokens import Ints
from pagefuzz._engines.probe import Probe, read_notes
from pagefuzz._engines.protocol import Activity, Facts
from pagefuzz._engines.scripts import Scripts
from pagefuzz.scenario._geometry import ceil_div

_MOST_LINES, _MOST_PAGES = 24, 8


class Trace:
    """Rows and tokens are numbered over all steps, end to end."""

    def __init__(self, probe: Probe, scripts: Scripts, facts: Facts) -> None:
        self.probe, self.scripts, self.facts = probe, scripts, facts
        self.batches = [batch for batch, _ in probe.batches]
        self.hidden = torch.cat([hidden for _, hidden in probe.batches])
        probe.batches = []
        # This waits for the device, and so for the copies that the batches hold.
        self.tokens, self.positions = read_notes(self.hidden)

        # By row.
        self.steps, self.index_in_step = ragged(np.array([len(b.names) for b in self.batches]))
        self.sequences, self.q_lens, self.drafts = (
            np.concatenate([getattr(batch, column) for batch in self.batches]).astype(np.int64)
            for column in ("names", "q_lens", "drafts")
        )
        self.starts = offsets(self.q_lens)
        # By token.
        self.rows, index = ragged(self.q_lens)
        owners, first = self.sequences[self.rows], self.starts[self.rows]
        is_scripted = self.positions < scripts.lengths[owners]
        places = np.where(is_scripted, scripts.starts[owners] + self.positions, 0)
        is_right = is_scripted & (scripts.tokens[places] == self.tokens)
        is_draft = index >= (self.q_lens - self.drafts)[self.rows]
        # What the model looked up, and what the engine has no excuse for.
        self.places = np.where(is_right, places, probe.junk)
        is_in_order = self.positions == self.positions[first] + index
        may_branch = is_draft & facts.drafts_branch
        self.is_misfed = (is_scripted & ~is_right & ~is_draft) | ~(is_in_order | may_branch)
        # The engine discards what follows a wrong guess, or the end of an answer.
        wrong_before = offsets(~is_right | (may_branch & ~is_in_order))
        self.is_judged = wrong_before[1:] == wrong_before[first]
        self._accepted = int((is_draft & self.is_judged).sum())
        self._rejected = int((is_draft & is_scripted & ~self.is_judged).sum())

    def activities(self) -> Counter[Activity]:
        counts = Counter[Activity]()
        counts["accepted drafts"], counts["rejected drafts"] = self._accepted, self._rejected
        counts["graph replays"] = sum(batch.replayed for batch in self.batches)
        computed: dict[int, int] = {}
        judged = np.add.reduceat(self.is_judged, self.starts[:-1], dtype=np.int64)
        rows = np.array([self.sequences, self.positions[self.starts[:-1]], judged]).T
        for sequence, start, count in rows.tolist():
            request, fork = self.scripts.owners[sequence]
            if sequence not in computed:
                counts["forks"] += fork > 0
                counts["prefix hits"] += start > 0 and not fork
            counts["preemptions"] += start < computed.get(sequence, 0)
            counts["prompt chunks"] += start + count < request.prompt
            computed[sequence] = start + count
        for pool, size in enumerate(self.facts.page_sizes):
            written = [b.slots[pool] for b in self.batches]
            if paged := [slots for slots in written if slots is not None]:
                slots = torch.cat(paged).numpy()[self._judged_slots(pool)]
                begun = slots[(slots >= 0) & (slots % size == 0)]
                counts["reused pages"] += len(begun) - len(np.unique(begun))
        return +counts

    def _judged_slots(self, pool: int) -> Ints:
        """Of the slots of all steps, those of judged tokens."""
        widths = [len(s) for batch in self.batches if (s := batch.slots[pool]) is not None]
        steps = self.steps[self.rows]
        first = steps.searchsorted(steps)
        places: Ints = (offsets(widths)[steps] + np.arange(len(steps)) - first)[self.is_judged]
        return places

    def history(self, last_step: int, wrong_row: int | None, pool: int) -> tuple[str, ...]:
        """The last rows up to a step, as a table, without those that go on as their last did."""
        size, before, lines = self.facts.page_sizes[pool], dict[int, object](), list[str]()
        end = int(self.steps.searchsorted(last_step, side="right"))
        end = end if wrong_row is None else min(end, wrong_row + _MOST_LINES // 2)
        for row in range(end):
            step, index, sequence = self.steps[row], self.index_in_step[row], self.sequences[row]
            batch = self.batches[step]
            kv_len, table = int(batch.kv_lens[index]), batch.tables[pool]
            pages = [] if table is None else table[index, : ceil_div(kv_len, size)].tolist()
            mode = "graph" if batch.graph else "pieces" if batch.replayed else "eager"
            state = mode, len(batch.names), self.q_lens[row], pages
            if before.get(sequence) == state and step != last_step:
                continue
            before[sequence] = state
            if len(pages) > _MOST_PAGES:
                pages = [*pages[: _MOST_PAGES // 2], "...", *pages[-_MOST_PAGES // 2 :]]
            name = self.scripts.name(sequence).removeprefix("request ")
            lines.append(
                f"{step:<5} {mode:<7} {name:<12} {self.q_lens[row]:<6} {kv_len:<7} "
                f"{' '.join(map(str, pages))}{'  <- wrong' * bool(row == wrong_row)}".rstrip()
            )
        return (f"step  run as  request      q_len  kv_len  pages of {size}", *lines[-_MOST_LINES:])
