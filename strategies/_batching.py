"""Pads live rows into steps: eager ones with padding anywhere, and replays of bucketed graphs."""

from collections.abc import Sequence
from random import Random

from pagefuzz.scenario import Bucket, Pool, Row, Step, Supports
from pagefuzz.scenario._geometry import padding_kinds, padding_row, query_tokens


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Batcher:
    """Makes the choices that an engine makes once, such as how it pads and which buckets it has."""

    def __init__(self, rng: Random, supports: Supports, pools: Sequence[Pool], draft: int) -> None:
        self.rng, self.supports, self.pools, self.draft = rng, supports, pools, draft
        # (has queries, has a dummy page)
        styles = [(True, False), (False, False), (True, True), (True, True), (False, True)]
        self.styles = [style for style in styles if self._takes(style)]
        self.graph_style = rng.choice(self.styles) if self.styles else None
        self.ladder = rng.choice(("largest", "powers_of_two") * 2 + ("spare_row",))
        self.pads_tokens = supports.padding_tokens and rng.random() < 0.75
        self.mixes_kinds = self.pads_tokens and not supports.uniform_q_len and rng.random() < 0.35

    def _takes(self, style: tuple[bool, bool]) -> bool:
        if self.supports.uniform_q_len and not style[0]:
            return False
        return padding_kinds(self._padding(style, 1)) <= set(self.supports.padding)

    def _padding(self, style: tuple[bool, bool], q_len: int) -> Row:
        has_queries, has_page = style
        q_len *= has_queries
        return padding_row(q_len, max(1, q_len) * has_page, self.pools)

    def _room(self, rows: int) -> int:
        return min(rows, self.supports.max_rows or rows)

    def eager(self, live: list[Row], padded: bool) -> Step:
        rows, rng = list(live), self.rng
        if padded and self.styles:
            for _ in range(self._room(len(live) + rng.choice((0, 1, 1, 2, 3))) - len(live)):
                uniform = self.supports.uniform_q_len
                q_len = rng.choice(live).q_len if uniform or rng.random() < 0.4 else 1
                row = self._padding(rng.choice(self.styles), q_len)
                rows.insert(rng.randint(0, len(rows)), row)
        return Step(rows=tuple(rows))

    def replays(self, batches: list[list[Row]]) -> list[Step]:
        kinds = [self._max_q_len(live) for live in batches]
        if self.mixes_kinds:
            kinds = [max(kinds) for _ in kinds]
        steps = []
        for live, max_q_len in zip(batches, kinds, strict=True):
            peers = [rows for rows, kind in zip(batches, kinds, strict=True) if kind == max_q_len]
            rows = list(live)
            if self.graph_style:
                q_len = max_q_len if self._is_short(max_q_len) else 1
                padding = self._padding(self.graph_style, q_len)
                rows += [padding] * (self._bucket_rows(live, peers) - len(live))
            tokens = query_tokens(rows)
            if not self.pads_tokens:
                longest = min(max_q_len, tokens)
                bucket = Bucket(rows=len(rows), tokens=tokens, max_q_len=longest)
            else:
                most = max(map(query_tokens, peers)) + len(rows)
                full = len(rows) * max_q_len
                room = full if self._is_short(max_q_len) else max(max_q_len, min(full, most))
                bucket = Bucket(rows=len(rows), tokens=room, max_q_len=max_q_len)
            steps.append(Step(rows=tuple(rows), bucket=bucket))
        return steps

    def _is_short(self, max_q_len: int) -> bool:
        return max_q_len <= self.draft or self.supports.uniform_q_len

    def _max_q_len(self, live: list[Row]) -> int:
        """Decode, verify and prefill graphs are separate, unless one serves all kinds."""
        longest = max(row.q_len for row in live)
        if longest == 1 or self.supports.uniform_q_len:
            return longest
        if longest <= self.draft:
            return self.draft
        limits = (self.supports.max_q_len, self.supports.max_kv_len, _power_of_two(longest))
        return min(filter(None, limits))

    def _bucket_rows(self, live: list[Row], peers: list[list[Row]]) -> int:
        if self.ladder == "powers_of_two":
            return self._room(_power_of_two(len(live)))
        return self._room(max(map(len, peers)) + (self.ladder == "spare_row"))
