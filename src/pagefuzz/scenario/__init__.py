"""A serving history as plain data, and what a backend takes."""

from pagefuzz.scenario._supports import Supports
from pagefuzz.scenario._types import Bucket, Data, Layer, Pool, Row, Scenario, Step

__all__ = ["Bucket", "Data", "Layer", "Pool", "Row", "Scenario", "Step", "Supports"]
