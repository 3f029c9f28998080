"""A weight update against one plain copy of the same bytes, and the memory that it takes."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor

from omni_rollout.base.devices import default_device, wait_for
from omni_rollout.bench.contenders import launch_ours
from omni_rollout.bench.meter import PeakMemory
from omni_rollout.bench.work import Work
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.size import Size
from omni_rollout.weights.checksums import checked_checksums
from omni_rollout.weights.sending import TransportChoice, send_update
from omni_rollout.weights.sources import open_source

BUCKET_BYTES = 2**25
SIZES = [Size(layers, heads=8, head_width=128) for layers in (4, 16)]
TRANSPORTS: dict[str, TransportChoice] = {"shared memory": "auto", "broadcast": "broadcast"}


def measure(work: Work, repeats: int, model: str | None) -> dict[str, Any]:
    rows = _rows(work, repeats) if model else []
    if not model:
        for size in SIZES:
            with tempfile.TemporaryDirectory(prefix="omni-rollout-bench-") as scratch:
                rows += _rows(replace(work, model=str(build_tiny_model("qwen-image", Path(scratch), size))), repeats)
    note = f"Buckets of {BUCKET_BYTES >> 20} MiB. Shared memory counts in the sender's peak and in the worker's."
    return {"dtype": work.dtype, "rows": rows, "notes": [note]}


def _rows(work: Work, repeats: int) -> list[dict[str, Any]]:
    actor, device, dtype = launch_ours(work), default_device(), getattr(torch, work.dtype)
    weights = {name: x.to(device, dtype, copy=True) for name, x in open_checkpoint(work.model).tensors("transformer")}
    targets = {name: tensor.clone() for name, tensor in weights.items()}

    def copy() -> None:
        for name, tensor in weights.items():
            targets[name].copy_(tensor)
        wait_for(device)

    def worker(method: str) -> Any:
        return ray.get(actor.collective_rpc.remote(method))[0]

    rows, sender = [], PeakMemory()
    for name, transport in TRANSPORTS.items():
        sender.reset_peak_memory()
        worker("reset_peak_memory")
        before = sender.peak_memory(), worker("peak_memory")
        rounds = [(_seconds(_push, actor, weights, transport), _seconds(copy)) for _ in range(repeats + 1)][1:]
        rows.append(
            {
                "transport": name,
                "MiB": sum(tensor.nbytes for tensor in weights.values()) >> 20,
                "sync_s": statistics.median(sync for sync, _ in rounds),
                "copy_s": statistics.median(plain for _, plain in rounds),
                "copies": statistics.median(sync / plain for sync, plain in rounds),
                "checking_s": statistics.median(_seconds(checked_checksums, weights.items(), dtype) for _ in rounds),
                "sender_buckets": (sender.peak_memory() - before[0]) / BUCKET_BYTES,
                "worker_buckets": (worker("peak_memory") - before[1]) / BUCKET_BYTES,
            }
        )
    ray.get(actor.shutdown.remote())
    ray.kill(actor)
    return rows


def _push(actor: Any, weights: dict[str, Tensor], transport: TransportChoice) -> None:
    with open_source(weights, None, "transformer", lambda: ray.get(actor.describe_weights.remote())) as source:
        links = [ray.get(actor.get_sync_link.remote())]
        [call] = send_update(
            source, links, lambda _, x: actor.receive_update.remote(x).future(), transport, BUCKET_BYTES
        )
        call.result()


def _seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started
