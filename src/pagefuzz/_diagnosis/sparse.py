"""Matches the wrong vector against the cache, for a few keys that follow no pattern."""

from collections.abc import Iterator

import numpy as np

from pagefuzz._diagnosis.call import Floats
from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.reading import Block, Guess, Part

_MOST_KEYS = 16
_MOST_ELEMENTS = 2**22
_MOST_TIMES = 1024
_TWIN = 0.99


def sparse_keys(evidence: Evidence, pool: Block) -> Iterator[Guess]:
    """Writes the output as a sum of a few values, alone or beside the right answer."""
    truth, own, channels = evidence.truth, evidence.own, evidence.channels
    out = evidence.out[0, channels]
    if not np.isfinite(out).all() or len(own.slots) * len(channels) > _MOST_ELEMENTS:
        return
    kv_len = evidence.kv_len
    pool = pool.take(np.flatnonzero(~np.isin(pool.slots, own.slots[:kv_len])).tolist())
    head = int(truth.v_heads[0])
    values = np.concatenate([own.values(head, channels)[:kv_len], pool.values(head, channels)])
    values = np.nan_to_num(values)
    logits = np.concatenate([truth.logits(own, 0)[:kv_len], truth.logits(pool, 0)])
    exact, bound = evidence.answer(truth, 0)
    directions = np.nan_to_num(values / np.linalg.norm(values, axis=1, keepdims=True))

    def guess(keys: list[int], changes: Floats, keeps_the_rest: bool) -> Guess:
        # Other queries of the row make the same mistakes, where they can.
        counts = evidence.visible * keeps_the_rest
        extra = {}
        for key, change in zip(keys, changes.astype(np.int16), strict=True):
            if key < kv_len:
                times = counts[0, key] + change
                counts[:, key] = times * (
                    evidence.visible[:, key] if evidence.visible[0, key] else 1
                )
            elif change:
                extra[key - kv_len] = change
        added = np.tile(list(extra.values()), (len(counts), 1))
        parts = [Part(pool.take(list(extra)), added.clip(0))] if extra else []
        return Guess(truth.counting(counts.clip(0), *parts))

    for base in (exact[None, :-1], exact[:0, None].reshape(0, len(out))):
        keys, shares = _pursue(out, base, values, directions, bound[:-1])
        if not keys or shares.max() <= 0:
            continue
        # A key's share of the output, over its weight, is how often it was counted.
        times = shares[len(base) :] * np.exp(logits[keys].max() - logits[keys])
        if len(base):
            times *= np.exp(exact[-1] - logits[keys].max()) / shares[0]
        else:
            times /= times[shares.argmax()]
            times /= min(1, times[shares > shares.max() / 20].min())
        changes = np.nan_to_num(times).clip(-1, _MOST_TIMES).round()
        yield guess(keys, changes, bool(len(base)))
        # Values can be alike, and then neither slot may be named.
        for index, key in enumerate(keys):
            likeness = directions @ directions[key] - np.abs(logits - logits[key]).clip(max=1)
            likeness[keys] = -1
            if np.nanmax(likeness) > _TWIN:
                twins = [*keys[:index], int(np.nanargmax(likeness)), *keys[index + 1 :]]
                yield guess(twins, changes, bool(len(base)))


def _pursue(
    out: Floats, base: Floats, values: Floats, directions: Floats, bound: Floats
) -> tuple[list[int], Floats]:
    """Orthogonal matching pursuit. No keys if a few do not suffice."""
    keys: list[int] = []
    for _ in range(min(_MOST_KEYS, len(out) // 3) + 1):
        basis = np.concatenate([base, values[keys]])
        shares = np.linalg.lstsq(basis.T, out, rcond=None)[0]
        residual = out - shares @ basis
        if np.linalg.norm(residual) <= np.linalg.norm(bound) / 3:
            return keys, shares
        keys.append(int(np.abs(directions @ residual).argmax()))
    return [], shares
