"""State that a graph's replay does not bring up to date."""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import MISPLACED, fault
from pagefuzz.backends._launch import launch
from pagefuzz.scenario import Bucket


@fault("replay-without-plan", ["stale_metadata", *MISPLACED, "saw_masked_keys"], steps=2)
class ReplayWithoutPlan(Base):
    """Skips the plan of a replay with the same requests and pages, so its lengths are old."""

    def start(self) -> None:
        self.planned: dict[Bucket, object] = {}
        self.lengths = {
            bucket: torch.zeros(bucket.rows, dtype=torch.int32) for bucket in self.limits.buckets
        }

    def plan(self, batch: Batch) -> None:
        if batch.bucket:
            key = [(row.request, row.q_len, row.pages) for row in batch.rows]
            if self.planned.get(batch.bucket) != key:
                self.planned[batch.bucket] = key
                self.lengths[batch.bucket].copy_(batch.kv_lens)
            batch = replace(batch, kv_lens=self.lengths[batch.bucket])
        super().plan(batch)


@fault("splits-fixed-at-capture", ["missed_keys"], kv_len=513)
class SplitsFixedAtCapture(Base):
    """Launches as many splits of 512 as the captured batch needed, however long a replay is."""

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        args = self.prepare(layer, q, out)
        count = -(-max(row.kv_len for row in self.batch.rows) // 512)

        def kernel() -> None:
            self.launched = count
            self.kernel(args)

        launch(kernel)
        return out, args.lse

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return list(keys.split(512))[: self.launched]


@fault(
    "dirty-workspace",
    ["stale_metadata", "wrong_merge", "counted_twice", "saw_masked_keys", "read_foreign_slots"],
    steps=2,
    kv_len=129,
)
class DirtyWorkspace(Base):
    """A decode graph merges the splits of 128 that a longer row left in its workspace."""

    split = 128

    def start(self) -> None:
        self.workspace: dict[tuple[int, int], list[State]] = {}

    def merge(self, row: KernelRow, states: list[State]) -> State:
        if not row.args.in_graph or row.args.max_q_len > 1:
            return merged(states)
        kept = self.workspace.setdefault((row.layer.id, row.number), [])
        kept[: len(states)] = states
        return merged(kept)


@fault("buckets-share-a-plan", ["stale_metadata", *MISPLACED, "counted_twice"], steps=3)
class BucketsShareAPlan(Base):
    """Buckets share one table, but each skips the upload if its own last pages were the same."""

    def start(self) -> None:
        self.uploaded: dict[Bucket, object] = {}
        self.tables: dict[int, Tensor] = {}

    def plan(self, batch: Batch) -> None:
        if batch.bucket:
            key = [row.pages for row in batch.rows]
            for pool, table in enumerate(batch.page_tables):
                if pool not in self.tables:
                    self.tables[pool] = table.new_zeros((self.limits.max_rows, table.shape[1]))
                if self.uploaded.get(batch.bucket) != key:
                    self.tables[pool][: len(table)] = table
            self.uploaded[batch.bucket] = key
            batch = replace(batch, page_tables=tuple(self.tables.values()))
        super().plan(batch)
