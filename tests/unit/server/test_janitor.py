"""What a server's process leaves, however it ends."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.e2e.pool.probes import has_ended
from tests.unit.pool.fakes import wait_until

PROGRAM = """
import asyncio, json, multiprocessing, os, sys, time
from omni_rollout.server.janitor import Janitor

def work(lock, started):
    started.send(None)
    time.sleep(600)

async def main():
    janitor, spawn = Janitor(), multiprocessing.get_context("spawn")
    async with janitor.watching():
        lock, (ours, theirs) = spawn.Lock(), spawn.Pipe()
        worker = spawn.Process(target=work, args=(lock, theirs), name="DiffusionWorker-0", daemon=True)
        worker.start()
        ours.recv()
        (users := spawn.Process(target=time.sleep, args=(600,), daemon=True)).start()
        paths = [f"/dev/shm/sem.{lock._semlock.name[1:]}", os.environ["VLLM_RPC_BASE_PATH"]]
    beating = asyncio.create_task(janitor.kill_this_process_if_silent(2))
    await asyncio.sleep(0)
    print(json.dumps([worker.pid, users.pid, paths]), flush=True)
    await asyncio.to_thread(input)
    beating.cancel()
    janitor.clean_up()
    await asyncio.to_thread(input)

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.parametrize("end", ["shutdown", signal.SIGKILL, signal.SIGSTOP])
def test_a_suspended_worker_and_its_files_go_and_the_programs_own_process_stays(tmp_path, end):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, program], text=True, **pipes) as server:
        *pids, paths = json.loads(server.stdout.readline())
        worker, users = map(psutil.Process, pids)
        try:
            worker.suspend()
            assert all(map(os.path.exists, paths))
            if end == "shutdown":
                print(file=server.stdin, flush=True)
            else:
                server.send_signal(end)
            wait_until(lambda: has_ended(worker) and not any(Path(path).exists() for path in paths))
            assert not has_ended(users)
        finally:
            users.kill()
        if end == "shutdown":
            assert server.communicate("\n") == ("", "")
        assert server.wait() == (0 if end == "shutdown" else -signal.SIGKILL)
