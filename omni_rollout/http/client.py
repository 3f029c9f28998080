"""`omni-rollout serve` from Python, with the pool's methods and its retry logic. It needs neither Ray nor vllm."""

import asyncio
import logging
import os
from collections.abc import Iterable
from typing import Any, Self

from pydantic import PositiveInt

from omni_rollout.api.failure import BadReply
from omni_rollout.base.errors import UnavailableError
from omni_rollout.base.loop import twins
from omni_rollout.base.validation import parse
from omni_rollout.http.connection import Connection
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.options import SamplerOptions
from omni_rollout.pool.request import Defaults
from omni_rollout.pool.retries import retrying
from omni_rollout.pool.sampler import Sampler
from omni_rollout.weights.lora_config import plain_lora_config
from omni_rollout.weights.report import SyncReport
from omni_rollout.weights.sources import read_source

logger = logging.getLogger(__name__)

KEY_VARIABLE = "OMNI_ROLLOUT_API_KEY"


class ClientOptions(SamplerOptions):
    max_connections: PositiveInt = 128


class RolloutClient(Sampler):
    """Every method blocks, and has a twin whose name ends in `_async`."""

    def __init__(self, base_url: str, api_key: str | None = None, **options: Any) -> None:
        chosen, metrics = parse(ClientOptions, options), Metrics()
        key = api_key or os.environ.get(KEY_VARIABLE)
        self._connection = Connection(base_url, key, chosen.timeout, chosen.max_connections, metrics)
        self.model, self._defaults = None, Defaults()
        self._seen: dict[str, Any] = {}
        super().__init__(self._connection, chosen, metrics)

    @property
    def policy_version(self) -> int | None:
        """As the service last reported it."""
        return self._seen.get("policy_version")

    @property
    def global_steps(self) -> int | None:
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
        if not self._thread.closed:
            self._thread.submit(self._close()).result()
            self._thread.close()

    async def close_async(self) -> None:
        await asyncio.to_thread(self.close)

    async def _tokenize(self, prompt: Any, negative_prompt: Any = None, image_data: Any = None) -> dict[str, Any]:
        """The prompt arguments of a request, from text."""
        body = {"prompt": prompt, "negative_prompt": negative_prompt, "image_data": image_data}
        return await retrying(self._options)(self._connection.request, "v1/tokenize", body)

    async def _update_weights(self, weights: Any, peft_config: Any = None, version: int | None = None) -> SyncReport:
        """Send a state dict, a module or a PEFT adapter, or name a path inside the service's --weights-dir."""
        if isinstance(weights, str | os.PathLike):
            return await self._update(
                "v1/weights", version, path=str(weights), peft_config=plain_lora_config(peft_config)
            )
        source = await asyncio.to_thread(read_source, weights, peft_config)
        return await self._update("v1/weights", version, tensors=dict(source.tensors()), peft_config=source.peft_config)

    async def _remove_lora(self, version: int | None = None) -> SyncReport:
        return await self._update("v1/remove_lora", version)

    async def _cancel(self) -> None:
        """Stop every client's work at its next step. It continues after `resume`."""
        await self._control("v1/pause", {})

    async def _resume(self) -> None:
        await self._control("v1/resume", {})

    async def _reset_prefix_cache(self) -> None:
        await self._control("v1/reset_prefix_cache", {})

    async def _sleep(self) -> None:
        await self._control("v1/sleep", {})

    async def _wake_up(self, tags: Iterable[str] | None = None) -> None:
        await self._control("v1/wake", {"tags": [tags] if isinstance(tags, str) else list(tags or ())})

    async def _set_global_steps(self, global_steps: int) -> None:
        await self._control("v1/global_steps", {"global_steps": global_steps})

    async def _status(self) -> dict[str, Any]:
        await self._control("v1/status", None)
        return dict(self._seen)

    tokenize, tokenize_async = twins(_tokenize)
    update_weights, update_weights_async = twins(_update_weights)
    remove_lora, remove_lora_async = twins(_remove_lora)
    cancel, cancel_async = twins(_cancel)
    resume, resume_async = twins(_resume)
    reset_prefix_cache, reset_prefix_cache_async = twins(_reset_prefix_cache)
    sleep, sleep_async = twins(_sleep)
    wake_up, wake_up_async = twins(_wake_up)
    set_global_steps, set_global_steps_async = twins(_set_global_steps)
    status, status_async = twins(_status)

    async def _close(self) -> None:
        self._desk.abort(None)
        await self._connection.close()

    async def _control(self, route: str, body: dict[str, Any] | None) -> None:
        """These may safely be sent twice, and all answer with the status."""
        self._note(await retrying(self._options)(self._connection.request, route, body))

    async def _update(self, route: str, version: int | None, **body: Any) -> SyncReport:
        """Sent once: after a lost reply, a second try could count as another version."""
        report = await self._connection.request(route, body | {"version": version})
        self._seen["policy_version"] = report["policy_version"]
        return report

    def _note(self, status: Any) -> None:
        if not isinstance(status, dict) or "defaults" not in status:
            raise BadReply(f"this is not omni-rollout's service: its status is {status!r:.200}")
        self._seen, self.model, self._defaults = status, status["model"], Defaults(**status["defaults"])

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
