"""A run's only replica, whose workers are other processes."""

import pytest
import ray

from omni_rollout import EngineError
from omni_rollout.verl.training_run import TrainingRun
from tests.e2e.poison import ENGINE_OPTIONS
from tests.e2e.pool.probes import has_ended, worker_of
from tests.e2e.support import wait_until
from tests.e2e.verl.trainer import Trainer, finished


@pytest.mark.slow
def test_it_gets_a_trained_base_back_after_a_stall_and_a_second_death_ends_the_run(ray_cluster, monkeypatch):
    monkeypatch.setitem(ENGINE_OPTIONS, "distributed_executor_backend", "mp")
    monkeypatch.setattr(TrainingRun, "current", None)
    with Trainer.started(1, max_restarts=1, stall_timeout=10) as trainer:
        [server] = trainer.servers
        trainer.sync(changes_base=True)
        worker, samples = worker_of(server), trainer.start_rollout(num_inference_steps=60)
        wait_until(lambda: ray.get(server.get_status.remote())["running"], 60)
        worker.suspend()
        trainer.assert_of_step(finished(samples), trainer.step)
        assert has_ended(worker)
        worker_of(server).kill()
        with pytest.raises(EngineError, match=r"died 2 time\(s\) in a row, and max_restarts is 1: the engine has died"):
            trainer.replicas.sleep_replicas()
