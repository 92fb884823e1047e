"""A history's rows and query tokens as arrays. Both are numbered over all steps, end to end."""

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz.scenario import Scenario
from pagefuzz.scenario._geometry import buffer_tokens


def offsets(counts: Ints | list[int]) -> Ints:
    """Where each part starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def ragged(counts: Ints) -> tuple[Ints, Ints]:
    """For each element of parts with these lengths: its part, and its index in that part."""
    parts = np.arange(len(counts)).repeat(counts)
    return parts, np.arange(len(parts)) - (counts.cumsum() - counts)[parts]


class Rows:
    def __init__(self, scenario: Scenario) -> None:
        self.all = [row for step in scenario.steps for row in step.rows]
        columns = [(r.q_len, r.kv_len, -1 if r.request is None else r.request) for r in self.all]
        # By row. Padding has request -1.
        self.q_lens, self.kv_lens, self.requests = np.array(columns).T
        self.context_lens = self.kv_lens - self.q_lens
        self.mask_widths = np.array([len(row.mask[0]) if row.mask else 0 for row in self.all])
        counts = np.array([len(step.rows) for step in scenario.steps])
        self.steps, self.index_in_step = ragged(counts)

        # By step, with one more at the end.
        self.first_row = offsets(counts)
        self.first_token = offsets([buffer_tokens(step) for step in scenario.steps])
        # Each row's first token. A graph may have spare tokens after its last row.
        before = offsets(self.q_lens)
        self.starts = before[:-1] + (self.first_token - before[self.first_row])[self.steps]

        # By token. Padding has row -1.
        self.of_token, self.positions = np.full((2, self.first_token[-1]), -1)
        rows, index = ragged(self.q_lens * (self.requests >= 0))
        live = self.starts[rows] + index
        self.of_token[live], self.positions[live] = rows, self.context_lens[rows] + index

    def of_step(self, step: int) -> slice:
        return slice(*self.first_row[step : step + 2].tolist())

    def tokens(self, steps: range) -> slice:
        return slice(int(self.first_token[steps.start]), int(self.first_token[steps.stop]))

    def row_tokens(self, row: int) -> slice:
        return slice(int(self.starts[row]), int(self.starts[row] + self.q_lens[row]))
