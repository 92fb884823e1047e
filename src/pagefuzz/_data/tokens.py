"""Token identities. A slot's contents are a function of the identity of the token in it."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]

_POSITION_BITS, _DRAFT_BITS = 24, 16
NEXT_DRAFT = 1 << _POSITION_BITS
NAN = np.iinfo(np.int64).min
# Decoys are the finite junk in slots that hold no token. A prime, so that they do not repeat
# in step with any page size.
DECOY_PERIOD = 8191


def token_ids(requests: Ints, positions: Ints) -> Ints:
    return requests << (_POSITION_BITS + _DRAFT_BITS) | positions


def decoy_ids(slots: Ints) -> Ints:
    return -1 - slots % DECOY_PERIOD


def position_of(tokens: Ints) -> Ints:
    """Junk has position -1."""
    return np.where(tokens < 0, -1, tokens & (NEXT_DRAFT - 1))


def first_draft(tokens: Ints) -> Ints:
    return tokens & ~(((1 << _DRAFT_BITS) - 1) << _POSITION_BITS)
