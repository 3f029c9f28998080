"""Removing an engine's queues and semaphores from /dev/shm when its process is killed.

Python's own resource tracker would, but Ray kills it together with the actor.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")
# In the background of a session of its own, it is nobody's child. A line from the pipe dismisses it.
ON_DEATH = 'exec 3<&0; (read -r _ <&3 || rm -f -- "$@") &'


class Janitor:
    def __init__(self) -> None:
        self._pipe: int | None = None
        self._paths: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """It answers for what this process and its children open in the block."""
        before = _mapped_inodes()
        yield
        opened = _mapped_inodes() - before
        # A semaphore's maker maps it under a name that it then replaces, so only the inode finds it.
        with os.scandir(SHARED_MEMORY) as entries:
            paths = [x.path for x in entries if x.name.startswith(("psm_", "sem.mp-")) and x.inode() in opened]
        if paths:
            self._paths, (reading, self._pipe) = paths, os.pipe()
            command, nowhere = ["sh", "-c", ON_DEATH, "janitor", *paths], subprocess.DEVNULL
            subprocess.run(command, stdin=reading, stdout=nowhere, stderr=nowhere, start_new_session=True, check=True)
            os.close(reading)

    def dismiss(self) -> None:
        """It stays for what outlives the engine, such as the lock of a library's progress bars."""
        if self._pipe is not None and not any(map(os.path.exists, self._paths)):
            with contextlib.suppress(BrokenPipeError), os.fdopen(self._pipe, "wb") as pipe:
                pipe.write(b"\n")
            self._pipe = None


def _mapped_inodes() -> set[int]:
    inodes: set[int] = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            inodes.update(map(int, re.findall(rb" (\d+) +/dev/shm/", Path(f"/proc/{process.pid}/maps").read_bytes())))
    return inodes
