"""Every token of a workload, answers too. Changing a number here changes what fixtures mean."""

import numpy as np

from pagefuzz._data.rows import offsets, ragged
from pagefuzz._data.tokens import Ints, token_ids
from pagefuzz._data.vectors import mix
from pagefuzz.scenario._workload import MAX_FORKS, Request, Workload

VOCABULARY = 256
# Texts are made of a few phrases, so a guess from earlier tokens holds to the end of a phrase.
_PHRASES, _PHRASE_LENGTH = 24, 7


class Scripts:
    """A sequence is one fork of a request. Their tokens lie end to end, each at its *place*."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.owners = [(each, fork) for each in workload.requests for fork in range(each.forks)]
        firsts = offsets([each.forks for each in workload.requests]).tolist()
        self.sequences = list(map(range, firsts, firsts[1:]))
        self.lengths = np.array([request.length for request, _ in self.owners])
        self.starts = offsets(self.lengths)
        self.sequence_at, self.positions = ragged(self.lengths)
        self.tokens = np.concatenate([self._tokens(*owner) for owner in self.owners])
        numbers = np.array([request.id * MAX_FORKS + fork for request, fork in self.owners])
        self.own_ids = token_ids(numbers[self.sequence_at], self.positions)
        # As in a real model, keys and values depend on all that precedes them. So a page that has
        # the right tokens after another prefix is the wrong page.
        self.identities = self.own_ids[self._first_places()]

    def of(self, sequence: int) -> list[int]:
        tokens: list[int] = self.tokens[self.starts[sequence] : self.starts[sequence + 1]].tolist()
        return tokens

    def name(self, sequence: int) -> str:
        request, fork = self.owners[sequence]
        return f"request {request.id}" + f" (fork {fork})" * (request.forks > 1)

    def _tokens(self, request: Request, fork: int) -> Ints:
        own = 2 * request.id * MAX_FORKS + 1
        stream = np.full(request.length, own)
        stream[: request.shared] = 2 * request.text
        if fork:
            stream[request.prompt :] = own + 2 * fork
        index, offset = np.divmod(np.arange(request.length), _PHRASE_LENGTH)
        phrases = self._hash(stream + 1 << 24 | index) % _PHRASES
        tokens = self._hash(phrases * _PHRASE_LENGTH + offset) % VOCABULARY
        if request.changed is not None:
            tokens[request.changed] ^= 1
        return tokens

    def _hash(self, words: Ints) -> Ints:
        salt = mix(np.array([self.workload.seed], dtype=np.uint64))
        return (mix(words.astype(np.uint64) ^ salt) >> np.uint64(1)).astype(np.int64)

    def _first_places(self) -> Ints:
        """For each place, the first that ends the same tokens."""
        known: dict[tuple[int, int], int] = {}
        firsts, before = [], -1
        pairs = zip(self.positions.tolist(), self.tokens.tolist(), strict=True)
        for place, (position, token) in enumerate(pairs):
            before = known.setdefault((before if position else -1, token), place)
            firsts.append(before)
        return np.array(firsts)
