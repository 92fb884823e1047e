"""What the file of a new engine needs. Importing this module loads torch."""

from pagefuzz._engines.probe import Probe
from pagefuzz._engines.protocol import Batch, Engine, Facts, Setup

__all__ = ["Batch", "Engine", "Facts", "Probe", "Setup"]
