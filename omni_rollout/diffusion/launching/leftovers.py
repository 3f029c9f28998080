"""What the engine's shutdown leaves behind, above all when a worker has died."""

import gc
import multiprocessing.util
import os
from collections.abc import Iterable
from pathlib import Path

import psutil

PYTHONS_OWN = ("/dev/shm/psm_", "/dev/shm/sem.mp-")


def queue_segments(workers: Iterable[int]) -> set[Path]:
    """The shared memory and semaphores through which the engine talks to its worker processes."""
    mapped = (region.path for pid in workers if pid != os.getpid() for region in psutil.Process(pid).memory_maps())
    return {Path(path) for path in mapped if path.startswith(PYTHONS_OWN)}


def clear_leftovers(segments: Iterable[Path]) -> None:
    # The first reaps dead workers, and the second lets Python remove what it still knows of.
    multiprocessing.active_children()
    gc.collect()
    finalizers = list(multiprocessing.util._finalizer_registry.values())  # type: ignore[attr-defined]
    for segment in segments:
        # Python would remove a semaphore of this process again at the exit, and print a traceback for each.
        for finalizer in finalizers:
            if finalizer._args == (segment.name.replace("sem.", "/", 1),):
                finalizer()
        segment.unlink(missing_ok=True)
