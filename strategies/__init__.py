"""What is tried: Hypothesis strategies for valid serving histories, and for their parts."""

from pagefuzz.strategies._batch_mixes import batch_mixes
from pagefuzz.strategies._graph_replays import graph_replays
from pagefuzz.strategies._layer_layouts import layer_layouts
from pagefuzz.strategies._page_tables import page_tables
from pagefuzz.strategies._scenarios import scenarios
from pagefuzz.strategies._workloads import workloads

__all__ = ["batch_mixes", "graph_replays", "layer_layouts", "page_tables", "scenarios", "workloads"]
