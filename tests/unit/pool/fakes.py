"""Replicas in memory, for the tests of retry logic and of the HTTP service. A sample is its seed and its weights."""

import asyncio
import contextlib
import hashlib
import inspect
import time

import torch

from omni_rollout import (
    DiffusionOutput,
    GroupOutput,
    InputError,
    RolloutPool,
    RolloutServer,
    UnavailableError,
    WeightSyncError,
)
from omni_rollout.api.failure import ReplicaLost
from omni_rollout.base.errors import UpdateRefused
from omni_rollout.weights.address import SyncLink, machine_id
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.transports.bucket_protocol import receive_buckets

QUICK = {"backoff": 0.001, "max_backoff": 0.01, "health_interval": 0.01}
STEP_SECONDS = 0.005
UNWRITABLE = -13
"""A weight of this value fails its update midway."""


class FakeServer:
    def __init__(self, cluster, rank):
        self.cluster, self.rank, self.handle = cluster, rank, self
        self.weights, self.adapter, self.version = dict(cluster.checkpoint), {}, 0
        self.running, self.interrupted, self.tasks, self.told = set(), set(), set(), []
        self.closed = self.frozen = self.killed = self.is_half_written = self.restoring = False
        self.fault, self.global_steps, self.asleep = None, None, set()

    def call(self, method, *args, **kwargs):
        inspect.signature(getattr(RolloutServer, method)).bind(self, *args, **kwargs)
        task = asyncio.ensure_future(self._answer(method, args, kwargs))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def kill(self):
        self.killed = True
        for task in self.tasks:
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _answer(self, method, args, kwargs):
        if self.killed:
            raise ReplicaLost("the process has gone")
        self.told.append(method)
        await self.cluster.before(self, method, kwargs)
        result = await getattr(self, method)(*args, **kwargs)
        if self.frozen:
            await asyncio.Event().wait()
        return result

    async def generate(self, prompt_ids, sampling_params, request_id, resume_from=None, **_):
        return (await self._run(prompt_ids, sampling_params, request_id, 1, resume_from))[0]

    async def generate_group(self, prompt_ids, sampling_params, request_id, n, branch_points, **_):
        samples = await self._run(prompt_ids, sampling_params, request_id, n, None, bool(branch_points))
        return GroupOutput.gather(request_id, samples)

    async def _run(self, prompt_ids, settings, request_id, n, partial, tree=False):
        while self.restoring:
            await asyncio.sleep(0.001)
        if self.is_half_written:
            raise UnavailableError("the server will not generate until a good weight update")
        if self.asleep and not self.closed:
            raise UnavailableError("the server is asleep")
        if not prompt_ids:
            raise InputError("is empty", "prompt_ids")
        seeds = [settings["seed"] + (0 if tree else index) for index in range(n)]
        self.cluster.asked.append((self.rank, prompt_ids[0], seeds))
        versions, steps = list(partial or ()), settings.get("steps", 1)
        self.running.add(request_id)
        try:
            while len(versions) < steps and not self.closed and request_id not in self.interrupted:
                await asyncio.sleep(STEP_SECONDS)
                versions.append(self.version)
                self.cluster.steps_taken += 1
        finally:
            self.running.discard(request_id)
        samples = [self._sample(settings | {"seed": seed}, request_id, versions, steps) for seed in seeds]
        return self.cluster.after(self, samples)

    def _sample(self, settings, request_id, versions, steps):
        fields = {"policy_version": self.version, "versions": versions, "truncated": settings.get("truncate_prompt")}
        sample = DiffusionOutput(torch.empty(0), extra_fields=fields, request_id=request_id, settings=settings)
        if len(versions) < steps:
            sample.stop_reason, sample.partial = "aborted", versions or None
            return sample
        fields.update(weights=self.weights | self.adapter, first_policy_version=versions[0], rank=self.rank)
        sample.diffusion_output = torch.full((3, 2, 2), settings["seed"] % 256, dtype=torch.uint8)
        sample.log_probs = torch.zeros(1) if settings.get("logprobs") else None
        return sample

    async def tokenize(self, prompt, negative_prompt, image_data, audio_data, video_data):
        return {"prompt_ids": list(prompt.encode())}

    async def describe_weights(self):
        return HeldWeights(architecture="Fake", dtype="float32", device_type="cpu", components=[], checksums={})

    async def get_sync_link(self, update_id=None):
        return SyncLink("fake", self.rank, update_id, timeout=20, machine=machine_id())

    async def receive_update(self, offer, version):
        link, tensors = await self.get_sync_link(offer.update_id), {}

        def take(bucket):
            tensors.update({name: tensor.item() for name, tensor in bucket.items()})

        await asyncio.to_thread(receive_buckets, link.path(0), link.timeout, torch.device("cpu"), take, True)
        if unknown := tensors.keys() - self.weights.keys():
            raise UpdateRefused(f"the model has no tensor {unknown}")
        if offer.manifest.adapter is not None:
            self.adapter = {}
        for name, value in tensors.items():
            if value == UNWRITABLE:
                self.is_half_written = True
                raise WeightSyncError(f"{name} could not be written")
            (self.weights if offer.manifest.adapter is None else self.adapter)[name] = value
        return self._report(version)

    async def set_restoring(self, restoring):
        self.restoring = restoring

    async def remove_lora(self, version):
        self.adapter = {}
        return self._report(version)

    def _report(self, version):
        self.version, self.asleep, self.is_half_written = version, self.asleep - {"weights"}, False
        fingerprint = hashlib.sha256(repr((self.weights, self.adapter)).encode()).hexdigest()
        return {"missing": 0, "fingerprint": fingerprint, "policy_version": version}

    async def abort_request(self, request_id, reset_prefix_cache):
        self.interrupted.add(request_id)

    async def cancel(self):
        self.closed = True
        while self.running:
            await asyncio.sleep(0.001)

    async def resume(self):
        self.closed = False

    async def sleep(self):
        self.asleep = {"weights", "kv_cache"}

    async def wake_up(self, tags):
        self.asleep -= set(tags)

    async def check_health(self):
        if self.fault is not None:
            raise UnavailableError(self.fault)

    async def launch_server(self, api_key=None):
        self.api_key = api_key

    async def shutdown(self):
        pass

    reset_prefix_cache = shutdown

    async def set_global_steps(self, global_steps):
        self.global_steps = global_steps

    async def get_status(self):
        fault = self.fault or ("an update failed" if self.is_half_written else None)
        return {"dead": self.fault is not None, "fault": fault, "state": "failed" if fault else "serving"}

    async def get_stats(self):
        return {"prompt_cache_hits": 3, "forward_passes": 2, "forward_rows": 8, "largest_batch": 5 + self.rank}


class FakeCluster:
    """A test replaces `before` to act ahead of any call, and `after` to change a reply."""

    launch_timeout = 5

    def __init__(self):
        self.checkpoint = {"a": 0.0, "b": 0.0}
        self.servers, self.asked, self.steps_taken = [], [], 0

    async def before(self, server, method, arguments):
        pass

    def after(self, server, samples):
        return samples

    def connect(self):
        pass

    disconnect = connect

    async def place(self, rank, beside_the_caller):
        self.servers.append(FakeServer(self, rank))
        return self.servers[-1]


@contextlib.contextmanager
def fake_pool(replicas=2, config=None, **options):
    cluster = FakeCluster()
    with RolloutPool(config, {"path": "a/model"}, replicas, _cluster=cluster, **QUICK | options) as pool:
        yield pool, cluster


def request(prompt=1, n=None, **settings):
    return {"prompt_ids": [prompt], "sampling_params": settings} | ({} if n is None else {"n": n})


def weights(**values):
    return {name: torch.tensor(float(value)) for name, value in values.items()}


def seeds(samples):
    return [sample and sample.settings["seed"] for sample in samples]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
