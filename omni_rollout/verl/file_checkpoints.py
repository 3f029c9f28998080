"""For rehearsing a trainer whose replicas have GPUs of their own: each of verl's own ways to reach them needs one."""

import asyncio
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

POLL_SECONDS, MOST_SECONDS = 0.1, 900


@CheckpointEngineRegistry.register("file")
class FileCheckpointEngine(CheckpointEngine):
    """The trainer's first rank writes one file, which every replica's worker reads."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._path, self._writes = Path(), False

    def prepare(self) -> dict[str, Any]:
        return {"path": str(Path(tempfile.gettempdir(), f"omni-rollout-weights-{uuid.uuid4().hex}"))}

    @classmethod
    def build_topology(cls, trainers: int, replicas: int, metadata: list[dict[str, Any]]) -> tuple[dict, dict]:
        path = metadata[0]["path"]
        return (
            {"path": [path] * trainers, "writes": [rank == 0 for rank in range(trainers)]},
            {"path": [path] * replicas, "writes": [False] * replicas},
        )

    def init_process_group(self, path: str, writes: bool) -> None:
        self._path, self._writes = Path(path), writes

    def finalize(self) -> None:
        self._path.unlink(missing_ok=True)

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        # Every rank takes part in gathering them.
        gathered = {name: tensor.detach().contiguous().clone() for name, tensor in weights}
        if self._writes:
            save_file(gathered, partial := self._path.with_suffix(".partial"))
            partial.rename(self._path)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        async with asyncio.timeout(MOST_SECONDS):
            while not self._path.exists():
                await asyncio.sleep(POLL_SECONDS)
        for named in load_file(self._path).items():
            yield named
