"""An engine that only counts steps, and knows when it is used wrongly. It is for the server's own logic."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

from fastapi import FastAPI

from omni_rollout import EngineError, TokenOutput
from omni_rollout.api.engine import Engine

REPORT = {"kind": "lora", "tensors": 0, "bytes": 0, "buckets": 0, "missing": 0, "unchecked": 0, "fingerprint": "stub"}


class StubEngine(Engine):
    capacity, ranks = 4, 1

    def __init__(self, config):
        super().__init__(config)
        self.asleep, self.running, self.has_died, self.frozen = set(), 0, False, set()

    async def _answer(self, name):
        while name in self.frozen:
            await asyncio.sleep(0.001)

    async def start(self):
        await self._answer("start")

    async def build_app(self, server):
        return FastAPI()

    def tokenize(self, prompt, negative_prompt=None, images=None, audio=None):
        raise NotImplementedError

    async def prepare(self, request):
        return SimpleNamespace(cost=1, prompt_key=0, settings=request.sampling_params or {})

    async def prepare_group(self, request, n, branch_points):
        raise NotImplementedError

    async def run(self, job, admission):
        self.running += 1
        try:
            for _ in range(job.settings.get("steps", 1)):
                assert not self.asleep, "a job ran on a sleeping engine"
                await asyncio.sleep(0.001)
                await self._answer("step")
                if admission.interrupted.is_set():
                    return self.turned_away(job, admission)
        finally:
            self.running -= 1
        return self._output(job, admission, "completed")

    def turned_away(self, job, admission):
        return self._output(job, admission, "aborted")

    def _output(self, job, admission, reason):
        return TokenOutput([], None, reason, 0, {"policy_version": admission.policy_version}, admission.request_id)

    async def interrupt(self, keys):
        pass

    async def rpc(self, method, *args, **kwargs):
        await self._answer("step")
        if method == "remove_adapter":
            assert not self.running and "weights" not in self.asleep, "the weights changed in use, or asleep"
        return [REPORT]

    async def drop_caches(self):
        pass

    async def sleep(self):
        assert not self.running, "it slept under a job"
        self.asleep = {"weights", "kv_cache"}

    async def wake(self, tags):
        self.asleep -= tags

    async def stats(self):
        return {}

    async def check_health(self):
        if self.has_died:
            raise EngineError("its worker is gone")

    def shutdown(self):
        pass


@contextlib.contextmanager
def stub_engines(frozen=()):
    """Yields the list of engines that servers make meanwhile."""
    engines = []

    def make(config):
        engines.append(StubEngine(config))
        engines[-1].frozen.update(frozen)
        return engines[-1]

    with mock.patch("omni_rollout.server.supervisor.make_engine", make):
        yield engines
