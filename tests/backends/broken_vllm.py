"""vLLM with block tables that a new request adds to, where it should replace them."""

from pagefuzz.backends.vllm.engine import BlockTables, Engine

__all__ = ["Engine"]

append = BlockTables.append_block_ids
BlockTables.append_block_ids = lambda self, index, ids, overwrite: append(self, index, ids, False)
