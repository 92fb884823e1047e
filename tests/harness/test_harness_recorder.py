"""The recorder freezes what a CUDA graph freezes, and replays the rest."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pagefuzz._harness.recorder import record


def accumulate(x):
    total = torch.zeros(3)
    for each in x:
        total += each
    return total


def from_a_literal(x):
    return torch.tensor([1.0, 2.0, 3.0]).add_(x[0])


def through_a_view(x):
    result = torch.ones(2, 3)
    result.T[1:].mul_(x.T[1:])
    return result


def into_a_buffer(x):
    return torch.add(x, 1, out=torch.empty(2, 3))


def into_a_resized_buffer(x):
    return torch.add(x, 1, out=torch.empty(0))


def reshaped_in_place(x):
    return (x * 2).unsqueeze_(0).transpose_(1, 2) + 1


def assigned(x):
    result = torch.full((4, 3), 7.0)
    result[x[:, 0].long() % 2] = x[0]
    result[3] = 1
    return result


WORK = {
    "a view of the input": lambda x: x.T[1:],
    "an expanded view": lambda x: x[:1].expand(4, 3) + 1,
    "a reshape that copies": lambda x: x.T.reshape(-1),
    "contiguous": lambda x: x.T.contiguous(),
    "a cast": lambda x: x.to(torch.float64),
    "several results": lambda x: torch.stack(x.max(1)),
    "a list of views": lambda x: torch.cat(x.split(1, dim=1)[::-1]),
    "an integer index": lambda x: x[0][x[1].long() % 3],
    "a repeat of known size": lambda x: x.repeat_interleave(torch.tensor([2, 1]), 0, output_size=3),
    "einsum": lambda x: torch.einsum("ab,cb->ca", x, x),
    "attention": lambda x: scaled_dot_product_attention(*[x[None, None] / 9] * 3),
    **{
        work.__name__.replace("_", " "): work
        for work in (
            accumulate,
            from_a_literal,
            through_a_view,
            into_a_buffer,
            into_a_resized_buffer,
            reshaped_in_place,
            assigned,
        )
    },
}


def assert_replays_follow_the_input(work):
    x = torch.zeros(2, 3)
    replay = record(lambda: work(x))
    for start in (1.0, 8.0):
        x.copy_(torch.arange(start, start + 6).view(2, 3))
        assert torch.equal(replay(), work(x.clone()))


@pytest.mark.parametrize("name", WORK)
def test_a_replay_equals_an_eager_call(name):
    assert_replays_follow_the_input(WORK[name])


@pytest.mark.parametrize("name", ["a reshape that copies", "a cast", "accumulate"])
def test_a_replay_equals_an_eager_call_under_inference_mode(name):
    assert_replays_follow_the_input(torch.inference_mode()(WORK[name]))


def test_tensors_scalars_and_branches_are_frozen():
    state = {"x": torch.ones(2), "factor": 2, "negate": False}
    captured = state["x"]
    replay = record(lambda: (-state["x"] if state["negate"] else state["x"]) * state["factor"])
    state.update(x=torch.zeros(2), factor=100, negate=True)
    captured.fill_(5)
    assert replay().tolist() == [10, 10]


def test_every_replay_refills_the_same_result():
    x = torch.ones(2)
    replay = record(lambda: x + 1)
    first = replay()
    x += 1
    assert replay() is first
    assert first.tolist() == [3, 3]


def test_an_in_place_operator_runs_once_a_replay():
    counter = torch.zeros(())
    replay = record(lambda: counter.add_(1))
    counter.zero_()
    replay()
    replay()
    assert counter.item() == 2


HOST_READS = {
    "item": lambda x: x[0].item(),
    "int": lambda x: int(x.max()),
    "a branch": lambda x: 1 if x.any() else 0,
    "a slice bound": lambda x: x[: x[0]],
    "a size": lambda x: torch.arange(x[1]),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": lambda x: np.asarray(x),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "a mask as index": lambda x: x[x > 1],
    "tensors assigned by mask": lambda x: x.clone().__setitem__(x > 0, x),
    "a repeat of unknown size": lambda x: x.repeat_interleave(x),
}


@pytest.mark.parametrize("name", HOST_READS)
def test_a_read_on_the_host_is_refused(name):
    x = torch.tensor([1, 2, 3])
    with pytest.raises(RuntimeError, match="reads a tensor on the host"):
        record(lambda: HOST_READS[name](x))
    assert x.tolist() == [1, 2, 3]
