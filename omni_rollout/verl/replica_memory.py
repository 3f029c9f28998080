"""The host memory of a rehearsal's replicas, measured from outside so that any engine's can be."""

import contextlib
import re
import threading
from collections.abc import Iterator

import psutil

REPLICA = re.compile(r"ray::\w*Server\b")
"""Ray names an actor's process after its class."""
INTERVAL_SECONDS = 1.0


class ReplicaMemory:
    def __init__(self) -> None:
        self.peak = 0

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def watch() -> None:
            while not is_over.wait(INTERVAL_SECONDS):
                self.peak = max(self.peak, _resident_bytes())

        is_over = threading.Event()
        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


def _resident_bytes() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        # Any of them may end meanwhile.
        with contextlib.suppress(psutil.NoSuchProcess):
            if REPLICA.match(" ".join(process.cmdline())):
                total += sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return total
