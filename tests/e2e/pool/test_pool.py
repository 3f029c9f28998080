"""A pool of two real engines, one on each node of a Ray cluster. Each test starts from the same state."""

import base64
import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import ray
import safetensors.torch
import torch
from PIL import Image
from ray._private.node import Node
from ray._private.parameter import RayParams

from omni_rollout import (
    InputError,
    RolloutClient,
    RolloutPool,
    RolloutServer,
    SamplingError,
    WeightSyncError,
)
from omni_rollout.base.local_ray import guarded_environment
from omni_rollout.bench.replicas import SimulatedServer
from omni_rollout.http.app import build_pool_app
from omni_rollout.routes.service import Service
from omni_rollout.server import updates
from omni_rollout.tiny.shapes import TOY_MODEL
from tests.e2e.poison import ENGINE_OPTIONS, POISON
from tests.e2e.pool.chaos import Chaos
from tests.e2e.pool.probes import assert_same, has_ended, inside, process_of, start_batch, status, worker_of
from tests.e2e.support import wait_until

SETTINGS = {"height": 64, "width": 64, "num_inference_steps": 32, "sde_window_size": 2, "logprobs": True}
TINY = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent", "true_cfg_scale": 1.0}
CHECKPOINT = safetensors.torch.load_file(TOY_MODEL / "transformer" / "diffusion_pytorch_model.safetensors")
WEIGHTS = {
    name: {key: tensor * scale for key, tensor in CHECKPOINT.items()} for name, scale in (("a", 0.98), ("b", 1.02))
}
ADAPTED = "transformer_blocks.0.attn.to_v"
OUTPUTS, INPUTS = CHECKPOINT[f"{ADAPTED}.weight"].shape
ADAPTER = (
    {f"{ADAPTED}.lora_A.weight": torch.eye(4, INPUTS), f"{ADAPTED}.lora_B.weight": torch.eye(OUTPUTS, 4)},
    {"r": 4, "lora_alpha": 4},
)
NODE_CPUS = 16


@pytest.fixture(scope="module")
def second_node(ray_cluster):
    options = {"num_cpus": NODE_CPUS, "object_store_memory": 2**28, "dashboard_agent_listen_port": 0}
    address = ray.get_runtime_context().gcs_address
    with guarded_environment():
        node = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **options), head=False)
    yield node
    node.kill_all_processes(check_alive=False, allow_graceful=True)
    wait_until(lambda: sum(each["Alive"] for each in ray.nodes()) == 1, 120)


@pytest.fixture(scope="module")
def worker_flag(tmp_path_factory):
    """While this file exists, a new replica gets a worker process of its own, which doubles the time of its launch."""
    flag = tmp_path_factory.mktemp("pool") / "separate-workers"
    flag.touch()
    return flag


@pytest.fixture(scope="module")
def shared_pool(second_node, worker_flag):
    class Server(RolloutServer):
        def __init__(self, config, model_config, replica_rank):
            if worker_flag.exists():
                config["engine_kwargs"]["vllm_omni"]["distributed_executor_backend"] = "mp"
            super().__init__(config, model_config, replica_rank=replica_rank)

    # Two of these do not fit on one node.
    options = {"cpus_per_replica": NODE_CPUS // 2 + 1, "samples_per_replica": 64, "backoff": 0.05}
    # Both nodes are this machine, where the pool would otherwise use shared memory.
    options["transport"] = "broadcast"
    config = {"dtype": "float32", "engine_kwargs": {"vllm_omni": ENGINE_OPTIONS}}
    with RolloutPool(
        config, {"path": TOY_MODEL}, server_class=Server, health_interval=0.2, health_timeout=8, **options
    ) as pool:
        worker_flag.unlink()
        yield pool


@pytest.fixture
def pool(shared_pool, undisturbed):
    """Two replicas that serve the weights "a" and the adapter, whatever the last test did."""
    shared_pool.wake_up()
    shared_pool.resume()
    wait_until(lambda: len(shared_pool.servers) == 2)
    shared_pool.update_weights(WEIGHTS["a"])
    shared_pool.update_weights(*ADAPTER)
    return shared_pool


@pytest.fixture
def separate_workers(pool, worker_flag):
    together = [server for server in pool.servers if worker_of(server) == process_of(server)]
    worker_flag.touch()
    for server in together:
        ray.kill(server)
    wait_until(lambda: len({*pool.servers} - {*together}) == 2)
    worker_flag.unlink()


@pytest.fixture
def grown(pool):
    """How much one of the pool's counters has grown in this test."""
    before = pool.metrics()
    return lambda name: pool.metrics()[name] - before[name]


@pytest.fixture(scope="module")
def requests(shared_pool):
    prompts = [shared_pool.tokenize(f"a {colour} circle", " ") for colour in ("red", "blue")]
    return [prompt | {"sampling_params": SETTINGS | {"seed": 10 * i}, "n": 2} for i, prompt in enumerate(prompts)]


@pytest.fixture(scope="module")
def undisturbed(shared_pool, requests):
    """The samples under each set of weights. The pool keeps the adapter from here on."""
    pool = shared_pool
    results = {"checkpoint": pool.generate_groups(requests)}
    pool.update_weights(*ADAPTER)
    results["adapter"] = pool.generate_groups(requests)
    for name in "ba":
        pool.update_weights(WEIGHTS[name])
        results[name] = pool.generate_groups(requests)
    latents = [groups[0][0].extra_fields["all_latents"] for groups in results.values()]
    assert min((one - other).abs().max() for one, other in itertools.combinations(latents, 2)) > 1e-3
    return results


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def test_replicas_start_together_on_two_nodes_and_share_the_cores(pool):
    nodes = {inside(server, lambda _: ray.get_runtime_context().get_node_id()) for server in pool.servers}
    assert (len(nodes), pool.metrics()["launch_failures"]) == (2, 0)
    assert len({ray.get(server.get_server_address.remote()) for server in pool.servers}) == 2
    threads = [ray.get(server.collective_rpc.remote("engine_settings"))[0]["threads"] for server in pool.servers]
    # Only a CPU worker is given a share of the cores.
    assert torch.accelerator.is_available() or sum(threads) <= max(2, len(os.sched_getaffinity(0)))


def test_groups_come_in_order_and_equal_a_servers_own(pool, requests, undisturbed):
    direct = [ray.get(pool.servers[0].generate_group.remote(**each, request_id="direct")) for each in requests]
    assert_same([group.samples() for group in direct], undisturbed["a"], pool.policy_version)
    assert undisturbed["a"][0][0].diffusion_output.dtype == torch.uint8
    assert pool.metrics()["engine_prompt_cache_hits"] > 0


def test_cancelled_work_continues_from_its_partial_state(pool, requests, undisturbed, threads):
    before = pool.metrics()
    batch = start_batch(pool, requests, threads)
    pool.cancel()
    pool.sleep()
    assert [status(server)["state"] for server in pool.servers] == ["asleep"] * 2
    pool.wake_up()
    assert not batch.done()
    pool.resume()
    assert_same(batch.result(), undisturbed["a"], pool.policy_version)
    after = pool.metrics()
    assert after["interrupted"] > before["interrupted"]
    assert after["engine_steps"] - before["engine_steps"] == 4 * SETTINGS["num_inference_steps"]


def test_an_update_wakes_the_weights_of_a_half_woken_pool(pool, requests, undisturbed, threads):
    pool.sleep()
    pool.wake_up(["kv_cache"])
    version = pool.update_weights(WEIGHTS["b"])["policy_version"]
    assert_same(threads.submit(pool.generate_groups, requests).result(120), undisturbed["b"], version)


def test_one_poisoned_request_among_64_fails_alone(pool, grown):
    prompt = pool.tokenize("a green square")
    batch = [prompt | {"sampling_params": TINY | {"seed": seed}} for seed in range(64)]
    batch[41]["sampling_params"]["group_seed"] = POISON
    with pytest.raises(SamplingError, match=r"request 41 failed after 4 attempt.*poisoned") as raised:
        pool.generate(batch)
    assert [sample and sample.settings["seed"] for sample in raised.value.samples] == [*range(41), None, *range(42, 64)]
    assert (raised.value.failures[0].status, grown("replicas_lost")) == ("engine_error", 0)


def test_a_long_prompt_is_refused_or_truncated_and_counted(pool, grown):
    long = pool.tokenize("a red circle " * 20) | {"sampling_params": TINY | {"max_sequence_length": 16}}
    with pytest.raises(InputError, match="over the limit"):
        pool.generate([long])
    pool.generate([long | {"sampling_params": long["sampling_params"] | {"truncate_prompt": True}}])
    assert grown("truncated") == 1


def test_a_refused_update_leaves_the_weights_as_they_were(pool, requests, undisturbed, grown):
    version = pool.policy_version
    with pytest.raises(WeightSyncError, match=r"no tensor transformer\.nonsense"):
        pool.update_weights(WEIGHTS["b"] | {"nonsense": torch.zeros(1)})
    assert_same(pool.generate_groups(requests), undisturbed["a"], version)
    assert grown("replicas_lost") == 0


def test_2000_queued_requests_finish_in_bounded_memory(pool, threads):
    servers, prompt = pool.servers, pool.tokenize("a blue square")
    processes = [psutil.Process(), *map(process_of, servers), *map(worker_of, servers)]
    before, growth, held = [process.memory_info().rss for process in processes], 0, 0
    batch = threads.submit(pool.generate, [prompt | {"sampling_params": TINY | {"seed": i}} for i in range(2000)])
    while not batch.done():
        growth = max(growth, *(p.memory_info().rss - rss for p, rss in zip(processes, before, strict=True)))
        held = max(held, *(found["running"] + found["waiting"] for found in map(status, servers)))
        time.sleep(0.2)
    assert [sample.settings["seed"] for sample in batch.result()] == list(range(2000))
    assert 0 < held <= 64
    assert growth < 256 * 2**20


def test_the_http_service_gives_the_pools_samples(pool, requests, undisturbed, tmp_path, threads):
    safetensors.torch.save_file(WEIGHTS["b"], tmp_path / "b.safetensors")
    with Service("127.0.0.1", 0, "key", 2**24, 5) as service, RolloutClient(f"{service.url}/v1/", "key") as client:
        ready = threading.Event()
        running = threads.submit(service.run, build_pool_app(pool, tmp_path, 16, 64), ready.set)
        try:
            assert ready.wait(60)
            assert client.tokenize("a red circle", " ")["prompt_ids"] == requests[0]["prompt_ids"]
            for name, weights in (("b", "b.safetensors"), ("a", WEIGHTS["a"])):
                version = client.update_weights(weights)["policy_version"]
                assert_same(client.generate_groups(requests), undisturbed[name], version)

            settings = SETTINGS | {"seed": 0, "negative_prompt": " "}
            with openai.OpenAI(base_url=f"{service.url}/v1", api_key="key") as images:
                reply = images.images.generate(prompt="a red circle", n=2, size="64x64", extra_body=settings)
            for image, sample in zip(reply.data, undisturbed["a"][0], strict=True):
                pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(image.b64_json))), int)
                assert np.abs(pixels - sample.diffusion_output.permute(1, 2, 0).numpy()).max() <= 1

            before = pool.metrics()["engine_aborted"]
            endless = requests[0] | {"sampling_params": SETTINGS | {"num_inference_steps": 1000}}
            with RolloutClient(service.url, "key") as leaving:
                threads.submit(leaving.generate_groups, [endless])
                wait_until(lambda: pool.metrics()["engine_running"] == 2, 60)
            wait_until(lambda: pool.metrics()["engine_aborted"] == before + 2, 60)
        finally:
            service.stop()
            running.result()


def test_a_pool_joins_a_cluster_or_starts_one_or_says_why_not(second_node):
    program = f"""
import pytest, ray, socket
from omni_rollout import InputError, RolloutPool
from omni_rollout.bench.replicas import SimulatedServer
options = dict(config={{}}, model_config={{"path": "a/b"}}, replicas=1, server_class=SimulatedServer)
with RolloutPool(**options, ray_address={ray.get_runtime_context().gcs_address!r}, backfill=True) as pool:
    assert sum(node["Alive"] for node in ray.nodes()) == 2
    assert pool.generate([{{"prompt_ids": [7]}}])[0].token_ids == [7]
with socket.socket() as silent, pytest.raises(InputError, match="no Ray cluster answers"):
    silent.bind(("127.0.0.1", 0))
    RolloutPool(**options, ray_address="127.0.0.1:%d" % silent.getsockname()[1]).start()
with RolloutPool(**options) as pool:
    assert (len(ray.nodes()), len(pool.servers)) == (1, 1)
assert not ray.is_initialized()
"""
    with guarded_environment():
        subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
    with pytest.raises(InputError, match=r"replicas: a replica needs .'CPU': 99"):
        RolloutPool(
            {}, {"path": "a/b"}, 1, server_class=SimulatedServer, cpus_per_replica=99, placement_timeout=0.3
        ).start()
    assert ray.is_initialized()


def test_workers_end_mid_batch_and_mid_update(pool, separate_workers, requests, undisturbed, threads, grown):
    servers, version = pool.servers, pool.policy_version
    workers, actors = list(map(worker_of, servers)), list(map(process_of, servers))
    assert not {*workers} & {*actors}
    batch = start_batch(pool, requests, threads)
    workers[0].kill()
    assert_same(batch.result(), undisturbed["a"], version)
    assert grown("rerouted") == 1

    def freeze_as_it_receives(server, pid=workers[1].pid):
        receive = updates._start_transfer
        updates._start_transfer = lambda *arguments: os.kill(pid, signal.SIGSTOP) or receive(*arguments)

    inside(servers[1], freeze_as_it_receives)
    update = threads.submit(pool.update_weights, WEIGHTS["b"])
    wait_until(lambda: workers[1].status() == psutil.STATUS_STOPPED, 60)
    workers[1].kill()
    assert update.result()["policy_version"] == version + 1
    wait_until(lambda: len({*pool.servers} - {*servers}) == 2)
    assert_same(pool.generate_groups(requests), undisturbed["b"], version + 1)
    wait_until(lambda: all(map(has_ended, actors)), 60)


@pytest.mark.slow
def test_an_actor_ends_and_another_freezes_mid_batch(pool, requests, undisturbed, threads):
    servers, version, before = pool.servers, pool.policy_version, pool.metrics()
    ended, frozen = map(process_of, servers)
    batch = start_batch(pool, requests, threads)
    frozen.suspend()
    ended.kill()
    assert_same(batch.result(), undisturbed["a"], version)
    assert pool.metrics()["samples"] - before["samples"] == 4
    assert pool.metrics()["rerouted"] - before["rerouted"] >= 2
    wait_until(lambda: len({*pool.servers} - {*servers}) == 2 and has_ended(frozen))


def test_an_actor_ends_and_another_freezes_mid_broadcast(pool, requests, undisturbed, threads):
    def signal_after_writing(number):
        def arm(_):
            from omni_rollout.server import supervisor
            from omni_rollout.weights.loader import WeightLoader

            # The second is for a replica whose worker is another process.
            WeightLoader.load = supervisor.combine_reports = lambda *_: os.kill(os.getpid(), number)

        return arm

    servers, version, lost = pool.servers, pool.policy_version, pool.metrics()["replicas_lost"]
    for server, number in zip(servers, (signal.SIGKILL, signal.SIGSTOP), strict=True):
        inside(server, signal_after_writing(number))
    update = threads.submit(pool.update_weights, WEIGHTS["b"])
    wait_until(lambda: pool.status()["state"] == "updating", 60)
    assert_same(pool.generate_groups(requests), undisturbed["b"], version + 1)
    assert (update.result()["policy_version"], pool.metrics()["replicas_lost"]) == (version + 1, lost + 2)


@pytest.mark.timeout(0)  # Each of its calls has a deadline, and a long run has none.
def test_chaos(pool, request, tmp_path):
    seed, faults, kills = (request.config.getoption(f"--chaos-{name}") for name in ("seed", "faults", "kills"))
    counts = Chaos(pool, seed, tmp_path).run(faults, kills)
    print(f"\nchaos, seed {seed}: {dict(sorted(counts.items()))}")
