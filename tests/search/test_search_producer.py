"""The process that draws a search's scenarios."""

import os
import signal
from contextlib import closing

import pytest
from building import layer
from processes import all_end

from pagefuzz import Supports
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._search.job import Job
from pagefuzz._search.producer import ScenarioProducer
from pagefuzz._settings import Settings
from pagefuzz._worker.messages import BackendInfo, Target

SUPPORTS = Supports(head_dims=[16], max_kv_len=40, max_rows=3)
BACKEND = BackendInfo(
    name="any",
    version=None,
    supports=SUPPORTS,
    device="cpu",
    device_name="cpu",
    architecture="cpu",
    torch_version="2",
    free_bytes=0,
)


def drawing(seed, **fields):
    job = Job(target=Target("any"), settings=Settings(seed=seed), **fields)
    return closing(ScenarioProducer(SUPPORTS, job, BACKEND))


def taken(count, **options):
    with drawing(**options) as producer:
        return [producer.take() for _ in range(count)]


def test_a_seed_and_a_stream_fix_the_scenarios_however_many_are_taken():
    first = taken(50, seed=1)
    assert len(set(map(repr, first))) > 40
    assert taken(20, seed=1) == first[:20]
    assert taken(20, seed=2) != first[:20]
    assert taken(20, seed=1, stream="another") != first[:20]


def test_it_ends_when_it_is_closed():
    with drawing(seed=1) as producer:
        producer.take()
        pid = producer._process._pid
    assert all_end([pid])


def test_a_killed_producer_is_an_error_and_not_the_end_of_a_clean_search():
    with drawing(seed=1) as producer:
        producer.take()
        os.kill(producer._process._pid, signal.SIGKILL)
        with pytest.raises(ToolError, match="draws scenarios was killed"):
            [producer.take() for _ in range(100)]


def test_its_complaint_reaches_the_search():
    with (
        drawing(seed=1, model=((layer(head_dim=64),),)) as producer,
        pytest.raises(UsageError, match="layer 0 has head size 64"),
    ):
        producer.take()
