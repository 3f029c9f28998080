"""`omni-rollout serve` from Python, with the pool's methods and its retry logic. It needs neither Ray nor vllm."""

import asyncio
import logging
import os
from typing import Any, Self

from pydantic import PositiveInt

from omni_rollout.api.failure import BadReply
from omni_rollout.base.errors import UnavailableError
from omni_rollout.base.loop import twins
from omni_rollout.base.validation import parse
from omni_rollout.http.bodies import CONTROLS
from omni_rollout.http.connection import Connection
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import SamplerOptions
from omni_rollout.pool.request import RequestDefaults
from omni_rollout.pool.retries import retrying
from omni_rollout.pool.sampler import Sampler
from omni_rollout.routes.guard import KEY_VARIABLE
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.manifest import HeldWeights
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sending import on_this_loop
from omni_rollout.weights.sources import open_source

logger = logging.getLogger(__name__)


class ClientOptions(SamplerOptions):
    max_connections: PositiveInt = 128


class RolloutClient(Sampler):
    """A client of `omni-rollout serve`, with the pool's methods. Each blocks, and has a twin that ends in `_async`."""

    def __init__(self, base_url: str, api_key: str | None = None, **options: Any) -> None:
        chosen, metrics = parse(ClientOptions, options), Metrics()
        key = api_key or os.environ.get(KEY_VARIABLE)
        self._connection = Connection(base_url, key, chosen.timeout, chosen.max_connections, metrics)
        self.model, self._defaults = None, RequestDefaults()
        self._seen: dict[str, Any] = {}
        super().__init__(self._connection, chosen, metrics)

    @property
    def policy_version(self) -> int | None:
        """As the service last reported it."""
        return self._seen.get("policy_version")

    @property
    def global_steps(self) -> int | None:
        """The training step, as the service last reported it."""
        return self._seen.get("global_steps")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def close(self) -> None:
        """Abort the open requests, and close the connections."""
        if not self._thread.closed:
            self._thread.submit(self._close()).result()
            self._thread.close()

    async def close_async(self) -> None:
        """As `close`, from any event loop."""
        await asyncio.to_thread(self.close)

    async def _tokenize(
        self,
        prompt: Any,
        negative_prompt: Any = None,
        image_data: Any = None,
        audio_data: Any = None,
        video_data: Any = None,
    ) -> dict[str, Any]:
        """The prompt arguments of a request, from text."""
        body = {"prompt": prompt, "negative_prompt": negative_prompt, "image_data": image_data}
        body |= {"audio_data": audio_data, "video_data": video_data}
        return await retrying(self._options)(self._connection.request, "v1/tokenize", body)

    async def _status(self) -> dict[str, Any]:
        """The service's state, policy version and fingerprint."""
        self._note(await retrying(self._options)(self._connection.request, "v1/status"))
        return dict(self._seen)

    tokenize, tokenize_async = twins(_tokenize)
    status, status_async = twins(_status)

    async def _close(self) -> None:
        self._tracker.abort(None)
        await self._connection.close()

    async def _control(self, method: str, **arguments: Any) -> Any:
        if method == "update_weights":
            return await self._update("v1/weights", await self._weights_body(**arguments))
        if method == "remove_lora":
            return await self._update(CONTROLS[method][0], arguments)
        # The others may safely be sent twice, and all answer with the status.
        return self._note(await retrying(self._options)(self._connection.request, CONTROLS[method][0], arguments))

    async def _update(self, route: str, body: dict[str, Any]) -> SyncReport:
        """Sent once: after a lost reply, a second try could count as another version."""
        report = await self._connection.request(route, body)
        self._seen["policy_version"] = report["policy_version"]
        return report

    async def _weights_body(
        self, weights: Any, peft_config: Any, version: Any, component: str | None
    ) -> dict[str, Any]:
        """A path names one inside the service's --weights-dir."""
        rest, start = {"version": version, "component": component}, on_this_loop()
        if isinstance(weights, str | os.PathLike):
            return rest | {"path": str(weights), "peft_config": plain_lora_config(peft_config)}

        def describe() -> HeldWeights:
            return HeldWeights(**start(self._connection.request("v1/weights")).result())

        def read() -> dict[str, Any]:
            with open_source(weights, peft_config, component, describe) as source:
                tensors = {entry.name: source.fetch(entry.name).cpu() for entry in source.entries}
                return {
                    "version": version,
                    "tensors": tensors,
                    "adapter": source.adapter and source.adapter.model_dump(),
                }

        return await asyncio.to_thread(read)

    def _note(self, status: Any) -> None:
        if not isinstance(status, dict) or "defaults" not in status:
            raise BadReply(f"this is not omni-rollout's service: its status is {status!r:.200}")
        self._seen, self.model, self._defaults = status, status["model"], RequestDefaults(**status["defaults"])

    async def _admit(self) -> None:
        """Seeds are fixed here, which needs the service's defaults, and repeats are found within its version."""
        if self.model is None:
            await self._status()
            return
        try:
            self._note(await self._connection.request("v1/status"))
        except UnavailableError as error:
            logger.info("Going on with the last status, since the requests have retries of their own: %s", error)

    async def _read_gauges(self) -> dict[str, float]:
        """The client counts its own calls. The replicas' figures are at the service's /metrics."""
        return {}
