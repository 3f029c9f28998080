"""What one training step computes on many replicas. Only the models are left out: this counts, and times nothing."""

import asyncio
import importlib.util
import itertools
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from omni_rollout.api.config import ServerConfig
from omni_rollout.api.request import Request
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.engine import DiffusionEngine
from omni_rollout.diffusion.job_channel import MOST_CARRIERS, Results
from omni_rollout.diffusion.launching.launch import MAX_BATCH_TOKENS
from omni_rollout.diffusion.loop.denoiser import Denoiser
from omni_rollout.diffusion.loop.worker_loop import WorkerLoop
from omni_rollout.files.recipes import load_recipe
from omni_rollout.pipelines.family import MAIN, with_mask
from omni_rollout.pipelines.registry import open_family
from omni_rollout.pipelines.requests import tokenize_prompts
from omni_rollout.server.supervisor import Supervisor
from omni_rollout.verl.placement import StepShape

PROMPTS, SAMPLES, LENGTHS = 32, 16, 22
REPLICAS = (4, 8, 32, 64)
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "exact_batch=16": {"exact_batch": 16},
    "share_start": {"sampling": {"share_start": True}},
}
MAX_NUM_SEQS = 8
"""As in verl-omni's script."""


def measure(model: str, repeats: int, replica_counts: Sequence[int] = REPLICAS) -> dict[str, Any]:
    if importlib.util.find_spec("verl") is None:
        raise InputError("the cluster suite runs verl's load balancer; install verl", "suite")
    family, rows = open_family(model), []
    prompts = [tokenize_prompts(family, f'Sign {i:02} reads "{"A" * (2 + i % LENGTHS)}"', " ") for i in range(PROMPTS)]
    requests = [
        prompt | {"sampling_params": {"seed": seed, "global_steps": 1, "logprobs": True, "output_type": "latent"}}
        for seed, prompt in enumerate(prompt for prompt in prompts for _ in range(SAMPLES))
    ]
    for mode, options in MODES.items():
        options = options | {"max_batch_tokens": MAX_BATCH_TOKENS}
        rollout = load_recipe("qwen_image_flow_grpo")["rollout"] | {"max_num_seqs": MAX_NUM_SEQS, "dtype": "float32"}
        config = ServerConfig.read(rollout | {"engine_kwargs": {"omni_rollout": options}}, {"path": model})
        alone = _rows(asyncio.run(_counted(config, [requests]))[0])
        for replicas, keeps_groups in itertools.product(replica_counts, (True, False)):
            shape = StepShape(PROMPTS, SAMPLES, options.get("exact_batch", 1)) if keeps_groups else None
            each = asyncio.run(_counted(config, _dealt(requests, replicas, shape)))
            total = sum(each, Counter[str]())
            rows.append(
                {
                    "mode": mode,
                    "replicas": replicas,
                    "balancer": "ours" if keeps_groups else "verl's",
                    "rows a sample": _rows(total) / len(requests),
                    "over one replica's": _rows(total) / alone,
                    "rows a pass": total["forward_rows"] / total["forward_passes"],
                    "filler rows": total["filler_rows"],
                    "encodes": total["encoder_calls"],
                    "busiest over even": max(map(_rows, each)) * replicas / _rows(total),
                    "busiest's rows": max(map(_rows, each)),
                }
            )
    note = (
        f"One step of the Qwen-Image recipe: {PROMPTS} prompts of {LENGTHS} lengths, {SAMPLES} samples of each, and "
        f"max_num_seqs={MAX_NUM_SEQS}. Rows include filler. Encodes include each replica's negative prompt."
    )
    return {"rows": rows, "notes": [note]}


def _rows(counts: Counter[str]) -> int:
    return counts["forward_rows"] + counts["filler_rows"]


def _dealt(requests: Sequence[dict[str, Any]], replicas: int, shape: StepShape | None) -> list[list[dict[str, Any]]]:
    """Each replica's requests, in the order of their arrival."""
    from omni_rollout.verl.balancer import GroupBalancer, VerlsBalancer, group_id

    servers = dict.fromkeys(map(str, range(replicas)))
    balancer = GroupBalancer(servers, shape) if shape else VerlsBalancer(servers)
    shares = defaultdict(list)
    for request in _as_agent_workers_send(requests, replicas):
        request_id = (shape and group_id(request, {})) or uuid.uuid4().hex
        shares[balancer.acquire_server(request_id)[0]].append(request)
    return list(shares.values())


def _as_agent_workers_send(requests: Sequence[dict[str, Any]], workers: int) -> Iterator[dict[str, Any]]:
    """verl-omni's scripts have one for each replica. Each gets a slice of the step, and they all send at once."""
    size = math.ceil(len(requests) / workers)
    return (request for turn in range(size) for request in requests[turn::size])


async def _counted(config: ServerConfig, shares: Sequence[Sequence[dict[str, Any]]]) -> list[Counter[str]]:
    """The engine's counters for each share, behind the real gate. One replica takes them in turn."""
    supervisor, counts = Supervisor(), []
    await supervisor.launch(config, _EngineWithoutModels)

    async def sample(arguments: dict[str, Any]) -> None:
        with supervisor.gate.register(uuid.uuid4().hex) as call:
            job = await supervisor.prepare(call, lambda: supervisor.engine.prepare(Request.of(arguments)))
            await supervisor.run(call, job)  # type: ignore[arg-type]

    try:
        for share in shares:
            await supervisor.drop_caches()
            before = Counter(await supervisor.read_counters())
            await asyncio.gather(*map(sample, share))
            counts.append(Counter(await supervisor.read_counters()) - before)
    finally:
        await supervisor.stop()
    return counts


class _EngineWithoutModels(DiffusionEngine):
    """The real denoising loop, in this process. Rows have their real lengths, and each latent is one number."""

    async def start(self) -> None:
        family: Any = self.family
        family.latent_shape = lambda settings: (1, 1)
        family.predict = lambda transformer, latents, *_: torch.ones_like(latents)
        family.encode_batch = lambda prompts, settings: [
            with_mask(torch.zeros(len(prompt.ids[MAIN]) - family.template_length, 1)) for prompt in prompts
        ]
        family.parts["transformer"], rows = None, self.config.options.exact_batch
        exact: Any = SimpleNamespace(rows=rows, predict=family.predict, release=lambda: None)
        self._denoiser = Denoiser(family, self.config.options, MAX_BATCH_TOKENS, exact=exact if rows else None)
        self._workshop = WorkerLoop(self._denoiser, str)

    async def _send(self, payload: Any) -> Results:
        """Each carrier takes one step."""
        self._workshop.take(payload)
        self._workshop.step()
        return next(iter(self._workshop.send_off(MOST_CARRIERS)))

    async def drop_caches(self) -> None:
        self._denoiser.drop_caches()

    async def stats(self) -> dict[str, float]:
        return self._denoiser.stats()

    async def rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Only the watchdog calls it, and there is no worker to ask."""
        return []

    async def check_health(self) -> None:
        """There is no process to die."""
