"""What the actor adds to bare `AsyncLLM`. Both drive one engine, in turns."""

import asyncio
import statistics
import time
import uuid
from pathlib import Path
from typing import Any

import ray
import torch

from omni_rollout.base.errors import EngineError
from omni_rollout.server.actor import RolloutServer

CONCURRENCIES = (1, 16)
NEW_TOKENS = 128
SETTINGS = {"temperature": 0.7, "max_tokens": NEW_TOKENS, "ignore_eos": True}


class ServerWithBareEngine(RolloutServer):
    async def time_bare(self, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
        """Timed in here, so that it pays for no call through Ray."""
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        llm = self._token_engine("the benchmark").llm
        # vLLM's cheapest way to the same tokens and log-probs.
        lean = {"logprobs": 0, "flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}

        async def one(seed: int, prompt: list[int]) -> list[int]:
            parameters = SamplingParams(**SETTINGS, **lean, seed=seed)
            outputs = [output async for output in llm.generate(tokens_input(prompt), parameters, uuid.uuid4().hex)]
            return list(outputs[-1].outputs[0].token_ids)

        start = time.perf_counter()
        written = await asyncio.gather(*(one(seed, prompt) for seed, prompt in enumerate(prompts)))
        return time.perf_counter() - start, written


def measure(model: str | Path, repeats: int) -> dict[str, Any]:
    """One row for each concurrency. `overhead_percent` is the median over pairs of neighbouring runs."""
    config = {"dtype": "float32", "max_model_len": 1024, "engine_kwargs": {"vllm_omni": {"output_mode": "ar"}}}
    gpus = int(torch.accelerator.is_available())
    server = ray.remote(num_gpus=gpus)(ServerWithBareEngine).remote(config, {"path": str(model)})
    ray.get(server.launch_server.remote())
    rows = [_row(server, concurrency, repeats) for concurrency in CONCURRENCIES]
    ray.get(server.shutdown.remote())
    return {"model": str(model), "rows": rows}


def _row(server: Any, concurrency: int, repeats: int) -> dict[str, Any]:
    texts = [f"Write story number {number} about a lighthouse." for number in range(concurrency)]
    prompts = [ray.get(server.tokenize.remote(text))["prompt_ids"] for text in texts]
    runs = {"bare": lambda: ray.get(server.time_bare.remote(prompts)), "actor": lambda: _time_actor(server, prompts)}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    # The first pair warms up. The order alternates, so that neither side always follows the other.
    for repeat in range(repeats + 1):
        for name in sorted(runs, reverse=repeat % 2 == 0):
            ray.get(server.reset_prefix_cache.remote())
            taken, written = runs[name]()
            if {len(tokens) for tokens in written} != {NEW_TOKENS}:
                raise EngineError(f"the {name} run did not write {NEW_TOKENS} tokens for each request")
            seconds[name] += [taken] if repeat else []
    overheads = [100 * (actor / bare - 1) for bare, actor in zip(seconds["bare"], seconds["actor"], strict=True)]
    rates = {name: concurrency * NEW_TOKENS / statistics.median(taken) for name, taken in seconds.items()}
    return {
        "concurrency": concurrency,
        "new_tokens": NEW_TOKENS,
        **{f"{name}_tokens_per_second": round(rate, 1) for name, rate in rates.items()},
        "overhead_percent": round(statistics.median(overheads), 2),
        "least_overhead_percent": round(min(overheads), 2),
        "most_overhead_percent": round(max(overheads), 2),
    }


def _time_actor(server: Any, prompts: list[list[int]]) -> tuple[float, list[list[int]]]:
    start = time.perf_counter()
    calls = [
        server.generate.remote(prompt, {**SETTINGS, "logprobs": True, "seed": seed}, uuid.uuid4().hex)
        for seed, prompt in enumerate(prompts)
    ]
    outputs = ray.get(calls)
    return time.perf_counter() - start, [output.token_ids for output in outputs]
