"""Looking at a pool's replicas from outside, and comparing its samples."""

import itertools
import os

import psutil
import ray
import torch

from tests.e2e.support import wait_until


def inside(server, function):
    return ray.get(server.__ray_call__.remote(function))


def status(server):
    return ray.get(server.get_status.remote())


def worker_of(server):
    return psutil.Process(ray.get(server.collective_rpc.remote("ping"))[0])


def process_of(server):
    return psutil.Process(inside(server, lambda _: os.getpid()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_same(groups, reference, version):
    assert list(map(len, groups)) == list(map(len, reference))
    for sample, expected in zip(itertools.chain(*groups), itertools.chain(*reference), strict=True):
        assert (sample.stop_reason, sample.settings["seed"]) == ("completed", expected.settings["seed"])
        assert sample.extra_fields["first_policy_version"] == sample.policy_version == version
        assert (sample.diffusion_output.int() - expected.diffusion_output.int()).abs().max() <= 1
        torch.testing.assert_close(sample.log_probs, expected.log_probs, atol=1e-5, rtol=0)
        latents = sample.extra_fields["all_latents"], expected.extra_fields["all_latents"]
        torch.testing.assert_close(*latents, atol=1e-4, rtol=0)


def start_batch(pool, requests, threads):
    """Returns once every replica is part of the way through a group."""
    servers = pool.servers
    before = [ray.get(server.get_stats.remote()).get("steps", 0) for server in servers]
    batch = threads.submit(pool.generate_groups, requests)
    for server, steps in zip(servers, before, strict=True):
        wait_until(lambda s=server, steps=steps: ray.get(s.get_stats.remote()).get("steps", 0) > steps, 60)
    return batch
