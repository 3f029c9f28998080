"""Ending an engine's processes, and removing their sockets and shared memory, however the server ends.

Upstream does so only after a launch that went well, and Ray kills Python's resource tracker together with the actor.
"""

import asyncio
import contextlib
import gc
import json
import multiprocessing
import multiprocessing.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import psutil

from omni_rollout.base.environment import changed_environment
from omni_rollout.server import janitor_process
from omni_rollout.server.janitor_process import kill, remove, start_time

SHARED_MEMORY = Path("/dev/shm")
PYTHONS_SEGMENTS = ("psm_", "sem.mp-")
ENGINE_PROCESSES = ("DiffusionWorker", "StageDiffusionProc", "EngineCore")
"""How upstream's names for them begin. The program may start others of its own meanwhile."""
LOOK_SECONDS = 1


class Janitor:
    def __init__(self) -> None:
        self._pipe: int | None = None
        self._processes: dict[int, str | None] = {}
        self._paths: set[str] = set()
        self._own_paths: set[str] = set()
        """What only this process has open may be a library's, such as the lock of its progress bars."""
        self._max_silence: float | None = None

    def make_folder(self, parent: str | None = None) -> str:
        self._paths.add(folder := tempfile.mkdtemp(prefix="omni-rollout-", dir=parent))
        self._send_orders()
        return folder

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """It answers for the engine that is launched in the block, even if the launch is cut short."""
        children, segments = set(multiprocessing.active_children()), _segments_of([os.getpid()])

        def look() -> None:
            for child in set(multiprocessing.active_children()) - children:
                if child.name.startswith(ENGINE_PROCESSES):
                    self._adopt(child.pid)
            self._paths |= _segments_of(self._processes)
            self._own_paths |= _segments_of([os.getpid()]) - segments
            self._send_orders()

        async def keep_looking() -> None:
            while True:
                await asyncio.sleep(LOOK_SECONDS)
                look()

        looking = asyncio.create_task(keep_looking())
        try:
            with changed_environment({"VLLM_RPC_BASE_PATH": self.make_folder()}):
                yield
        finally:
            looking.cancel()
            look()

    async def kill_this_process_if_silent(self, seconds: float) -> None:
        """Runs for ever. A process that is frozen cannot end itself."""
        self._max_silence = seconds
        while True:
            self._send_orders()
            await asyncio.sleep(min(LOOK_SECONDS, seconds / 4))

    def kill_processes(self) -> None:
        for pid, started in self._processes.items():
            kill(pid, started)

    def clean_up(self) -> None:
        self.kill_processes()
        for child in multiprocessing.active_children():
            if child.pid in self._processes:
                child.join()
        # Python then removes what it still knows of.
        gc.collect()
        for path in self._paths:
            _forget_semaphore(Path(path))
            remove(path)
        self._processes, self._paths, self._max_silence = {}, set(), None
        self._own_paths = set(filter(os.path.exists, self._own_paths))
        if self._pipe is not None:
            self._send_orders()
            if not self._own_paths:
                os.close(self._pipe)
                self._pipe = None

    def _adopt(self, pid: int | None) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                self._processes.setdefault(process.pid, start_time(process.pid))

    def _send_orders(self) -> None:
        orders = {
            "server": (os.getpid(), start_time(os.getpid())),
            "processes": list(self._processes.items()),
            "paths": sorted(self._paths | self._own_paths),
            "max_silence": self._max_silence,
        }
        line = json.dumps(orders).encode() + b"\n"
        if self._pipe is not None:
            try:
                os.write(self._pipe, line)
                return
            except BrokenPipeError:
                os.close(self._pipe)
        self._pipe = _start_janitor()
        os.write(self._pipe, line)


def _start_janitor() -> int:
    reading, writing = os.pipe()
    command, nowhere = [sys.executable, "-I", "-S", janitor_process.__file__], subprocess.DEVNULL
    subprocess.run(command, stdin=reading, stdout=nowhere, stderr=nowhere, start_new_session=True, check=True)
    os.close(reading)
    return writing


def _segments_of(pids: Iterable[int]) -> set[str]:
    """A semaphore's maker maps it under a name that it then replaces, so only the inode finds it."""
    inodes: set[int] = set()
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            inodes.update(map(int, re.findall(rb" (\d+) +/dev/shm/", Path(f"/proc/{pid}/maps").read_bytes())))
    with os.scandir(SHARED_MEMORY) as entries:
        return {entry.path for entry in entries if entry.name.startswith(PYTHONS_SEGMENTS) and entry.inode() in inodes}


def _forget_semaphore(path: Path) -> None:
    """Python would remove one of this process's again at the exit, and print a traceback."""
    for finalizer in list(multiprocessing.util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if finalizer._args == (path.name.replace("sem.", "/", 1),):
            finalizer()
