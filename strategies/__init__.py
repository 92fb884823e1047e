"""What is tried: Hypothesis strategies for valid serving histories."""

from pagefuzz.strategies._scenarios import scenarios

__all__ = ["scenarios"]
