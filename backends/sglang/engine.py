"""SGLang's attention layer on any of its backends, called as its model runner calls it.

SGLang has the pools, pads the graphs, builds the metadata and writes the cache. pagefuzz stands in
for the scheduler, the allocator, the checkpoint and the draft model.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Unsupported
from pagefuzz.backends._blocks import EngineCache, empty_caches
from pagefuzz.backends._common import per_head
from pagefuzz.backends._runner import MAX_DRAFT_ROW, Runner, draft_row_in_graphs
from pagefuzz.backends.sglang import private
from pagefuzz.backends.sglang.pools import Pools, servable
from pagefuzz.backends.sglang.server import Drafts, Server, attention_module, use_arguments
from pagefuzz.scenario import Bucket, Row

KNOBS = {
    # Short rows of one length are drafts to verify, or else prefills.
    "drafts": (0, 1),
    # Layers with a window get a pool with slots of its own, where the scenario allows one.
    "window_pool": (0, 1),
}
TREE_TOP_K = 4


def tree_of(row: Row) -> NDArray[np.bool_]:
    """Which of the row's new tokens each one sees."""
    if not row.mask:
        return np.tri(row.q_len, dtype=np.bool_)
    return np.array([[flag == "1" for flag in line] for line in row.mask])


class SGLangRunner(Runner):
    """A subclass has the name of its backend in SGLang's registry."""

    @staticmethod
    def allocate_caches(model: Model) -> dict[int, EngineCache]:
        return empty_caches(model, EngineCache)

    def __init__(self, model: Model, cache: Mapping[int, EngineCache], limits: Limits) -> None:
        super().__init__(model, limits)
        private.load_plugins()
        self.name, self.sinks = type(self).__name__, per_head(model, "sinks", model.dtype)
        self.pools: list[Pools] = []
        # By layer id: its module, and which of the models has it.
        self.modules: dict[int, tuple[Any, int]] = {}
        for index, layers in enumerate(servable(model)):
            use_arguments(self.name, model, layers[0], Drafts())
            self.pools.append(Pools(model, limits, layers))
            self.pools[-1].bind(cache)
            with self.device:
                for number, layer in enumerate(layers):
                    self.modules[layer.id] = attention_module(layer, number), index
        # One server for each model. Prefills go to those that ran last.
        self.by_drafts: dict[Drafts, list[Server]] = {}
        self.drafts = Drafts()
        self.graphs: dict[Bucket | None, tuple[Drafts, int]] = {}

    def servers(self) -> list[Server]:
        if self.drafts not in self.by_drafts:
            self.by_drafts[self.drafts] = [
                Server(self.name, self.model, pools, self.drafts) for pools in self.pools
            ]
        return self.by_drafts[self.drafts]

    def capture(self, batch: Batch) -> int | None:
        bucket = batch.bucket
        assert bucket
        verifies = self.model.knobs["drafts"] and draft_row_in_graphs(self.limits)
        if bucket.max_q_len not in (1, verifies):
            return None
        top_k = TREE_TOP_K if batch.masks else 1
        self.drafts = Drafts(bucket.max_q_len, top_k) if bucket.max_q_len > 1 else Drafts()
        self.reads_new_tokens, rows = bool(self.drafts.tokens), bucket.rows
        while (self.drafts, rows) in self.graphs.values():
            rows += 1  # A backend keeps one graph's metadata for each number of rows.
        self.graphs[bucket] = self.drafts, rows
        for server in self.servers():
            server.capture(rows, server.pools.requests.size)
        return rows * bucket.max_q_len

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        """In a mixed batch, the running requests follow the new ones."""
        return sorted(rows, key=lambda row: row.q_len == 1)

    def forward_mode(self, batch: Batch, rows: Sequence[Row]) -> Any:
        """Also picks the servers."""
        modes, lengths = private.ForwardMode, {row.q_len for row in rows}
        longest, is_uniform = max(lengths), len(lengths) == 1
        can_verify = is_uniform and all(row.kv_len > row.q_len for row in rows)
        has_tree = any(row.mask and not tree_of(row)[-1].all() for row in rows)
        if batch.bucket in self.graphs:
            self.drafts = self.graphs[batch.bucket][0]
            if self.drafts.tokens and not (can_verify and longest == self.drafts.tokens):
                raise Unsupported(
                    "a graph that verifies drafts has a row that is not one of drafts"
                )
        elif longest == 1:
            self.drafts = Drafts()
        elif has_tree and not can_verify:
            raise Unsupported("SGLang verifies trees only in rows of one length, after a context")
        elif has_tree or (self.model.knobs["drafts"] and can_verify and longest <= MAX_DRAFT_ROW):
            self.drafts = Drafts(longest, TREE_TOP_K if has_tree else 1)
        else:
            return modes.MIXED if 1 in lengths else modes.EXTEND
        return modes.TARGET_VERIFY if self.drafts.tokens else modes.DECODE

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        mode = self.forward_mode(batch, rows)
        self.reads_new_tokens = not mode.is_decode()
        place_of = {row.request: place for place, row in enumerate(batch.rows)}
        prefixes, lengths = [row.kv_len - row.q_len for row in rows], [row.kv_len for row in rows]
        places = [place_of[row.request] for row in rows]
        requests = [1 + self.request_rows[row.request] for row in rows]
        by_row = self.upload([places, requests, prefixes, lengths])
        owners = np.repeat(requests, [row.q_len for row in rows])
        positions = np.concatenate(
            [np.arange(*span) for span in zip(prefixes, lengths, strict=True)]
        )
        tokens = tuple(self.upload(np.stack([owners, positions])))
        # While drafts are verified, a row's length leaves them out.
        seq_lens = prefixes if mode.is_target_verify() else lengths
        fields = {
            "forward_mode": mode,
            "batch_size": len(rows),
            "input_ids": torch.zeros_like(tokens[1]),
            "positions": tokens[1],
            "req_pool_indices": by_row[1].clone(),
            "seq_lens": self.upload(seq_lens),
            "seq_lens_cpu": torch.tensor(seq_lens),
            "seq_lens_sum": sum(seq_lens),
        }
        if mode.is_target_verify():
            tree = self.tree_mask(rows)
            fields["positions"] = tree[1]
        elif not mode.is_decode():
            fields |= self.extend_fields(prefixes, [row.q_len for row in rows])
        _, graph_rows = self.graphs.get(batch.bucket, (None, None))
        for server in self.servers():
            server.pools.assign(batch, *by_row)
            forward_batch = private.ForwardBatch(
                **fields,
                spec_algorithm=server.algorithm,
                out_cache_loc=server.pools.requests.req_to_token[tokens].long(),
                spec_info=server.verify_input(*tree) if mode.is_target_verify() else None,
            )
            server.prepare(forward_batch, graph_rows)
        return graph_rows * rows[0].q_len if graph_rows else len(positions)

    def tree_mask(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Each row's `[drafts, keys]` end to end, and each draft's position, which is its depth."""
        masks, positions = [], []
        for row in rows:
            tree, prefix = tree_of(row), row.kv_len - row.q_len
            masks.append(np.pad(tree, ((0, 0), (prefix, 0)), constant_values=True).ravel())
            positions.append(prefix + tree.sum(1) - 1)
        return self.upload(np.concatenate(masks), torch.bool), self.upload(
            np.concatenate(positions)
        )

    def extend_fields(self, prefixes: list[int], q_lens: list[int]) -> dict[str, Any]:
        return {
            "extend_num_tokens": sum(q_lens),
            "extend_prefix_lens": self.upload(prefixes, torch.int32),
            "extend_prefix_lens_cpu": prefixes,
            "extend_seq_lens": self.upload(q_lens, torch.int32),
            "extend_seq_lens_cpu": q_lens,
            "extend_start_loc": self.upload([0, *accumulate(q_lens[:-1])], torch.int32),
        }

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        module, index = self.modules[layer.id]
        options = {"sinks": self.sinks[layer.id]} if layer.sinks else {}
        server = self.servers()[index]
        return server.forward(module, layer, (q, *new_kv), self.batch.is_capture, **options)
