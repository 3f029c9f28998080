"""The state machine against what docs/reference/server.md says, and its two owners against each other."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from omni_rollout import InputError, RolloutError, RolloutPool, RolloutServer
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.server.lifecycle import Lifecycle
from tests.unit.pool.fakes import QUICK, FakeCluster
from tests.unit.server.stub_engine import stub_engines

TAGS = st.sampled_from([None, "weights", ["weights"], ["kv_cache"], ["kv_cache", "weights"]])


def outcome(check):
    try:
        return check()
    except RolloutError as error:
        return type(error).__name__


class Machine(RuleBasedStateMachine):
    """Beside the machine, it keeps plain facts about an imagined engine."""

    @initialize(can_sleep=st.booleans(), dummy=st.booleans())
    def launch(self, can_sleep, dummy):
        assert (Lifecycle().state, Lifecycle().may_start()) == ("starting", False)
        self.life, self.can_sleep = Lifecycle().launch(can_sleep, "dummy" if dummy else None), can_sleep
        self.has = {"weights": True, "kv_cache": True}
        self.trusted, self.version, self.pause, self.busy, self.end = not dummy, 0, None, None, None

    @rule(how=st.sampled_from(["cancel", "hold", None]))
    def pause_or_resume(self, how):
        self.life, self.pause = self.life.pause(how == "cancel") if how else self.life.resume(), how

    @precondition(lambda self: not self.busy)
    @rule()
    def begin_sleep(self):
        self.life, self.busy = self.life.sleep(drain=True), "sleep" if self.can_sleep else None

    @precondition(lambda self: self.busy == "sleep")
    @rule()
    def finish_sleep(self):
        self.life, self.busy, self.has = self.life.sleep(), None, dict.fromkeys(self.has, False)

    @precondition(lambda self: not self.busy)
    @rule(tags=TAGS)
    def wake(self, tags):
        self.life = self.life.wake(tags)
        self.has |= {tag: True for tag in self.has if tags is None or tag in tags}

    @precondition(lambda self: not self.busy)
    @rule()
    def begin_update(self):
        self.life, self.busy, self.has["weights"] = self.life.begin_update(), "update", True

    @precondition(lambda self: self.busy == "update")
    @rule(result=st.sampled_from(["whole", "incomplete", "failed", "refused"]), version=st.none() | st.integers(0, 9))
    def finish_update(self, result, version):
        if result == "failed":
            self.life, self.trusted = self.life.distrust_weights("half written"), False
        elif result != "refused":
            self.life = self.life.commit(self.life.next_version(version), missing=result == "incomplete")
            self.trusted, self.version = result == "whole", self.version + 1 if version is None else version
        self.life, self.busy = self.life.end_update(), None

    @precondition(lambda self: self.version > 7)
    @rule(stop=st.booleans())
    def come_to_an_end(self, stop):
        self.life = self.life.stop() if stop else self.life.die("a worker died")
        self.end = "stopped" if stop else self.end or "failed"

    @invariant()
    def it_answers_as_documented(self):
        found = self.life.state, outcome(self.life.check_accepts), outcome(self.life.may_start)
        awake, error = all(self.has.values()), "EngineError" if self.end == "failed" else "UnavailableError"
        sleepy = self.busy == "sleep" or not awake
        if self.end:
            assert found == (self.end, error, error)
            return
        idle = "asleep" if sleepy else "failed" if not self.trusted else "paused" if self.pause else "serving"
        assert found[0] == ("updating" if self.busy == "update" else idle)
        assert found[1] == (error if sleepy and self.pause != "cancel" else None)
        assert found[2] == (awake and not self.pause and self.busy != "update" and (self.trusted or error))
        assert self.life.policy_version == self.version


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=30)


def test_an_unknown_tag_is_named():
    with pytest.raises(InputError, match=r"tags: \['cache'\]"):
        Lifecycle().wake(["weights", "cache"])


class ClusterOfServers(FakeCluster):
    """Real servers, on the pool's own loop."""

    def __init__(self, config):
        self.config = config

    async def place(self, rank, beside_the_caller):
        server = RolloutServer(self.config, {"path": "a/model"})

        def call(method, *args, **kwargs):
            return asyncio.ensure_future(getattr(server, method)(*args, **kwargs))

        return SimpleNamespace(handle=server, call=call, kill=lambda: None)


CALLS = st.sampled_from([("sleep",), ("cancel",), ("resume",), ("remove_lora",)]) | st.tuples(st.just("wake_up"), TAGS)


@settings(max_examples=12)
@given(st.lists(CALLS, min_size=3, max_size=10), st.booleans())
@example([("sleep",), ("wake_up", ["kv_cache"]), ("remove_lora",)], True)
@example([("sleep",)], False)
def test_a_pool_does_what_a_server_does(calls, can_sleep):
    config = {"free_cache_engine": can_sleep}

    async def from_the_pool():
        return (await asyncio.wait_for(pool.generate_async([{}]), 20))[0].policy_version

    with contextlib.ExitStack() as stack:
        stack.enter_context(stub_engines())
        server = stack.enter_context(BlockingServer(config, {"path": "a/model"}))
        pool = stack.enter_context(RolloutPool(config, {"path": "a"}, 1, _cluster=ClusterOfServers(config), **QUICK))
        cancelled = False
        for method, *arguments in calls:
            getattr(server, method)(*arguments)
            getattr(pool, method)(*arguments)
            assert pool.status()["state"] == server.get_status()["state"]
            # Once cancelled, a server returns at once, and a pool keeps its caller until the work can go on.
            if not (cancelled := method == "cancel" or (cancelled and method != "resume")):
                expected = outcome(lambda: server.generate(request_id="a").policy_version)
                assert outcome(lambda: asyncio.run(from_the_pool())) == expected
