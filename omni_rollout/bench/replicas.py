"""How throughput grows with replicas, and what the pool itself costs."""

import asyncio
import statistics
import time
from typing import Any

import omni_rollout
from omni_rollout.api.token_output import TokenOutput

SETTINGS = {"height": 256, "width": 256, "num_inference_steps": 10, "sde_window_size": 2, "logprobs": True}
PROMPTS, GROUP = 4, 4
SIMULATED_REPLICAS = 64
SIMULATED_SLOTS, SIMULATED_WAVES = 4, 4
SECONDS_A_SAMPLE = 2.0


class SimulatedServer:
    """It only waits. This module loads the pool lazily, so that dozens of these need not each import torch."""

    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        pass

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **_: Any
    ) -> TokenOutput:
        await asyncio.sleep(SECONDS_A_SAMPLE)
        fields = {"policy_version": 0}
        return TokenOutput(prompt_ids, extra_fields=fields, request_id=request_id, settings=sampling_params)

    async def remove_lora(self, version: int) -> dict[str, Any]:
        return {"missing": 0, "fingerprint": "simulated", "policy_version": version}

    async def get_status(self) -> dict[str, Any]:
        return {"dead": False}

    async def get_stats(self) -> dict[str, float]:
        return {}

    async def launch_server(self) -> None:
        pass

    reset_prefix_cache = shutdown = launch_server


def measure(model: str, repeats: int) -> dict[str, Any]:
    one, two = (_scaling(model, replicas, repeats) for replicas in (1, 2))
    rows = [row | {"speed-up": row["samples/s"] / one["samples/s"]} for row in (one, two)]
    note = (
        f"A simulated replica is a Ray actor that holds {SIMULATED_SLOTS} samples for {SECONDS_A_SAMPLE} s each. "
        "The pool's CPU time is all of the calling process's, Ray's share included."
    )
    return {"rows": [*rows, _own_cost(model, repeats)], "notes": [note]}


def _scaling(model: str, replicas: int, repeats: int) -> dict[str, Any]:
    config = {"dtype": "float32", "engine_kwargs": {"omni_rollout": {"threads": 1}}}
    with omni_rollout.RolloutPool(config, {"path": model}, replicas) as pool:
        prompts = [pool.tokenize(f"A shop sign with the number {index}") for index in range(PROMPTS)]
        requests = [prompt | {"sampling_params": SETTINGS, "n": GROUP} for prompt in prompts]
        return {"case": f"{replicas} single-threaded replica(s)", **_time(pool, requests, repeats)}


def _own_cost(model: str, repeats: int) -> dict[str, Any]:
    options: dict[str, Any] = {"cpus_per_replica": 0, "gpus_per_replica": 0, "samples_per_replica": SIMULATED_SLOTS}
    with omni_rollout.RolloutPool(
        {}, {"path": model}, SIMULATED_REPLICAS, server_class=SimulatedServer, **options
    ) as pool:
        requests = [{"prompt_ids": list(range(64))}] * (SIMULATED_REPLICAS * SIMULATED_SLOTS * SIMULATED_WAVES)
        row = _time(pool, requests, repeats)
    ideal = SIMULATED_REPLICAS * SIMULATED_SLOTS / SECONDS_A_SAMPLE
    return {"case": f"{SIMULATED_REPLICAS} simulated replicas", **row, "of the ideal": row["samples/s"] / ideal}


def _time(pool: "omni_rollout.RolloutPool", requests: list[dict[str, Any]], repeats: int) -> dict[str, float]:
    """Medians, after one round that is not counted."""
    rates, costs = [], []
    for _ in range(repeats + 1):
        pool.reset_prefix_cache()
        began, cpu_began = time.perf_counter(), time.process_time()
        samples = sum(map(len, pool.generate_groups(requests)))
        rates.append(samples / (time.perf_counter() - began))
        costs.append(1000 * (time.process_time() - cpu_began) / samples)
    return {"samples/s": statistics.median(rates[1:]), "pool CPU ms/sample": statistics.median(costs[1:])}
