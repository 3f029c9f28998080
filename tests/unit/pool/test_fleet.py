import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import EngineError, InputError, RolloutPool, SamplingError, UnavailableError, WeightSyncError
from tests.unit.pool.fakes import QUICK, UNWRITABLE, FakeCluster, fake_pool, request, wait_until, weights

LORA = {"r": 1, "lora_alpha": 1}


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as executor:
        yield executor


def served(pool):
    """The version and the weights of a sample from each replica."""
    samples = pool.generate([request(steps=4)] * len(pool.servers))
    return [(sample.policy_version, sample.extra_fields["weights"]) for sample in samples]


def replaced(pool, *servers):
    wait_until(lambda: len({*pool.servers} - {*servers}) == pool.status()["replicas"])


@given(st.lists(st.tuples(st.sampled_from(["base", "lora", "remove"]), st.sets(st.sampled_from("ab"), min_size=1))))
def test_a_replacement_has_the_weights_of_any_history(history):
    with fake_pool() as (pool, cluster):
        for value, (kind, names) in enumerate(history, 1):
            tensors = weights(**dict.fromkeys(names, value))
            pool.remove_lora() if kind == "remove" else pool.update_weights(tensors, LORA if kind == "lora" else None)
            # The trainer goes on changing its tensors in place.
            for tensor in tensors.values():
                tensor.add_(100)
        pool.set_global_steps(7)
        survivor, victim = pool.servers
        victim.kill()
        replaced(pool, victim)
        assert served(pool) == [(len(history), survivor.weights | survivor.adapter)] * 2
        assert cluster.servers[-1].global_steps == 7
        assert cluster.servers[-1].told.count("receive_update") <= 3


@pytest.mark.parametrize("fault", [{"frozen": True}, {"fault": "the engine stalled"}, {"killed": True}])
def test_a_dead_or_stuck_replica_is_replaced_and_its_work_redone(fault, threads):
    with fake_pool(health_timeout=0.5, max_attempts=1) as (pool, cluster):
        victim = pool.servers[0]
        waiting = threads.submit(pool.generate, [request(seed=index, steps=60) for index in range(4)])
        wait_until(lambda: len(victim.running) == 2)
        vars(victim).update(fault)
        assert [sample.settings["seed"] for sample in waiting.result()] == [0, 1, 2, 3]
        replaced(pool, victim)
        assert (victim.killed, len(cluster.servers), pool.metrics()["rerouted"]) == (True, 3, 2)


def test_a_replica_that_launches_during_an_update_serves_only_the_new_weights(threads):
    async def slow(server, method, _):
        await asyncio.sleep(0.05 if method in ("launch_server", "receive_update") else 0)

    with fake_pool() as (pool, cluster):
        cluster.before = slow
        victim = pool.servers[0]
        victim.kill()
        wait_until(lambda: len(cluster.servers) == 3)
        for value in range(1, 4):
            pool.update_weights(weights(a=value))
            assert all(found == (value, {"a": value, "b": 0}) for found in served(pool))
        replaced(pool, victim)
        assert served(pool) == [(3, {"a": 3, "b": 0})] * 2


@pytest.mark.parametrize("victims", [1, 2])
def test_an_update_survives_replicas_that_die_taking_it(victims):
    async def die(server, method, _):
        if method == "receive_update" and server in cluster.servers[:victims]:
            server.kill()
            await asyncio.sleep(1)

    with fake_pool() as (pool, cluster):
        cluster.before = die
        assert pool.update_weights(weights(a=1), version=10)["policy_version"] == 10
        replaced(pool, *cluster.servers[:victims])
        assert served(pool) == [(10, {"a": 1, "b": 0})] * 2


@pytest.mark.parametrize(
    ("bad", "message", "relaunches"),
    [
        ({"b": 2, "a": math.nan}, "a holds NaN", 0),
        ({"b": 2, "c": 2}, "no tensor", 0),
        ({"a": 2, "b": UNWRITABLE}, "could not be written", 0),
        # The pool has no copy of the checkpoint's b to put back.
        ({"b": 2, "a": UNWRITABLE}, "could not be written", 2),
    ],
)
def test_a_failed_update_leaves_the_old_weights(bad, message, relaunches):
    with fake_pool() as (pool, cluster):
        pool.update_weights(weights(a=1))
        with pytest.raises(WeightSyncError, match=message):
            pool.update_weights(weights(**bad))
        replaced(pool)
        assert served(pool) == [(1, {"a": 1, "b": 0})] * 2
        assert len(cluster.servers) == 2 + relaunches


def test_a_replica_whose_weights_differ_after_an_update_is_replaced():
    with fake_pool(replicas=3) as (pool, _):
        odd = pool.servers[0]
        odd.weights["b"] = 5
        pool.update_weights(weights(a=1))
        replaced(pool, odd)
        assert served(pool) == [(1, {"a": 1, "b": 0})] * 3


def test_a_changed_checkpoint_is_never_served_and_the_pool_recovers():
    with fake_pool(replicas=1) as (pool, cluster):
        cluster.checkpoint["a"] = 9
        pool.servers[0].kill()
        with pytest.raises(SamplingError, match=r"none will launch.*holds other weights"):
            pool.generate([request()])
        assert (pool.status()["state"], cluster.asked) == ("failed", [])
        cluster.checkpoint["a"] = 0.0
        replaced(pool)
        assert served(pool) == [(0, {"a": 0, "b": 0})]


@pytest.mark.parametrize(("error", "launches"), [(InputError("no folder", "model"), 1), (EngineError("no port"), 3)])
def test_a_failed_start_names_its_cause_and_leaves_nothing(error, launches):
    async def fail(*_):
        raise error

    cluster = FakeCluster()
    cluster.before = fail
    with pytest.raises(type(error), match=str(error)):
        RolloutPool({}, {"path": "a/model"}, 1, _cluster=cluster, **QUICK | {"backoff": 0.05, "max_backoff": 1}).start()
    assert [server.killed for server in cluster.servers] == [True] * launches


@pytest.mark.parametrize(("max_staleness", "first_version"), [(None, 0), (2, 0), (1, 2)])
def test_cancelled_work_continues_unless_it_is_too_stale(max_staleness, first_version, threads):
    with fake_pool(max_attempts=1, max_staleness=max_staleness) as (pool, cluster):
        waiting = threads.submit(pool.generate_groups, [request(n=2, steps=100)])
        wait_until(lambda: cluster.steps_taken >= 3)
        pool.cancel()
        done = cluster.steps_taken
        pool.update_weights(weights(a=1))
        pool.update_weights(weights(a=2))
        assert (pool.status()["state"], cluster.steps_taken, waiting.done()) == ("paused", done, False)
        pool.resume()
        kept = 0 if first_version else done
        assert [s.extra_fields["versions"] for s in waiting.result()[0]] == [[0] * kept + [2] * (100 - kept)] * 2
        assert pool.metrics()["stale"] == (2 if first_version else 0)


def test_nothing_is_launched_or_taken_while_the_pool_sleeps():
    with fake_pool() as (pool, cluster):
        pool.sleep()
        assert all("sleep" in server.told for server in pool.servers)
        victim = pool.servers[0]
        victim.kill()
        wait_until(lambda: len(cluster.servers) == 3)
        with pytest.raises(UnavailableError, match="asleep"):
            pool.generate([request()])
        assert cluster.servers[2].told == []
        pool.wake_up(["weights"])
        pool.update_weights(weights(a=1))
        with pytest.raises(UnavailableError, match="kv_cache"):
            pool.generate([request()])
        pool.wake_up(["kv_cache"])
        replaced(pool, victim)
        assert served(pool) == [(1, {"a": 1, "b": 0})] * 2


def test_a_replica_that_another_sender_has_spoilt_serves_nothing_until_all_its_weights_are_back():
    async def slow(server, method, _):
        await asyncio.sleep(0.2 * (method == "receive_update"))

    with fake_pool() as (pool, cluster):
        pool.update_weights(weights(a=1, b=1))
        pool.update_weights(weights(b=2))
        spoilt, cluster.before = pool.servers[0], slow
        spoilt.weights["a"], spoilt.is_half_written = 9, True
        wait_until(lambda: spoilt.weights == {"a": 1, "b": 1})
        assert (served(pool), len(cluster.servers)) == ([(2, {"a": 1, "b": 2})] * 2, 2)


def test_the_pools_copy_leaves_no_file_and_a_bad_folder_is_named(tmp_path):
    with fake_pool(weight_store_dir=tmp_path) as (pool, _):
        pool.update_weights(weights(a=1))
        assert not list(tmp_path.iterdir())
        tmp_path.rmdir()
        with pytest.raises(WeightSyncError, match="weight_store_dir: the pool cannot keep its copy"):
            pool.update_weights(weights(a=2))
        assert served(pool) == [(1, {"a": 1, "b": 0})] * 2
