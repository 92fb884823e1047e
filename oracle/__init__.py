"""What is right: the definition of paged attention, and how far a correct kernel may round."""

from pagefuzz.oracle._batched import reference
from pagefuzz.oracle._bound import Reference
from pagefuzz.oracle._literal import paged_attention

__all__ = ["Reference", "paged_attention", "reference"]
