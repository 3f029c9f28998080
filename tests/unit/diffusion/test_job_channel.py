"""The server's carriers and the worker's loop together, with a denoiser that only counts steps."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import EngineError
from omni_rollout.diffusion.job_channel import MOST_CARRIERS, JobChannel
from omni_rollout.diffusion.loop import worker_loop
from omni_rollout.diffusion.loop.ranks import Ranks


class Loop:
    """vllm-omni's part: it steps while any request is running. Messages take `delay` turns each way."""

    family = SimpleNamespace(device=torch.device("cpu"))
    ranks = Ranks(family.device)

    def __init__(self, delay):
        self.delay, self.running, self.requests, self.steps, self.most, self.fails = delay, [], 0, 0, 0, False
        self.worker_loop = worker_loop.WorkerLoop(self, str)

    def begin(self, job):
        return SimpleNamespace(left=job.steps, is_going=True, awaits_pixels=False, ended_at=None)

    def step(self, runs, may_wait):
        self.steps += 1
        for run in runs:
            run.left -= 1
            run.is_going, run.ended_at = run.left > 0, self.steps

    async def send(self, batch):
        self.requests += 1
        await turns(self.delay)
        self.worker_loop.take(batch)
        self.running.append(answer := asyncio.get_running_loop().create_future())
        self.most = max(self.most, len(self.running))
        results = await answer
        await turns(self.delay)
        return results

    async def turn(self):
        while True:
            await asyncio.sleep(0)
            if self.running and self.fails:
                self.fails = self.running.pop().set_exception(EngineError("lost"))
            elif self.running:
                self.worker_loop.step()
                for results in self.worker_loop.send_off(len(self.running)):
                    self.running.pop(0).set_result(results)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def play(delay, scenario):
    async def main():
        loop = Loop(delay)
        turning = asyncio.create_task(loop.turn())
        await asyncio.wait_for(scenario(loop, JobChannel(loop.send)), 20)
        turning.cancel()

    fakes = {"collect": lambda run, family: {"ended_at": run.ended_at}, "checked": lambda result, _: result}
    with mock.patch.multiple(worker_loop, **fakes):
        asyncio.run(main())


def job(key, steps):
    return SimpleNamespace(key=str(key), steps=steps)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 60), st.none() | st.integers(0, 30))), st.integers(0, 5))
def test_each_result_returns_soon_after_its_last_step_and_the_workers_then_stop(jobs, delay):
    async def scenario(loop, carriers):
        async def call(key, arrival, steps, gives_up):
            await turns(arrival)
            waiting = asyncio.create_task(carriers.result_of(job(key, steps)))
            if gives_up is None:
                assert (await waiting)["ended_at"] >= loop.steps - 4 * (delay + 4)
            else:
                await turns(gives_up)
                waiting.cancel()
                await asyncio.wait([waiting])

        await asyncio.gather(*(call(key, *each) for key, each in enumerate(jobs)))
        await carriers.settle()
        assert (loop.running, loop.worker_loop.runs) == ([], {})
        assert loop.most <= MOST_CARRIERS

    play(delay, scenario)


def test_the_engine_is_not_sent_a_request_for_each_job():
    async def scenario(loop, carriers):
        await asyncio.gather(*(carriers.result_of(job(key, 10)) for key in range(500)))
        assert (loop.requests <= MOST_CARRIERS, loop.steps <= 10 + MOST_CARRIERS) == (True, True)

    play(1, scenario)


def test_a_lost_courier_fails_the_jobs_that_it_might_have_held_and_leaves_none_running():
    async def scenario(loop, carriers):
        waiting = asyncio.create_task(carriers.result_of(job("long", 10**9)))
        await turns(20)
        loop.fails = True
        with pytest.raises(EngineError, match="lost"):
            await waiting
        await carriers.settle()
        assert loop.worker_loop.runs == {}
        assert await carriers.result_of(job("next", 2))

    play(1, scenario)
