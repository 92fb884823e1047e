"""What a stored case means: the tensors that a backend is given, and the verdict on them."""

from functools import cache
from hashlib import sha256

import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness.run import run_scenario
from pagefuzz._worker.host import Host
from pagefuzz._worker.messages import Target
from pagefuzz.scenario import Supports

CPU = torch.device("cpu")
MOST_POOL_TOKENS = 2**20


def is_huge(scenario):
    return any(pool.pages * pool.page_size > MOST_POOL_TOKENS for pool in scenario.pools)


def checksum(fixture):
    digest = sha256()

    def add(*tensors):
        for tensor in tensors:
            # Adding zero and naming NaN leave one bit pattern for each value.
            digest.update((tensor.float().nan_to_num(1e9) + 0.0).numpy().astype("<f4").tobytes())

    class Hashing:
        """A replay runs no Python, so its queries are read through the captured tensors."""

        def __init__(self, model, cache, limits):
            self.cache, self.captured = cache, {}

        def plan(self, batch):
            self.batch = batch
            if all(row.is_padding for row in batch.rows):
                return
            add(batch.q_indptr, batch.kv_lens, *batch.page_tables, *batch.slots)
            add(*batch.masks.values(), *(half for each in self.cache.values() for half in each))
            add(*self.captured.get(batch.bucket, {}).values())

        def attend(self, layer, q, out):
            if self.batch.bucket:
                self.captured.setdefault(self.batch.bucket, {})[layer.id] = q
            else:
                add(q)

    for scenario in fixture.scenarios:
        if is_huge(scenario):
            inputs, steps = Inputs(scenario, CPU), range(len(scenario.steps))
            calls = (inputs.call(step, layer) for step in steps for layer in inputs.layers)
            add(*(tensor for call in calls for tensor in (call.q, call.k, call.v)))
        else:
            run_scenario(Hashing, Supports(), scenario, CPU)
    return digest.hexdigest()[:16]


@cache
def host(spec):
    return Host(Target(spec, "cpu"))


def verdict(fixture):
    """On its own backend if that is a planted fault, else on a correct one."""
    if is_huge(fixture.scenario):
        return None
    is_planted = (fixture.backend or "").startswith("planted/")
    result = host(fixture.backend if is_planted else "tiled").run(fixture.scenario, explain=True)
    failures = [
        f"{each.check} in step {each.step}, layer {each.layer}, row {each.row}: "
        f"{each.diagnosis and each.diagnosis.kind}"
        for each in result.failures
        # Whether a batch changes the bits of a matrix product depends on the processor.
        if each.check != "batch-invariance"
    ]
    return "; ".join([f"{result.calls} calls", *failures])
