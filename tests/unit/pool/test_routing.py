import asyncio
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from omni_rollout import InputError, RolloutPool, UnavailableError
from omni_rollout.pool.request import PoolRequest, RequestDefaults
from tests.unit.pool.fakes import FakeCluster, fake_pool, request, seeds, wait_until


def test_a_group_stays_together_and_work_goes_to_the_least_loaded():
    with fake_pool() as (pool, _):
        groups = pool.generate_groups([request(n=n, steps=20) for n in (6, 2, 2, 1)])
    assert [{sample.extra_fields["rank"] for sample in group} for group in groups] == [{0}, {1}, {1}, {1}]


def test_a_replica_holds_no_more_than_its_share_and_priority_goes_first():
    with fake_pool(replicas=1, samples_per_replica=1) as (pool, cluster):
        pool.generate([request(1, steps=20), request(2), request(3) | {"priority": -1}, request(4)])
    assert [prompt for _, prompt, _ in cluster.asked] == [1, 3, 2, 4]


def test_a_stream_reads_lazily_and_yields_as_groups_finish():
    read = []

    def endless():
        for index in itertools.count():
            read.append(index)
            yield request(n=2, seed=2 * index, steps=10**9 if index == 0 else 1) if index != 3 else {"n": "two"}

    with fake_pool() as (pool, cluster):
        stream = pool.stream_groups(endless(), max_in_flight=3)
        results = {}
        for index, result in itertools.islice(stream, 20):
            assert len(read) <= len(results) + 3
            results[index] = result
        stream.close()
        wait_until(lambda: not any(server.running for server in cluster.servers))
    assert isinstance(results.pop(3), InputError)
    assert 0 not in results
    assert all(seeds(group) == [2 * index, 2 * index + 1] for index, group in results.items())


def test_a_stream_hands_over_its_work_before_its_sources_error():
    def broken():
        yield from [request(steps=3)] * 2
        raise OSError("the disk went away")

    with fake_pool() as (pool, _):
        stream = pool.stream_groups(broken())
        assert sorted(index for index, _ in itertools.islice(stream, 2)) == [0, 1]
        with pytest.raises(OSError, match="disk"):
            next(stream)


def test_requests_may_come_from_a_generator_that_uses_the_pool():
    with fake_pool() as (pool, cluster):
        pool.generate(pool.tokenize(text) for text in "ab")
    assert [prompt for _, prompt, _ in cluster.asked] == [97, 98]


def test_the_async_twins_work_from_the_callers_loop():
    async def use():
        async with RolloutPool({}, {"path": "a/model"}, _cluster=FakeCluster()) as pool:
            prompt = await pool.tokenize_async("hi")
            [sample] = await pool.generate_async([prompt | {"request_id": "mine"}])
            return sample.request_id, [(i, seeds(g)) async for i, g in pool.stream_groups_async([request(n=2, seed=5)])]

    assert asyncio.run(use()) == ("mine", [(0, [5, 6])])


@pytest.mark.parametrize("deduplicate", [False, True])
def test_identical_seeded_requests_are_computed_once_if_asked(deduplicate, caplog):
    caplog.set_level("WARNING")
    twins = [request(seed=1) | {"request_id": name} for name in "ab"]
    with fake_pool(deduplicate=deduplicate) as (pool, cluster):
        samples = pool.generate([*twins, request(2, seed=2), request(), request()])
        assert [sample.request_id for sample in samples[:2]] == ["a", "b"]
        assert samples[0].extra_fields is not samples[1].extra_fields
        assert len(set(seeds(samples))) == 4
        assert (len(cluster.asked), pool.metrics()["deduplicated"]) == (5 - deduplicate, deduplicate)
        assert pool.metrics()["repeated_seeds"] == 1
        assert "Seed 1 is used twice" in caplog.text
        pool.set_global_steps(1)
        pool.generate(twins[:1])
        assert pool.metrics()["repeated_seeds"] == 1


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy, Image.fromarray, bytes])
def test_requests_that_differ_in_one_pixel_are_not_identical(form):
    pixels = np.zeros((64, 64, 3), np.uint8)
    changed = pixels.copy()
    changed[32, 32, 1] = 1
    first, again, other = (
        PoolRequest.read(request(seed=0) | {"image_data": [form(image)]}, True, RequestDefaults()).identity()
        for image in (pixels, pixels.copy(), changed)
    )
    assert first == again != other


def test_the_configs_seed_is_kept():
    with fake_pool(config={"algo": {"seed": 40}}) as (pool, _):
        assert seeds(pool.generate([request(), request(seed=0)])) == [40, 0]


def test_metrics_reach_a_dict_prometheus_and_the_callback(caplog):
    logged = []

    def log(values):
        logged.append(values)
        raise ConnectionError("the tracker is down")

    with fake_pool(on_metrics=log) as (pool, _):
        assert len(pool.generate_groups([request(n=3, truncate_prompt=True), request(n=1)])) == 2
        metrics = pool.metrics()
        exported = {s.name: s.value for f in text_string_to_metric_families(pool.prometheus()) for s in f.samples}
    expected = {"samples": 4, "truncated": 3, "samples_per_call": 2, "replicas_ready": 2}
    expected |= {"engine_prompt_cache_hits": 6, "engine_batch_size": 4, "engine_largest_batch": 6}
    assert {name: metrics[name] for name in expected} == expected
    assert min(metrics["samples_per_second"], metrics["latency_p50"]) > 0
    assert logged == [{f"rollout/{name}": value for name, value in metrics.items()}]
    assert (exported["omni_rollout_samples_total"], exported["omni_rollout_request_seconds_count"]) == (4, 2)
    assert "the tracker is down" in caplog.text


def test_misuse_is_named():
    with pytest.raises(InputError, match="max_attempt: unknown key; did you mean 'max_attempts'"):
        RolloutPool({}, {"path": "a/model"}, max_attempt=2)
    with pytest.raises(InputError, match="replicas: must be an integer from 1"):
        RolloutPool({}, {"path": "a/model"}, 0)
    pool = RolloutPool({}, {"path": "a/model"}, _cluster=FakeCluster())
    with pytest.raises(UnavailableError, match="call start first"):
        pool.generate([request()])
    with pool:
        with pytest.raises(InputError, match="requests: must be a list"):
            pool.generate(request())
        with pytest.raises(InputError, match="use generate_groups"):
            pool.generate([request(n=2)])
    with pytest.raises(UnavailableError, match="shut down"):
        pool.generate([request()])


def test_the_caller_imports_no_engine():
    program = (
        "import sys; from omni_rollout import RolloutClient; assert 'ray' not in sys.modules;"
        "import omni_rollout.http.app; assert not {'vllm', 'vllm_omni', 'diffusers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
