"""Trainers' processes that push weights, for a test to kill or suspend."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import ray
import torch

from omni_rollout import RolloutError, push_weights
from omni_rollout.base.local_ray import guarded_environment
from omni_rollout.weights.address import unique_job_id
from omni_rollout.weights.transports import shared_memory

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def leftovers():
    return {
        # Any process in the other lane may hold a semaphore, as for a progress bar.
        *(path for path in Path("/dev/shm").iterdir() if not path.name.startswith("sem.")),
        *Path("/tmp").glob(f"rl-colocate-zmq-{unique_job_id()}-*"),
    }


@contextlib.contextmanager
def ready_sender(server, weights, version=None, bucket=None, signal_number=signal.SIGKILL):
    """Yields its process, and a function that lets it begin. It signals itself before it fills that `bucket`."""
    ours, theirs = PROCESSES.Pipe()
    address, handle = ray.get_runtime_context().gcs_address, ray.cloudpickle.dumps(server)
    process = PROCESSES.Process(target=_send, args=(theirs, address, handle, weights, version, bucket, signal_number))
    with guarded_environment():
        process.start()
    theirs.close()
    try:
        ours.recv()
        yield psutil.Process(process.pid), lambda: ours.send("go")
        process.join(300)
        assert process.exitcode in (0, -signal.SIGKILL), f"the sender ended with {process.exitcode}"
    finally:
        process.kill()
        process.join()


def _send(pipe, address, handle, weights, version, bucket, signal_number):
    ray.init(address, log_to_driver=False, logging_level="ERROR")
    server, fill, filled = ray.cloudpickle.loads(handle), shared_memory.fill, []

    def fill_or_signal(*arguments):
        if len(filled) == bucket:
            os.kill(os.getpid(), signal_number)
        filled.append(fill(*arguments))

    shared_memory.fill = fill_or_signal
    pipe.send("ready")
    pipe.recv()
    # Its replica may be killed meanwhile.
    with contextlib.suppress(RolloutError, ray.exceptions.RayActorError):
        push_weights(server, weights, version=version, bucket_bytes=2**18)


def send_as_verl(server, tensors_of_each_rank):
    """Through verl's own sender, which each of the trainer's ranks has. Gives the report."""
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    def send(rank, tensors):
        sender = BucketedWeightSender(f"ipc://{link.path(rank)}", bucket_size_mb=1, use_shm=True)
        asyncio.run(sender.async_send_weights(iter(tensors.items())))

    link = server.get_sync_link()
    received = server.handle.collective_rpc.remote("update_weights_from_ipc", kwargs={"use_shm": True})
    # verl takes any machine for a CUDA one.
    with (
        mock.patch.multiple(torch.cuda, synchronize=mock.DEFAULT, ipc_collect=mock.DEFAULT),
        ThreadPoolExecutor() as ranks,
    ):
        list(ranks.map(send, itertools.count(), tensors_of_each_rank))
    return ray.get(received)
