"""The share of a real vLLM's throughput that the recorder costs, on a GPU.

    python benchmarks/engines/throughput.py RECORDINGS [flags of vllm serve]

The model is Llama 3 8B with random weights. Decode steps with and without the recorder take turns,
since two runs differ by more than it costs. The last steps are left in RECORDINGS.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

# isort: off
# First, since it keeps vLLM off the network.
from pagefuzz._engines.vllm import EngineArgs, LLMEngine, SamplingParams
from pagefuzz._engines.vllm_flags import parsed
from pagefuzz.recorder import VllmWorker
from vllm.sampling_params import RequestOutputKind

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "max_position_embeddings": 2048,
}
PROMPT, TURN_STEPS, ROUNDS = 256, 16, 16
# Whether it records in each turn of a round. The order cancels the contexts' growth.
TURNS = (False, True, True, False)
# The prefills fall in the first rounds. The host starts a turn ahead of the device.
UNTIMED_ROUNDS, UNTIMED_STEPS = 2, 3
STEPS = (UNTIMED_ROUNDS + ROUNDS) * len(TURNS) * TURN_STEPS


class Switching(VllmWorker):
    starts = None

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        state = self.model_runner.model_state
        watched = vars(state).pop("prepare_attn")
        self.hooks = {False: (state.prepare_attn, None), True: (watched, self._recording)}
        return times

    def execute_model(self, *arguments, **named):
        if self.starts is not None:
            records = TURNS[len(self.starts) // TURN_STEPS % len(TURNS)]
            self.model_runner.model_state.prepare_attn, self._recording = self.hooks[records]
            self.starts.append(time.perf_counter())
        return super().execute_model(*arguments, **named)

    def take_starts(self) -> list[float] | None:
        starts, self.starts = self.starts, []
        return starts

    def save(self) -> bool:
        """Returns whether the recorder was still on."""
        _, recording = self.hooks[True]
        recording.finish()
        return recording._is_on


def start(flags: list[str]) -> LLMEngine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA))
        given = parsed([*flags, "--worker-cls", "throughput.Switching"])
        given.model, given.load_format, given.skip_tokenizer_init = folder, "dummy", True
        given.kv_cache_memory_bytes, given.gpu_memory_utilization = 3 * 2**32, 0.01
        # As in a server, the scheduler and the worker have a process to themselves.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        return LLMEngine.from_engine_args(EngineArgs.from_cli_args(given))


def step_starts(engine: LLMEngine, requests: int, answer: int) -> list[float]:
    engine.collective_rpc("take_starts")
    sampling = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False)
    sampling.output_kind = RequestOutputKind.DELTA
    for number, tokens in enumerate(np.random.randint(1000, size=(requests, PROMPT)).tolist()):
        engine.add_request(str(number), {"prompt_token_ids": tokens}, sampling)
    while engine.has_unfinished_requests():
        engine.step()
    return engine.collective_rpc("take_starts")[0]


def line(requests: int, starts: list[float]) -> str:
    steps = np.diff(starts[: STEPS + 1]).reshape(-1, len(TURNS), TURN_STEPS)
    turns = steps[UNTIMED_ROUNDS:, :, UNTIMED_STEPS:].mean(2)
    without, with_it = (turns[:, np.equal(TURNS, records)].mean(1) for records in (False, True))
    costs = 1 - without / with_it
    rates = (f"{requests / each.mean():.1f}" for each in (without, with_it))
    error = costs.std(ddof=1) / ROUNDS**0.5
    return f"{requests:8}  {'  '.join(rates)}  {costs.mean():.2%} ± {error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recordings")
    given, flags = parser.parse_known_args()
    os.environ["PAGEFUZZ_RECORD"] = given.recordings
    engine = start(flags)
    step_starts(engine, 64, 2 * TURN_STEPS)
    print("requests  tokens/s without and with it  cost, and its standard error", flush=True)
    for requests in (1, 64):
        print(line(requests, step_starts(engine, requests, STEPS + 2)), flush=True)
    if engine.collective_rpc("save") != [True]:
        raise SystemExit("the recorder turned itself off, so these figures say nothing")


if __name__ == "__main__":
    main()
