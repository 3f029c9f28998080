"""Replicas that die under verl's own manager, client and sender. The tests share one run, which the last one ends."""

import pickle
import sys
from pathlib import Path

import pytest
import ray

from omni_rollout import EngineError
from omni_rollout.verl.training_run import TrainingRun
from tests.e2e.poison import FATAL
from tests.e2e.pool.probes import has_ended, inside
from tests.e2e.support import wait_until
from tests.e2e.verl.chaos import TrainerChaos
from tests.e2e.verl.trainer import GROUP, Trainer, finished

LONG = {"num_inference_steps": 60}


@pytest.fixture(scope="module")
def run(ray_cluster):
    with Trainer.started(2, health_timeout=20, max_restarts=1) as trainer:
        folders = [Path(inside(server, lambda server: server._record.folder)) for server in trainer.servers]
        assert [len(list(folder.glob("*/*.safetensors"))) for folder in folders] == [1, 1], "only the adapter is kept"
        yield trainer
    TrainingRun.current = None
    wait_until(lambda: not any(folder.exists() for folder in folders), 60)


@pytest.fixture
def trainer(run):
    """After a whole step without a death, with the metrics read."""
    for _ in range(2):
        run.until_all_serve()
        run.sync()
    TrainingRun.current.end_step({})
    return run


def state(server):
    return ray.get(server.get_status.remote())["state"]


def test_a_killed_replicas_group_is_made_whole_on_the_other_and_it_comes_back(trainer):
    filler, process = trainer.totals("filler_rows")[1], trainer.process(0)
    samples = trainer.start_rollout(**LONG)
    wait_until(lambda: ray.get(trainer.servers[0].get_status.remote())["running"] == GROUP, 60)
    process.kill()
    trainer.assert_of_step(finished(samples), trainer.step)
    assert trainer.totals("completed")[0] == 0
    ray.get(trainer.servers[1].get_stats.remote())
    assert trainer.totals("filler_rows")[1] == filler

    trainer.replicas.sleep_replicas()
    assert list(map(state, trainer.servers)) == ["asleep", "asleep"]
    assert TrainingRun.current.end_step({})["omni_rollout/restarts"] == 1
    trainer.sync()
    trainer.assert_of_step(trainer.roll_out(), trainer.step)
    metrics = TrainingRun.current.end_step({})
    assert (metrics["omni_rollout/restarts"], metrics["omni_rollout/busiest_replica_share"]) == (0, 0.5)


def test_samples_wait_when_one_died_in_its_sleep_and_the_other_in_the_sync(trainer):
    trainer.replicas.sleep_replicas()
    trainer.process(0).kill()
    second = trainer.process(1)

    def kill_the_second(rank):
        if rank == 1:
            second.kill()
        # The device is the trainer's until the sync has ended.
        assert inside(trainer.servers[0], lambda server: server._returning) is None

    trainer.sync(midway=kill_the_second)
    assert list(map(state, trainer.servers)) == ["starting", "starting"]
    trainer.assert_of_step(answered := trainer.roll_out(), trainer.step)
    with pytest.raises(AssertionError):
        trainer.assert_of_step(answered, trainer.step - 1)
    trainer.until_all_serve()
    trainer.assert_of_step(trainer.roll_out(), trainer.step)
    assert min(trainer.totals("completed")) >= GROUP


def test_a_lora_config_makes_a_restarted_replica_import_nothing_beside_its_launch(trainer):
    trainer.replicas.sleep_replicas()
    trainer.process(0).kill()
    argument = pickle.dumps(trainer.lora_config)

    def imported_by_unpickling(server):
        before = set(sys.modules)
        pickle.loads(argument)
        return set(sys.modules) - before

    imported = inside(trainer.servers[0], imported_by_unpickling)
    trainer.sync()
    assert not imported


def test_a_frozen_replica_does_not_hang_the_asynchronous_trainers_sync(trainer):
    samples, process = trainer.start_rollout(**LONG), trainer.process(1)
    wait_until(lambda: ray.get(trainer.servers[1].get_status.remote())["running"] == GROUP, 60)
    process.suspend()
    trainer.sync_while_sampling()
    assert has_ended(process)
    for answer in finished(samples):
        trainer.assert_of_step([answer], answer[1].extra_fields["global_steps"])
    trainer.until_all_serve()
    trainer.assert_of_step(trainer.roll_out(), trainer.step)
    assert trainer.totals("completed")[1] >= GROUP


@pytest.mark.timeout(0)  # Each of its calls has a deadline, and a long run has none.
def test_chaos(trainer, request):
    seed, faults, kills = (request.config.getoption(f"--chaos-{name}") for name in ("seed", "faults", "kills"))
    print(f"\nchaos, seed {seed}: {dict(sorted(TrainerChaos(trainer, seed).run(faults, kills).items()))}")


def test_with_a_trained_base_it_serves_nothing_until_the_next_update(trainer):
    trainer.sync(changes_base=True)
    trainer.process(0).kill()
    assert "changed the base weights" in ray.get(trainer.servers[0].until_back.remote())
    trainer.assert_of_step(trainer.roll_out(), trainer.step)
    assert trainer.totals("completed")[0] == 0
    trainer.replicas.sleep_replicas()
    trainer.sync(changes_base=True)
    trainer.until_all_serve()
    trainer.assert_of_step(trainer.roll_out(), trainer.step)
    assert trainer.totals("completed")[0] == GROUP


def test_a_request_that_kills_each_replica_ends_the_run_with_that_cause(trainer):
    cause = r"a request was on 2 replica\(s\) when they died"
    with pytest.raises(EngineError, match=cause):
        trainer.start_sample("a red circle", group_seed=FATAL).result(300)
    for call in (TrainingRun.current.check_replicas, trainer.replicas.abort_replicas, trainer.sync):
        with pytest.raises(EngineError, match=cause):
            call()
