"""Why a launch failed. Of a worker in another process, upstream says only that it has gone."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_omni.diffusion.distributed.parallel_state import model_parallel_is_initialized

from omni_rollout.base.errors import EngineError, InputError, RolloutError


@dataclass(frozen=True)
class LaunchFailures:
    folder: str

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """On a worker."""
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, RolloutError) else repr(error)
            Path(self.folder, str(os.getpid())).write_text(cause, errors="backslashreplace")
            raise

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """On the server. The earliest failure is the cause of the others."""
        try:
            yield
        except Exception as error:
            reports = [file for file in Path(self.folder).iterdir() if file.name != str(os.getpid())]
            if not reports:
                raise
            earliest = min(reports, key=lambda file: file.stat().st_mtime_ns)
            raise EngineError(f"a worker failed: {earliest.read_text()}") from error


def refuse_a_second_engine() -> None:
    """A lone worker runs in the server's process, and upstream keeps its state in globals."""
    if model_parallel_is_initialized():
        raise InputError(
            "this process already runs a diffusion engine, and can hold only one. "
            "Shut that one down first, or give each its own process, as RolloutPool and Ray actors do"
        )
