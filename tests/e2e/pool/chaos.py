"""Random requests, updates and faults on a real pool, with a record of what each caller must get.

The seed fixes each thread's choices. How the threads interleave is the machine's.
"""

import asyncio
import contextlib
import copy
import itertools
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import torch
from safetensors.torch import save_file

from omni_rollout import ReplayCheck, UnavailableError, WeightSyncError
from omni_rollout.base.errors import TransferFailed
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.weights.sending import ATTEMPTS
from omni_rollout.weights.transports import broadcast
from tests.e2e.pool.probes import has_ended, process_of, worker_of
from tests.e2e.senders import leftovers, ready_sender
from tests.e2e.support import add_lora, disturb, wait_until
from tests.unit.weights.support import HARMS, harming

CALLERS = 2
SECONDS_FOR_A_CALL = 600
SETTINGS = {"height": 32, "width": 32, "logprobs": True, "output_type": "latent", "true_cfg_scale": 2.0}


class Chaos:
    def __init__(self, pool, seed, folder):
        self.pool, self.seed, self.folder = pool, seed, folder
        self.check, self.counts, self.over = ReplayCheck(TOY_MODEL), Counter(), threading.Event()
        add_lora(self.check.transformer)
        self.trainer = copy.deepcopy(self.check.transformer)
        self.first_weights = copy.deepcopy(self.trainer.state_dict())
        self.changes = {}
        """For each version, the seeds of its base and its adapter."""
        self.prompts = [pool.tokenize(f"a {colour} circle", " ") for colour in ("red", "green", "blue")]
        self.seeds, self.answered, self.processes = itertools.count(0, 10), [], {}
        self.asleep = threading.Event()
        self.sleeps = 0

    def run(self, faults, kills):
        before, started = leftovers(), self.pool.metrics()
        self.processes = {server: process_of(server) for server in self.pool.servers}
        workers = {server: worker_of(server) for server in self.pool.servers}
        # What the first replicas hold must go with them too.
        before = set(self.without_an_owner(before))
        self.update(random.Random(self.seed), is_full=True)
        threads = ThreadPoolExecutor()
        streams = (random.Random(f"{self.seed} {index}") for index in itertools.count())
        callers = [threads.submit(self.call_until_over, next(streams)) for _ in range(CALLERS)]
        try:
            self.inject(next(streams), faults, kills, threads, callers)
        finally:
            self.over.set()
            threads.shutdown(wait=False)
        for caller in callers:
            caller.result(SECONDS_FOR_A_CALL)

        wait_until(lambda: len(self.pool.servers) == 2)
        wait_until(lambda: not any(self.pool.metrics()[f"samples_{place}"] for place in ("queued", "in_flight")), 60)
        self.check_samples()
        gone = [
            process
            for server, process in (*self.processes.items(), *workers.items())
            if server not in self.pool.servers
        ]
        wait_until(lambda: all(map(has_ended, gone)), 60)
        assert not (left := self.without_an_owner(leftovers() - before)), left
        grown = {name: self.pool.metrics()[name] - started[name] for name in ("replicas_lost", "interrupted")}
        return self.counts | Counter(grown)

    def without_an_owner(self, paths):
        """A living replica has files of its own."""
        living = [each for server in self.pool.servers for each in (process_of(server), worker_of(server))]
        maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in living)
        return [path for path in paths if not re.search(rf" {path.stat().st_ino} +/dev/shm/", maps)]

    def inject(self, choices, faults, kills, threads, callers):
        """The trainer's operations come one after another, and a signal to a replica may fall in any of them."""
        weighted = {self.cancel: 6, self.sleep: 3, self.abandon: 6, self.refuse: 3, self.lose_sender: 1, self.update: 9}
        weighted[self.harm] = 3
        operations = choices.choices(list(weighted), weighted.values(), k=faults)
        operations[: len(weighted)] = weighted
        kill_at = {faults * (2 * index + 1) // (2 * kills) for index in range(kills)}
        for index, operation in enumerate(operations):
            if index in kill_at:
                wait_until(lambda: len(self.pool.servers) == 2)
            own = random.Random(choices.random())
            chosen = self.update if index in kill_at and own.random() < 0.6 else operation
            running = threads.submit(chosen, own)
            if chosen == self.update:
                wait_until(lambda running=running: running.done() or self.pool.status()["state"] == "updating")
            time.sleep(choices.uniform(0, 0.05))
            self.signal_a_replica(choices, is_fatal=index in kill_at)
            running.result(SECONDS_FOR_A_CALL)
            for caller in (caller for caller in callers if caller.done()):
                caller.result()

    def signal_a_replica(self, choices, is_fatal):
        pick, pause = choices.random(), choices.uniform(0.01, 0.3)
        wait_until(lambda: self.pool.servers)
        # One that the pool has just given up is no use.
        with contextlib.suppress(ray.exceptions.RayActorError, psutil.NoSuchProcess, IndexError):
            server = (servers := self.pool.servers)[int(pick * len(servers))]
            process = self.processes[server] = self.processes.get(server) or process_of(server)
            during = " during an update" if self.pool.status()["state"] == "updating" else ""
            process.kill() if is_fatal else process.suspend()
            self.counts[f"replicas {'killed' if is_fatal else 'suspended'}{during}"] += 1
            if not is_fatal:
                time.sleep(pause)
                process.resume()

    def request(self, choices, steps=None):
        settings = SETTINGS | {"seed": next(self.seeds), "num_inference_steps": steps or choices.randint(2, 10)}
        return choices.choice(self.prompts) | {"sampling_params": settings, "n": choices.randint(1, 3)}

    def call_until_over(self, choices):
        while not self.over.wait(choices.uniform(0, 0.5)):
            requests = [self.request(choices) for _ in range(choices.randint(1, 2))]
            sleeps, was_asleep = self.sleeps, self.asleep.is_set()
            try:
                self.answered += zip(requests, self.pool.generate_groups(requests), strict=True)
            except UnavailableError as error:
                assert "asleep" in str(error) and (was_asleep or self.sleeps > sleeps), error

    def update(self, choices, is_full=False):
        version, previous = self.pool.policy_version + 1, self.changes.get(self.pool.policy_version)
        base = version if is_full or choices.random() < 0.4 else previous[0]
        self.load(self.trainer, seeds := (base, version))
        assert self.pool.update_weights(self.trainer, version=version)["policy_version"] == version
        self.changes[version] = seeds
        self.counts["updates"] += 1

    def load(self, module, seeds):
        module.load_state_dict(self.first_weights)
        disturb([module.proj_out.bias, module.img_in.bias], seeds[0])
        add_lora(module, seeds[1])

    def cancel(self, choices):
        self.pool.cancel()
        if choices.random() < 0.5:
            self.update(choices)
        self.pool.resume()
        self.counts["cancels"] += 1

    def sleep(self, choices):
        self.asleep.set()
        self.sleeps += 1
        self.pool.sleep()
        if choices.random() < 0.5:
            self.update(choices)
        self.pool.wake_up()
        self.asleep.clear()
        self.counts["sleeps"] += 1

    def abandon(self, choices):
        call = self.pool.generate_groups_async([self.request(choices, steps=1000)])
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(call, choices.uniform(0, 0.2)))
        self.counts["callers abandoned"] += 1

    def refuse(self, choices):
        bad = choices.choice([{"nonsense": torch.ones(1)}, {"img_in.bias": torch.ones(1)}])
        with pytest.raises(WeightSyncError):
            self.pool.update_weights({"proj_out.bias": self.first_weights["proj_out.bias"] + 1} | bad)
        self.counts["updates refused"] += 1

    def harm(self, choices):
        """A passing harm is mended by sending again. After a lasting one, the old weights must be served."""
        is_lasting, harm = choices.random() < 0.3, choices.choice(HARMS)
        with (
            harming(broadcast, harm, 0, ATTEMPTS if is_lasting else 1),
            contextlib.suppress(*[TransferFailed] * is_lasting),
        ):
            self.update(choices, is_full=True)
        self.load(self.trainer, self.changes[self.pool.policy_version])
        self.counts["buckets harmed"] += 1

    def lose_sender(self, choices):
        """It goes straight to one replica. If it is to be killed, its weights are wrong, and must never be served."""
        base = {
            name.replace("base_layer.", ""): x for name, x in self.trainer.state_dict().items() if "lora_" not in name
        }
        is_fatal, file = choices.random() < 0.7, self.folder / "sent.safetensors"
        save_file({name: tensor + is_fatal for name, tensor in base.items()}, file)
        wait_until(lambda: self.pool.servers)
        fault = choices.randrange(4), signal.SIGKILL if is_fatal else signal.SIGSTOP
        with ready_sender(self.pool.servers[0], file, self.pool.policy_version, *fault) as (sender, go):
            go()
            with contextlib.suppress(psutil.NoSuchProcess):
                wait_until(lambda: sender.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
                time.sleep(choices.uniform(0, 1))
                sender.resume()
        self.counts[f"senders {'killed' if is_fatal else 'suspended'}"] += 1

    def check_samples(self):
        by_version, pictures = {}, set()
        for request, group in self.answered:
            first = request["sampling_params"]["seed"]
            assert [sample.settings["seed"] for sample in group] == list(range(first, first + request["n"]))
            for sample in group:
                assert sample.stop_reason == "completed"
                pictures.add(sample.diffusion_output.numpy().tobytes())
                versions = sample.extra_fields["step_policy_versions"].tolist()
                self.counts.update({"samples": 1, "samples of several versions": len(set(versions)) > 1})
                for version in set(versions):
                    by_version.setdefault(version, []).append((request, sample, versions))
        assert len(pictures) == self.counts["samples"] > 0

        def misfits(version, request, sample, versions):
            replay = self.check(sample, **{name: value for name, value in request.items() if name != "n"})
            steps = zip(replay.gaps, replay.tolerances, versions, strict=True)
            return [gap for gap, tolerance, taken_by in steps if taken_by == version and gap > tolerance]

        for version, entries in by_version.items():
            self.load(self.check.transformer, self.changes[version])
            gaps = [gap for entry in entries for gap in misfits(version, *entry)]
            assert not gaps, f"under version {version}: {gaps}"
        self.load(self.check.transformer, (self.changes[version][0], version + 1))
        assert any(misfits(version, *entry) for entry in entries), "the replay cannot tell two versions apart"
