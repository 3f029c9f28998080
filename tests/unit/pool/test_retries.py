import asyncio
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import EngineError, InputError, SamplingError
from tests.unit.pool.fakes import fake_pool, request, seeds, wait_until


def failing(is_bad):
    def after(server, samples):
        if any(is_bad(server, sample.settings["seed"]) for sample in samples):
            raise EngineError("the latents hold NaN")
        return samples

    return after


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_exactly_the_samples_asked_for_come_out_whatever_goes_wrong(counts, random):
    faults = iter([random.choice(["error", "short", "extra", "death", "none"]) for _ in range(8)])

    def after(server, samples):
        fault = next(faults, "none")
        if fault == "error":
            raise EngineError("out of memory")
        if fault == "death":
            server.kill()
        return {"short": samples[:-1] or samples, "extra": samples + samples[:1]}.get(fault, samples)

    with fake_pool(max_attempts=9) as (pool, cluster):
        cluster.after = after
        groups = pool.generate_groups([request(index + 1, n, seed=100 * index) for index, n in enumerate(counts)])
    assert list(map(seeds, groups)) == [list(range(100 * index, 100 * index + n)) for index, n in enumerate(counts)]


def test_a_retry_asks_only_for_what_is_missing_with_the_seeds_of_the_first_attempt():
    with fake_pool() as (pool, cluster):
        cluster.after = lambda _, samples: samples[:3]
        [group] = pool.generate_groups([request(n=5)])
        first = group[0].settings["seed"]
        assert [asked for *_, asked in cluster.asked] == [list(range(first, first + 5)), [first + 3, first + 4]]
        assert seeds(group) == list(range(first, first + 5))
        assert pool.metrics()["retries"] == 1


def test_a_failing_group_is_halved_until_the_bad_sample_stands_alone():
    with fake_pool(max_attempts=3, dataset="ocr", client_rank=7) as (pool, cluster):
        cluster.after = failing(lambda _, seed: seed == 5)
        with pytest.raises(SamplingError, match=r"request 1 failed after 6 attempt.*NaN") as raised:
            pool.generate_groups(
                [request(1, 2, seed=100), request(2, 8, seed=0, global_steps=12) | {"request_id": "x"}]
            )
        sizes = [len(asked) for *_, asked in cluster.asked if 5 in asked]
        assert (sizes, pool.metrics()["splits"]) == ([8, 4, 2, 1, 1, 1], 3)

    error = pickle.loads(pickle.dumps(raised.value))
    assert list(map(seeds, error.samples)) == [[100, 101], [0, 1, 2, 3, 4, None, 6, 7]]
    [failure] = error.failures
    assert (failure.index, failure.request_id, failure.missing, failure.attempts) == (1, "x", 1, 6)
    assert (failure.status, len(failure.prompt_hash)) == ("engine_error", 24)
    assert error.context == {
        "model": "a/model",
        "dataset": "ocr",
        "step": 12,
        "client_rank": 7,
        "policy_version": 0,
        "retry_policy": {"max_attempts": 3, "backoff": 0.001, "max_backoff": 0.01, "timeout": 3600},
    }


def test_the_wait_between_rounds_doubles_up_to_its_limit(monkeypatch):
    waits = []
    monkeypatch.setattr(
        "omni_rollout.pool.retries.Retrier._note_retry", lambda _, state: waits.append(state.upcoming_sleep)
    )
    monkeypatch.setattr("random.random", lambda: 0)
    with fake_pool(max_attempts=6) as (pool, cluster):
        cluster.after = failing(lambda *_: True)
        pool.generate([request()], return_exceptions=True)
    assert waits == pytest.approx([0.001, 0.002, 0.004, 0.008, 0.01])


def test_a_retry_goes_to_another_replica():
    with fake_pool(max_attempts=2) as (pool, cluster):
        cluster.after = failing(lambda server, _: server.rank == 0)
        assert [sample.extra_fields["rank"] for sample in pool.generate([request()] * 6)] == [1] * 6


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ({"prompt_ids": []}, "prompt_ids"),
        ({"promt_ids": [1]}, "promt_ids"),
        (request(n=0), "n"),
        (request(seed="7"), "seed"),
        (request() | {"priority": "high"}, "priority"),
        (request() | {"sampling_params": 3}, "sampling_params"),
        (request(n=2) | {"resume_from": [0]}, "resume_from"),
        ("a cat", "request"),
    ],
)
def test_a_mistake_is_not_retried_and_loses_nobody_elses_work(bad, field):
    with fake_pool(backfill=True) as (pool, _):
        with pytest.raises(InputError, match=f"request 1 was refused: {field}") as raised:
            pool.generate_groups([request(seed=3), bad])
        assert (raised.value.field, seeds(raised.value.samples[0])) == (field, [3])
        assert pool.metrics()["retries"] == 0
        assert pool.metrics()["calls"] <= 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"request_id": "someone else's"}, "another request"),
        ({"settings": {"seed": 99}}, "seed 1 was asked for"),
        ({"log_probs": None}, "log-probs were asked for"),
    ],
)
def test_a_wrong_reply_is_caught_at_once(damage, message):
    with fake_pool() as (pool, cluster):
        cluster.after = lambda _, samples: [replace(sample, **damage) for sample in samples]
        with pytest.raises(SamplingError, match=message) as raised:
            pool.generate_groups([request(n=2, seed=1, logprobs=True)])
        assert (len(cluster.asked), raised.value.failures[0].status) == (1, "bad_reply")
        assert raised.value.samples == [[None, None]]


def test_surplus_and_late_samples_are_dropped_and_counted():
    release = asyncio.Event()

    async def first_call_hangs(server, method, _):
        if method == "generate" and server.rank == 0:
            await release.wait()
        elif method == "reset_prefix_cache":
            server.interrupted.clear()
            release.set()

    with fake_pool(timeout=0.5) as (pool, cluster):
        cluster.before = first_call_hangs
        assert pool.generate([request()])[0].extra_fields["rank"] == 1
        assert "abort_request" in cluster.servers[0].told
        pool.reset_prefix_cache()
        wait_until(lambda: pool.metrics()["surplus"] == 1)
        cluster.after = lambda _, samples: samples * 2
        assert seeds(pool.generate_groups([request(n=3, seed=0)])[0]) == [0, 1, 2]
        assert (pool.metrics()["surplus"], pool.metrics()["timeouts"], pool.metrics()["samples"]) == (4, 1, 4)


def test_a_request_that_kills_its_replica_fails_alone():
    async def poison(server, method, arguments):
        if arguments.get("prompt_ids") == [13]:
            runs.append(server)
            await asyncio.sleep(0.001)
            server.kill()

    with fake_pool(replicas=1, max_attempts=2) as (pool, cluster):
        cluster.before, runs = poison, []
        results = pool.generate([request(index + 1, seed=index, steps=4) for index in range(64)], True)
        assert pool.metrics()["replicas_lost"] <= 9
    [failure] = results.pop(12).failures
    assert (failure.index, failure.status, failure.attempts) == (12, "replica_lost", len(runs))
    assert seeds(results) == [index for index in range(64) if index != 12]


def test_backfill_fills_the_gap_from_the_spare_and_marks_it():
    with fake_pool(backfill=True, max_attempts=2) as (pool, cluster):
        cluster.after = failing(lambda server, seed: seed == 2 and server.rank != 2)
        pool.remove_lora(version=5)
        [group] = pool.generate_groups([request(n=4, seed=0, logprobs=True)])
        assert [sample.extra_fields["backfilled"] for sample in group] == [False, False, True, False]
        assert (group[2].policy_version, group[2].log_probs is not None) == (5, True)
        assert [asked for rank, _, asked in cluster.asked if rank == 2] == [[2]]
        assert (pool.metrics()["backfilled"], len(pool.servers)) == (1, 2)


def test_a_tree_is_asked_for_whole():
    replies = itertools.count()
    with fake_pool(config={"engine_kwargs": {"omni_rollout": {"branch_points": [0, 1]}}}) as (pool, cluster):
        cluster.after = lambda _, samples: samples if next(replies) else samples[:1]
        assert seeds(pool.generate_groups([request(n=4, seed=9)])[0]) == [9] * 4
        assert ([asked for *_, asked in cluster.asked], pool.metrics()["surplus"]) == ([[9] * 4] * 2, 1)


def test_abort_and_shutdown_end_waiting_callers():
    with ThreadPoolExecutor() as threads, fake_pool(replicas=1, samples_per_replica=1) as (pool, cluster):
        endless = request(steps=10**9)
        waiting = threads.submit(pool.generate, [request(seed=4), endless | {"request_id": "a"}, endless, endless])
        wait_until(lambda: len(cluster.asked) == 2)
        assert (pool.abort("a"), pool.abort("nobody")) == (True, False)
        wait_until(lambda: len(cluster.asked) == 3)
    error = waiting.exception()
    assert ([failure.status for failure in error.failures], seeds(error.samples)) == (["aborted"] * 3, [4, *[None] * 3])
