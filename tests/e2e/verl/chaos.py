"""Random faults on a trainer's path: its balancer, its client's retries and verl's sender.

The seed fixes the choices. Where in a call each fault falls is the machine's.
"""

import contextlib
import os
import random
import time
from collections import Counter, defaultdict

import psutil
import pytest
import ray

from omni_rollout import EngineError
from tests.e2e.poison import POISON
from tests.e2e.pool.probes import has_ended, process_of
from tests.e2e.verl.trainer import SECONDS_FOR_A_CALL, finished

SUSPENSIONS_IN_A_CALL = 3


class TrainerChaos:
    def __init__(self, trainer, seed):
        self.trainer, self.choices, self.counts = trainer, random.Random(seed), Counter()
        self.balancer = trainer.manager.global_load_balancer
        self.processes = {rank: trainer.process(rank) for rank in range(len(trainer.servers))}
        self.processes["balancer"] = process_of(self.balancer)
        self.faults, self.kill_at, self.killed = 0, [], []
        self.by_step, self.asked = defaultdict(list), 0

    def run(self, faults, kills):
        restarts = sum(self.trainer.totals("restarts"))
        self.kill_at = [faults * (2 * index + 1) // (2 * kills) for index in range(kills)]
        while self.faults < faults or self.kill_at:
            self.step()
        self.trainer.until_all_serve()
        seeds = [output.settings["seed"] for answered in self.by_step.values() for _, output in answered]
        assert len(set(seeds)) == len(seeds) == self.asked
        for step, answered in self.by_step.items():
            self.trainer.assert_of_step(answered, step)
        assert all(map(has_ended, self.killed))
        assert sum(self.trainer.totals("restarts")) - restarts == len(self.killed) == kills
        assert ray.get(self.balancer.get_status.remote())["total_inflight"] == 0
        return self.counts | Counter(faults=self.faults, samples=len(seeds), steps=len(self.by_step))

    def step(self):
        trainer, first_step = self.trainer, self.trainer.step
        samples = trainer.start_rollout()
        disturbances = [self.abort, self.remove_and_add, self.burst, self.poison, self.sync_while_sampling]
        for disturbance in self.choices.sample(disturbances, 2):
            self.under_signals(disturbance, "a rollout")
            self.count(disturbance.__name__.replace("_", " "))
        for request, output in self.under_signals(lambda: finished(samples), "a rollout"):
            step = output.extra_fields["global_steps"]
            assert first_step <= step <= trainer.step
            self.by_step[step].append((request, output))
        self.asked += len(samples)
        self.under_signals(trainer.replicas.sleep_replicas, "a sleep")
        self.under_signals(trainer.sync, "a sync")

    def under_signals(self, call, during):
        running = self.trainer.threads.submit(call)
        for _ in range(SUSPENSIONS_IN_A_CALL):
            time.sleep(self.choices.uniform(0, 0.02))
            if not running.done():
                self.signal(during)
        return running.result(SECONDS_FOR_A_CALL)

    def signal(self, during):
        # Otherwise most kills would fall in the rollout, which has most of the calls.
        turn = ("a sync", "a rollout", "a sleep")[len(self.killed) % 3]
        if self.kill_at and self.faults >= self.kill_at[0] and during == turn:
            rank = self.choices.randrange(len(self.trainer.servers))
            self.killed.append(process := self.trainer.process(rank))
            process.kill()
            process.wait()
            del self.kill_at[0]
            self.processes.pop(rank, None)
            self.count(f"replicas killed during {during}")
            return
        target = self.choices.choice([*range(len(self.trainer.servers)), "balancer"])
        if target not in self.processes:
            asked = self.trainer.servers[target].__ray_call__.remote(lambda _: os.getpid())
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                self.processes[target] = psutil.Process(ray.get(asked, timeout=0.05))
            return
        self.processes[target].suspend()
        time.sleep(self.choices.uniform(0.001, 0.03))
        self.processes[target].resume()
        self.count(f"{'balancer' if target == 'balancer' else 'replicas'} suspended during {during}")

    def count(self, fault):
        self.faults += 1
        self.counts[fault] += 1

    def abort(self):
        self.trainer.replicas.abort_replicas()
        self.trainer.replicas.resume_generation_replicas()

    def sync_while_sampling(self):
        self.trainer.sync_while_sampling()

    def remove_and_add(self):
        """One of two. With none that serves, verl's own client raises."""
        self.trainer.until_all_serve()
        address, server = self.trainer.manager.server_addresses[0], self.trainer.servers[0]
        ray.get(self.balancer.remove_servers.remote([address]))
        ray.get(self.balancer.add_servers.remote({address: server}))

    def burst(self):
        ray.get([server.reset_prefix_cache.remote() for server in self.trainer.servers for _ in range(20)])

    def poison(self):
        with pytest.raises(EngineError, match="poisoned"):
            self.trainer.start_sample("a red circle", group_seed=POISON).result(SECONDS_FOR_A_CALL)
