"""The things to time, each behind the same three calls."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import psutil
import ray
import torch

from omni_rollout.bench.adapter import add_adapter
from omni_rollout.bench.meter import bytes_in
from omni_rollout.bench.work import NEGATIVE_PROMPT, Work
from omni_rollout.pipelines.registry import open_family
from omni_rollout.server.actor import MAX_CONCURRENCY, RolloutServer
from omni_rollout.weights.push import push_weights

TimedRun = Callable[[], tuple[float, int]]
"""Does the work once, and gives the seconds that it took and the bytes that it returned."""


@dataclass(frozen=True)
class Contender:
    name: str
    actor: Any
    run: TimedRun
    same_samples: bool = True
    in_worker: bool = False
    """Whether it computes in an engine's worker, and not in the actor itself."""

    @cached_property
    def process(self) -> psutil.Process:
        return psutil.Process(ray.get(self.actor.__ray_call__.remote(lambda _: os.getpid())))

    def ask(self, method: str) -> Any:
        if self.in_worker:
            return ray.get(self.actor.collective_rpc.remote(method))[0]
        return ray.get(getattr(self.actor, method).remote())


@contextlib.contextmanager
def awake(actor: Any) -> Iterator[None]:
    """One device may not hold two of the models. Sleep also empties our caches, so no run profits from the last."""
    ray.get(actor.wake_up.remote())
    yield
    ray.get(actor.sleep.remote())


@contextlib.contextmanager
def alone(contender: Contender, contenders: list[Contender]) -> Iterator[None]:
    """An idle engine polls a thousand times a second, which would slow whoever is being timed."""
    others = {other.process for other in contenders} - {contender.process}
    with contextlib.ExitStack() as stack:
        for process in others:
            process.suspend()
            stack.callback(process.resume)
        yield


def baseline(name: str, kind: type, *arguments: Any) -> Contender:
    actor = _actor(kind).remote()
    ray.get(actor.start.remote(*arguments))
    ray.get(actor.sleep.remote())
    return Contender(name, actor, lambda: ray.get(actor.run.remote()))


def launch_ours(work: Work, **options: Any) -> Any:
    kwargs = {
        "omni_rollout": {"pixel_dtype": "uint8", "threads": work.threads, "compile_on_cpu": True, **options},
        "vllm_omni": {"worker_extension_cls": "omni_rollout.bench.limit.BenchExtension"},
    }
    config = {"dtype": work.dtype, "enforce_eager": not work.compiles, "engine_kwargs": kwargs}
    actor = _actor(RolloutServer, max_concurrency=MAX_CONCURRENCY).remote(config, {"path": work.model})
    ray.get(actor.launch_server.remote())
    family = open_family(work.model)
    for part in filter(family.checkpoint.has, family.transformer_parts if work.lora else ()):
        add_adapter(module := family.checkpoint.load(part, dtype=getattr(torch, work.dtype)))
        push_weights(actor, module, component=part)
    return actor


class Ours:
    def __init__(self, work: Work, **options: Any) -> None:
        self.work, self.actor = work, launch_ours(work, **options)
        self.prompts = ray.get(
            [self.actor.tokenize.remote(text, NEGATIVE_PROMPT, work.images) for text in work.prompts]
        )
        ray.get(self.actor.sleep.remote())

    def contender(self, name: str, run: TimedRun, same_samples: bool = True) -> Contender:
        return Contender(name, self.actor, run, same_samples, in_worker=True)

    def requests(self, **changes: Any) -> list[dict[str, Any]]:
        """One for each prompt."""
        sampling = self.work.settings.model_dump() | changes
        return [prompt | {"sampling_params": sampling, "request_id": uuid.uuid4().hex} for prompt in self.prompts]

    def submit_separately(self, n: int | None = None, **changes: Any) -> list[Any]:
        groups = zip(*(self.requests(**changes, seed=seed) for seed in range(n or self.work.n)), strict=True)
        return [self.actor.generate.remote(**request) for group in groups for request in group]

    def separately(self, n: int | None = None, **changes: Any) -> tuple[float, int]:
        return _timed(lambda: self.submit_separately(n, **changes))

    def in_groups(self, **changes: Any) -> tuple[float, int]:
        requests = self.requests(seed=0, **changes)
        return _timed(lambda: [self.actor.generate_group.remote(**request, n=self.work.n) for request in requests])

    def forward_passes_alone(self) -> Contender:
        sizes = sorted({min(2**power, self.work.n) for power in range(self.work.n.bit_length() + 1)})
        with awake(self.actor):
            best = min(sizes, key=lambda size: min(self._forward_passes(1, size) for _ in range(2)))
        steps = self.work.settings.num_inference_steps
        return self.contender(f"forward passes alone, batch {best}", lambda: (self._forward_passes(steps, best), 0))

    def _forward_passes(self, steps: int, batch_size: int) -> float:
        arguments = self.requests(), self.work.n, steps, batch_size
        return ray.get(self.actor.collective_rpc.remote("time_forward_passes", args=arguments))[0]


def _actor(kind: type, **options: Any) -> Any:
    # Fractions put every contender on one GPU.
    return ray.remote(kind).options(num_cpus=0, num_gpus=0.2 if ray.cluster_resources().get("GPU") else 0, **options)


def _timed(submit: Callable[[], list[Any]]) -> tuple[float, int]:
    started = time.perf_counter()
    outputs = ray.get(submit())
    return time.perf_counter() - started, bytes_in(outputs)
