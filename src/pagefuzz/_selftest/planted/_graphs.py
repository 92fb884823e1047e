"""State that a graph's replay does not bring up to date."""

from dataclasses import replace

from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import MISPLACED, fault, patch
from pagefuzz.backends._launch import launch

_OLD_SPLITS = ("stale_metadata", "wrong_merge", "counted_twice", "saw_masked_keys")


@patch(Base.plan, ["stale_metadata", *MISPLACED, "saw_masked_keys"], steps=2)
def replay_without_plan(self: Base, batch: Batch) -> None:
    """Skips the plan of a replay with the same requests and pages, so its lengths are old."""
    if batch.bucket:
        key = [(row.request, row.q_len, row.pages) for row in batch.rows]
        planned, lengths = self.kept.get(batch.bucket) or (None, batch.kv_lens.clone())
        self.kept[batch.bucket] = key, lengths
        batch = replace(batch, kv_lens=lengths if planned == key else lengths.copy_(batch.kv_lens))
    Base.plan(self, batch)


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


@patch(Base.merge, [*_OLD_SPLITS, "read_foreign_slots"], split=128, steps=2, kv_len=129)
def dirty_workspace(self: Base, row: KernelRow, states: list[State]) -> State:
    """A decode graph merges the splits of 128 that a longer row left in its workspace."""
    if not row.args.in_graph or row.args.max_q_len > 1:
        return merged(states)
    workspace = self.kept.setdefault((row.layer.id, row.number), [])
    workspace[: len(states)] = states
    return merged(workspace)


@patch(Base.plan, ["stale_metadata", *MISPLACED, "counted_twice"], steps=3)
def buckets_share_a_plan(self: Base, batch: Batch) -> None:
    """Buckets share one table, but each skips the upload if its own last pages were the same."""
    if batch.bucket:
        key, rows = [row.pages for row in batch.rows], self.limits.max_rows
        empty = tuple(table.new_zeros((rows, table.shape[1])) for table in batch.page_tables)
        shared = self.kept.setdefault("tables", empty)
        if self.kept.get(batch.bucket) != key:
            for ours, table in zip(shared, batch.page_tables, strict=True):
                ours[: len(table)] = table
        self.kept[batch.bucket] = key
        batch = replace(batch, page_tables=shared)
    Base.plan(self, batch)
