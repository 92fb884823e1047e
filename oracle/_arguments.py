"""Rejects arguments outside the contract, for which any answer would mislead."""

from torch import Tensor


def check_arguments(
    page_table: Tensor, kv_lens: Tensor, q_indptr: Tensor, page_size: int, window: int | None
) -> None:
    if window is not None and window < 1:
        raise ValueError(f"window is {window}, but it counts the query's own key; None is off")
    q_lens = q_indptr.diff().tolist()
    for row, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens.tolist(), strict=True)):
        if 0 < kv_len < q_len:
            raise ValueError(f"kv_lens[{row}] is {kv_len}, but includes the row's {q_len} queries")
        first_key = max(0, kv_len - q_len + 1 - window) if window else 0
        seen = page_table[row, first_key // page_size : -(-kv_len // page_size)]
        if q_len and bool((seen < 0).any()):
            raise ValueError(f"page_table[{row}] has a negative entry that a query sees")
