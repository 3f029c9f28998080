"""No call outlasts an engine that dies, stalls or never starts."""

import asyncio
from collections import Counter

import pytest

from omni_rollout import EngineError, UnavailableError
from omni_rollout.server.blocking import BlockingServer
from tests.unit.pool.fakes import wait_until
from tests.unit.server.stub_engine import StubEngine, stub_engines

ENDLESS = {"steps": 10**9}


def server_with(**options):
    return BlockingServer({"engine_kwargs": {"omni_rollout": options}}, {"path": "a/model"})


def crowd(server):
    """Four requests that run, and two that wait."""
    futures = [server.submit("generate", None, ENDLESS, str(index)) for index in range(6)]
    wait_until(lambda: server.get_status()["waiting"] == 2)
    return futures


def test_a_launch_that_never_ends_names_its_timeout():
    with (
        stub_engines(frozen=["start"]),
        pytest.raises(EngineError, match=r"launch_timeout\) got no answer .* 0.1 s"),
        server_with(launch_timeout=0.1),
    ):
        pass


@pytest.mark.parametrize(
    ("fault", "message"), [({"frozen": {"step"}}, r"stall_timeout\) got no answer"), ({"has_died": True}, "is gone")]
)
def test_a_stall_or_a_death_fails_every_call(fault, message):
    with stub_engines() as engines, server_with(stall_timeout=0.3) as server:
        futures = crowd(server)
        vars(engines[0]).update(fault)
        for future in (*futures, server.submit("remove_lora"), server.submit("sleep")):
            with pytest.raises(EngineError, match=message):
                future.result(30)
        assert (server.errored(), server.get_status()["state"]) == (True, "failed")


def test_a_long_sample_is_no_stall_while_its_steps_end():
    with stub_engines(), server_with(stall_timeout=0.3) as server:
        assert server.generate(None, {"steps": 800}, "a").stop_reason == "completed"
        assert not server.errored()


def test_a_shutdown_fails_every_call_and_is_no_error():
    with stub_engines(), server_with() as server:
        futures = crowd(server)
        server.shutdown()
        assert all("shut down" in str(future.exception(30)) for future in futures)
        assert isinstance(futures[-1].exception(), UnavailableError)
        assert (server.errored(), server.is_stopped(), server.get_status()["state"]) == (False, True, "stopped")


def test_no_burst_of_calls_is_taken_for_a_stall_and_like_calls_share_a_step(monkeypatch):
    calls, turn = Counter(), asyncio.Lock()

    def between_steps(name):
        """As in a real engine, each call waits for a step of its own."""
        answer = getattr(StubEngine, name)

        async def slow_answer(*arguments):
            async with turn:
                calls[name] += 1
                await asyncio.sleep(0.02)
            return await answer(*arguments)

        monkeypatch.setattr(StubEngine, name, slow_answer)

    for name in ("interrupt", "drop_caches", "stats", "rpc"):
        between_steps(name)
    monkeypatch.setattr(StubEngine, "capacity", 1000)
    with stub_engines(), server_with(stall_timeout=1) as server:
        futures = [server.submit("generate", None, ENDLESS, str(index)) for index in range(201)]
        wait_until(lambda: server.get_status()["running"] == 201)
        burst = [server.submit("collective_rpc", "ping") for _ in range(100)]
        for index in range(200):
            burst += [server.submit("abort_request", str(index)), server.submit("get_stats")]
        assert not any(call.exception(60) for call in burst)
        assert (server.errored(), futures[-1].done()) == (False, False)
    assert max(calls["interrupt"], calls["drop_caches"], calls["stats"]) < 20
