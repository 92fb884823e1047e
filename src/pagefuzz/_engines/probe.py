"""The model that an engine serves: attention layers whose inputs are looked up, and no weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.queries import PLAIN_HEAD, SINGLE_TARGET, strength, target_positions
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz._engines.protocol import Batch, Facts
from pagefuzz._engines.scripts import VOCABULARY, Scripts
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Data, Layer, Pool

_MOST_PLACES, _MOST_ELEMENTS = 2**16, 2**29
# With a decoy's own factor, junk values are 64 times the usual size, and still fit in FP8.
_JUNK_VALUE_SIZE = 16
# The first channels of the hidden state, in digits that bfloat16 holds exactly: the next token,
# and then the token and the position that the model was given.
NOTES, _DIGITS = 8, 256
_LOGIT_GAP = 200.0


class Tables(NamedTuple):
    """`[places, heads, dim]`. The last places are zeros, and junk for padding and wrong drafts."""

    q: Tensor
    k: Tensor
    v: Tensor


class Probe:
    """The engine calls `begin`, then the model or its graph, and then `end`. None of them waits."""

    vocabulary = VOCABULARY

    def __init__(
        self, layers: Sequence[Layer], dtype: torch.dtype, device: torch.device, batch_tokens: int
    ) -> None:
        self.layers, self.dtype, self.device = tuple(layers), dtype, device
        self.blank = self.capacity(layers)
        self.junk = self.blank + 1

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.tables = [
            Tables(*(zeros(self.junk + 1, n, each.head_dim, dtype=dtype) for n in _heads(each)))
            for each in layers
        ]
        self._tokens, self._next = zeros(self.junk + 1), zeros(self.junk + 1)
        # For each token of the batch, where its sequence starts and ends among the places.
        self._spans = zeros(batch_tokens, 2)
        self._starts = np.zeros(1, dtype=np.int64)
        self.batches: list[tuple[Batch, Tensor]] = []

    @staticmethod
    def capacity(layers: Sequence[Layer]) -> int:
        """The most tokens in a workload."""
        width = sum(sum(_heads(each)) * each.head_dim for each in layers)
        return min(_MOST_PLACES, _MOST_ELEMENTS // width)

    @staticmethod
    def config(layers: Sequence[Layer], dtype: str, context: int) -> dict[str, object]:
        """A `config.json`, for an engine that builds its model from one."""
        return {
            "architectures": ["ProbeModel"],
            "model_type": "llama",
            "dtype": dtype,
            "vocab_size": VOCABULARY,
            "num_hidden_layers": len(layers),
            "num_attention_heads": layers[0].q_heads,
            "num_key_value_heads": layers[0].kv_heads,
            "head_dim": layers[0].head_dim,
            "hidden_size": layers[0].q_heads * layers[0].head_dim,
            "max_position_embeddings": context,
        }

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attend: Callable[[int, Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The hidden states. `attend(i, q, k, v)` is layer `i`, on `[tokens, heads, dim]`."""
        spans = self._spans[: input_ids.shape[0]]
        places = spans[:, 0] + positions
        places = torch.where((positions >= 0) & (places < spans[:, 1]), places, self.junk)
        places = torch.where(self._tokens[places] == input_ids, places, self.junk)
        digits = [positions // _DIGITS**power % _DIGITS for power in range(3)]
        notes = [self._next[places], input_ids.long(), *digits]
        notes += [torch.zeros_like(places)] * (NOTES - len(notes))
        parts = [torch.stack(notes, 1).to(self.dtype)]
        for index, (q, k, v) in enumerate(self.tables):
            parts.append(attend(index, q[places], k[places], v[places]).flatten(1))
        return torch.cat(parts, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Any way of sampling picks the next token of the script."""
        tokens = torch.arange(VOCABULARY, device=hidden.device)
        return (tokens - hidden[..., :1].float()).abs() * -_LOGIT_GAP

    def begin(self, sequences: Sequence[int], q_lens: Sequence[int]) -> None:
        """Says whose rows the next batch has. Tokens and positions come from the engine alone."""
        owners = np.repeat(sequences, q_lens)
        spans = np.zeros(self._spans.shape, dtype=np.int64)
        spans[: len(owners)] = self._starts[owners[:, None] + [0, 1]]
        staged = torch.from_numpy(spans)
        self._spans.copy_(staged.pin_memory() if self._spans.is_cuda else staged, non_blocking=True)

    def end(self, batch: Batch, hidden: Tensor) -> None:
        """The batch's `names` are its sequences."""
        self.batches.append((batch, hidden[: sum(batch.q_lens)].clone()))

    def load(self, scripts: Scripts, facts: Facts) -> None:
        count, data = len(scripts.tokens), Data(seed=scripts.workload.seed)
        self._starts, self.batches = scripts.starts, []
        self._tokens[:count] = upload(scripts.tokens, self.device)
        self._next[:count] = upload(np.roll(scripts.tokens, -1), self.device)
        for layer, pool, tables in zip(self.layers, facts.pools, self.tables, strict=True):
            vectors = Vectors(data, layer, self.dtype, self.device)
            k, v = vectors.pair(np.append(scripts.identities, -1))
            tables.k[:count], tables.k[-1] = k[:-1], k[-1]
            tables.v[:count], tables.v[-1] = v[:-1], v[-1] * _JUNK_VALUE_SIZE
            q = self._aimed(scripts, vectors, tables.k, facts.page_sizes[pool])
            # An engine may quantize queries as it does the cache, and must then lose nothing.
            tables.q[:count] = q.to(vectors.cache_dtype).to(self.dtype)

    def _aimed(self, scripts: Scripts, vectors: Vectors, keys: Tensor, page_size: int) -> Tensor:
        """As a scenario's queries, with the end of the shared prefix as the start of the row."""
        layer, bits = vectors.layer, vectors.aim_hashes(scripts.own_ids)
        sequence, position = scripts.sequence_at[:, None, None], scripts.positions[:, None, None]
        shared = np.bincount(scripts.sequence_at, scripts.identities != scripts.own_ids)
        q_len = np.maximum(1, position + 1 - shared.astype(np.int64)[sequence])
        first, last = key_range(layer, position, position + 1)
        pool = Pool(page_size=page_size, pages=0)
        targets = target_positions(bits, first, last, position + 1, q_len, pool)
        style = bits[..., :1] >> 56 & 7
        targets = np.where(style == SINGLE_TARGET, targets[..., :1], targets)
        places = scripts.starts[sequence] + targets
        places = np.where(targets < scripts.lengths[sequence], places, self.junk)
        heads = torch.arange(layer.q_heads, device=self.device)[:, None] // layer.group
        aimed = keys[upload(places, self.device), heads].sum(2)
        weight = (style > PLAIN_HEAD) * strength(layer, last - first + 1)
        aimed *= upload(weight, self.device).to(self.dtype)
        is_plain = upload(style == PLAIN_HEAD, self.device)
        return torch.where(is_plain, vectors.plain_queries(scripts.own_ids), aimed)


def read_notes(hidden: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The token and the position that the model was given for each row of hidden states."""
    notes = hidden[:, :NOTES].float().nan_to_num(-1, -1, -1).long().cpu().numpy()
    return notes[:, 1], notes[:, 2:5] @ _DIGITS ** np.arange(3)


def _heads(layer: Layer) -> tuple[int, int, int]:
    return layer.q_heads, layer.kv_heads, layer.kv_heads
