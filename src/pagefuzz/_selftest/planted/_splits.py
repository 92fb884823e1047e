"""Contexts that are cut into splits wrongly."""

from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, merged
from pagefuzz._selftest.planted._catalog import fault


@fault("lost-remainder", ["missed_keys"], kv_len=4097)
class LostRemainder(Base):
    """Past 4096 keys it makes 4 equal splits, and loses what is left over."""

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return list(keys.split(len(keys) // 4))[:4] if len(keys) > 4096 else [keys]


@fault("hidden-split-weighs-1", ["wrong_merge"], q_len=2, kv_len=257)
class HiddenSplitWeighs1(Base):
    """A split of 256 that the mask hides wholly from a query reports an LSE of 0."""

    split = 256

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        out, lse = super().softmax(row, logits, v)
        return State(out, lse.nan_to_num(neginf=0))


@fault("ninth-split-stride-0", ["wrong_merge", "missed_keys", "counted_twice"], kv_len=8193)
class NinthSplitStride0(Base):
    """Splits of 1024 past the eighth store their output over the eighth's."""

    split = 1024

    def merge(self, row: KernelRow, states: list[State]) -> State:
        return merged(states[:7] + [State(states[-1].out, lse) for _, lse in states[7:]])


@fault("splits-overlap-by-one", ["counted_twice"], kv_len=16385)
class SplitsOverlapByOne(Base):
    """Each split of 16384 also takes the first key of the next."""

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return [keys[start : start + 16385] for start in range(0, len(keys), 16384)]


@fault("uneven-split-edge", ["missed_keys"], kv_len=3002)
class UnevenSplitEdge(Base):
    """Past 3000 keys it makes 3 splits, and rounding leaves a key between the first two."""

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        count = len(keys)
        if count <= 3000:
            return [keys]
        return [keys[: count // 3], keys[round(count / 3) : 2 * count // 3], keys[2 * count // 3 :]]


@fault("sink-in-every-split", ["counted_twice", "wrong_merge"], kv_len=513)
class SinkInEverySplit(Base):
    """Each split of 512 adds the sink to its own sum."""

    split = 512

    def merge(self, row: KernelRow, states: list[State]) -> State:
        return merged([states[0], *(self.add_sinks(row, state) for state in states[1:])])
