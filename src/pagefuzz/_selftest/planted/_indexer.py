"""An indexer's logits, its top-k, and the slots of its selection."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz import Indexer
from pagefuzz._selftest.planted._catalog import fault, patch
from pagefuzz.scenario._supports import JUNK_LEVELS


@fault("correct-indexer")
class Stages(Indexer):
    """Has all three stages of an indexer, in float32, and takes the last keys of a tie."""

    supports = replace(Indexer.supports, graphs=True, tolerates=JUNK_LEVELS)

    def logits(
        self, q: Tensor, weights: Tensor, k_cache: Tensor, k_scale_cache: Tensor,
        page_table: Tensor, token_rows: Tensor,
    ) -> Tensor:  # fmt: skip
        table, weights = page_table.long(), self.weighing(weights, token_rows)
        keys = k_cache.view(torch.uint8)[table].view(k_cache.dtype).flatten(1, 2).float()
        scales = self.scales(k_scale_cache, table).flatten(1)[token_rows]
        # In tiles of the same number of queries for each row, since a graph knows no lengths.
        index = torch.arange(len(q), device=q.device)
        in_row = (index - self.batch.q_indptr[token_rows]).clamp(max=self.batch.max_q_len)
        in_row = in_row.masked_fill(index >= self.batch.q_indptr[-1], self.batch.max_q_len)
        tiles = keys.new_zeros(len(keys), self.batch.max_q_len + 1, q.shape[2])
        total = torch.zeros_like(scales)
        for head in range(q.shape[1]):
            tiles[token_rows, in_row] = q[:, head].float()
            total += (tiles @ keys.mT)[token_rows, in_row].relu() * weights[:, head, None]
        return total * scales

    def weighing(self, weights: Tensor, token_rows: Tensor) -> Tensor:
        return weights

    def scales(self, k_scale_cache: Tensor, table: Tensor) -> Tensor:
        return k_scale_cache[table]

    def topk(self, logits: Tensor, lengths: Tensor, k: int) -> Tensor:
        logits, lengths = pad(logits, (0, k)), self.ends(lengths)[:, None]
        is_hidden = torch.arange(logits.shape[1], device=logits.device) >= lengths
        best = self.best(logits.masked_fill(is_hidden, -torch.inf), k)
        return best.masked_fill(best >= lengths, -1).int()

    def ends(self, lengths: Tensor) -> Tensor:
        return lengths

    def best(self, logits: Tensor, k: int) -> Tensor:
        return logits.argsort(stable=True)[:, -k:].flip(1)

    def slots(
        self, selected: Tensor, page_table: Tensor, token_rows: Tensor, page_size: int
    ) -> Tensor:
        pages = page_table[self.rows(token_rows)[:, None], selected // page_size]
        return self.with_holes(pages * page_size + selected % page_size, selected)

    def rows(self, token_rows: Tensor) -> Tensor:
        return token_rows

    def with_holes(self, slots: Tensor, selected: Tensor) -> Tensor:
        return slots.masked_fill(selected < 0, -1)


@patch(Stages.weighing, ["wrong_query"], q_len=2, kv_len=2)
def indexer_drafts_share_weights(self: Stages, weights: Tensor, token_rows: Tensor) -> Tensor:
    """The path that verifies up to 4 drafts weighs their heads as the first one's."""
    first = self.batch.q_indptr[token_rows].clamp(max=len(weights) - 1)
    return weights[first] if self.batch.max_q_len <= 4 else weights


@patch(Stages.weighing, ["wrong_sum"])
def indexer_sums_32_heads(self: Stages, weights: Tensor, token_rows: Tensor) -> Tensor:
    """Sums the logits of no more than 32 heads."""
    return weights * (torch.arange(weights.shape[1], device=weights.device) < 32)


@patch(Stages.scales, ["wrong_scale"], kv_len=2)
def indexer_scale_of_small_page(self: Stages, k_scale_cache: Tensor, table: Tensor) -> Tensor:
    """Loads one scale for a page of under 16 keys."""
    scales = k_scale_cache[table]
    return scales[..., :1].expand_as(scales) if scales.shape[2] < 16 else scales


@patch(Stages.best, ["wrong_rank"], kv_len=2)
def topk_ranks_24_bits(self: Stages, logits: Tensor, k: int) -> Tensor:
    """A radix select that skips its last pass, on the lowest 8 bits."""
    return Stages.best(self, (logits.view(torch.int32) & -256).view(torch.float32), k)


@patch(Stages.best, ["wrong_rank"], kv_len=257)
def topk_bin_of_256(self: Stages, logits: Tensor, k: int) -> Tensor:
    """Keeps only 256 of the keys that tie in float16 with the k-th."""
    coarse = logits.half()
    in_bin = (coarse == coarse.topk(k).values[:, -1:]) & (logits > -torch.inf)
    is_dropped = in_bin & (in_bin.cumsum(1) > max(k, 256))
    return Stages.best(self, logits.masked_fill(is_dropped, -torch.inf), k)


@patch(Stages.ends, ["saw_masked_keys"], q_len=2, kv_len=2)
def topk_drafts_see_the_row(self: Stages, lengths: Tensor) -> Tensor:
    """In a graph, ranks a row's whole context for each of its drafts."""
    return self.batch.kv_lens[self.batch.tensors["token_rows"]] if self.batch.bucket else lengths


@patch(Stages.rows, ["read_foreign_slots"], rows=2, q_len=2, kv_len=2)
def slots_of_uniform_rows(self: Stages, token_rows: Tensor) -> Tensor:
    """Finds a token's row as if all rows had the most queries."""
    return torch.arange(len(token_rows), device=token_rows.device) // self.batch.max_q_len


@patch(Stages.with_holes, ["read_foreign_slots", "counted_twice"])
def slots_for_late_holes(self: Stages, slots: Tensor, selected: Tensor) -> Tensor:
    """Looks up an entry of -1 like any other, past the first 128."""
    is_early = torch.arange(slots.shape[1], device=slots.device) < 128
    return slots.masked_fill((selected < 0) & is_early, -1)
