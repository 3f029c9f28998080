import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_rollout import EngineError, InputError
from omni_rollout.server.gate import Gate


def open_gate(capacity):
    gate = Gate()
    gate.capacity = capacity
    gate.enter(gate.life.launch(can_sleep=True))
    return gate


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def hold(gate, name, cost, release, priority=0, started=None):
    with gate.register(name, priority) as call:
        async with gate.slot(call, cost) as key:
            if key:
                (started if started is not None else []).append(name)
                await release.wait()
            return key


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6)), min_size=1, max_size=10), st.randoms())
def test_jobs_start_by_priority_within_the_capacity_whoever_leaves(jobs, random):
    async def scenario():
        gate, started, left = open_gate(4), [], set()
        gate.enter(gate.life.pause(cancel=False))
        releases = {str(index): asyncio.Event() for index in range(len(jobs))}
        tasks = {
            name: asyncio.create_task(hold(gate, name, cost, releases[name], priority, started))
            for name, (priority, cost) in zip(releases, jobs, strict=True)
        }
        await settle()
        assert (gate.waiting, started) == (len(jobs), [])
        gate.enter(gate.life.resume())
        # Before it has run, so that a place which was granted and never taken up is given back too.
        tasks["0"].cancel()
        left.add("0")
        while len(left) < len(jobs):
            await settle()
            costs = [jobs[int(name)][1] for name in started if name not in left]
            assert len(costs) == gate.running >= 1
            assert len(costs) == 1 or sum(costs) <= 4
            left.add(name := random.choice(sorted(tasks.keys() - left)))
            releases[name].set() if name in started else tasks[name].cancel()
        await asyncio.wait_for(gate.drained(), 5)
        assert started == sorted(started, key=lambda name: (jobs[int(name)][0], int(name)))

    asyncio.run(scenario())


def test_an_interruption_turns_waiting_jobs_away_and_names_the_running_ones():
    async def scenario():
        gate, release = open_gate(1), asyncio.Event()
        first, second, third = (asyncio.create_task(hold(gate, name, 1, release)) for name in "abc")
        await settle()
        with pytest.raises(InputError, match="already in flight"):
            await hold(gate, "a", 1, release)
        gate.interrupt([gate.calls["a"], gate.calls["b"]])
        keys = gate.interrupted_keys
        assert (await second, gate.waiting) == ("", 1)
        release.set()
        assert keys == [await first]
        assert await third
        gate.enter(gate.life.pause(cancel=True))
        assert await hold(gate, "d", 1, release) == ""

    asyncio.run(scenario())


def test_an_update_waits_for_running_jobs_alone_and_a_death_fails_the_waiting():
    async def scenario():
        gate, release = open_gate(1), asyncio.Event()
        running, waiting = (asyncio.create_task(hold(gate, name, 1, release)) for name in "ab")
        await settle()
        gate.enter(gate.life.begin_update())
        drained = asyncio.create_task(gate.drained())
        await settle()
        assert not drained.done()
        release.set()
        await asyncio.wait_for(drained, 5)
        assert (running.done(), gate.waiting) == (True, 1)
        gate.enter(gate.life.die("a worker died"))
        with pytest.raises(EngineError, match="a worker died"):
            await waiting

    asyncio.run(scenario())


@pytest.mark.parametrize(("most", "order"), [(64, "x aaa bb n n"), (2, "x aa bb n n a")])
def test_jobs_of_one_shape_wait_together_and_cannot_keep_others_out(monkeypatch, most, order):
    monkeypatch.setattr("omni_rollout.server.gate.MOST_IN_A_TURN", most)

    async def main():
        gate, started, release = open_gate(1), [], asyncio.Event()

        async def job(index, shape):
            with gate.register(str(index)) as call:
                async with gate.slot(call, 1, shape=None if shape == "n" else shape):
                    started.append(shape)
                    await release.wait()

        jobs = [asyncio.create_task(job(index, shape)) for index, shape in enumerate("xabnanba")]
        await settle()
        release.set()
        await asyncio.gather(*jobs)
        assert ("".join(started), gate._turns) == (order.replace(" ", ""), {})

    asyncio.run(main())
