"""A client's calls to the service, with its answers turned into values or errors."""

import asyncio
import re
from typing import Any

import httpx

from omni_rollout.api.failure import AttemptTimeout, BadReply
from omni_rollout.base.errors import InputError, RolloutError, UnavailableError
from omni_rollout.http.wire import DIGEST, OUTPUTS, digest_of, pack, unpack
from omni_rollout.pool.metrics import Metrics
from omni_rollout.pool.request import Attempt
from omni_rollout.pool.retries import Reply
from omni_rollout.routes.faults import RETRY_AFTER_SECONDS, Busy, read_error
from omni_rollout.routes.guard import is_loopback

CONNECT_SECONDS = 10
ROUTE = re.compile(r"(/v1(/(?!v1\b)[a-z_]+){0,2}|/health|/metrics|/openapi\.json)?/*$")


def base_url(url: str) -> httpx.URL:
    """Without the route that it may end in. Any path before that is a proxy's, and stays."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except (httpx.InvalidURL, TypeError) as error:
        raise InputError(f"is not a URL: {error}", "base_url") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InputError(f"must look like http://127.0.0.1:8000 (got {url!r:.80})", "base_url")
    return parsed.copy_with(path=ROUTE.sub("", parsed.path, count=1) + "/", query=None, fragment=None)


class Connection:
    has_spare = False

    def __init__(self, url: str, api_key: str | None, timeout: float, max_connections: int, metrics: Metrics) -> None:
        self.url, self._timeout, self._metrics = base_url(url), timeout, metrics
        # Samples alone are limited, so that a pause or a resume never waits behind them.
        self._sampling = asyncio.Semaphore(max_connections)
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else None,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            # The environment's proxy has a loopback of its own.
            trust_env=not is_loopback(self.url.host),
        )

    async def close(self) -> None:
        await self._http.aclose()

    def is_stale(self, policy_version: int) -> bool:
        """The service's pool keeps the bound."""
        return False

    async def ask(self, attempt: Attempt) -> Reply:
        async with self._sampling:
            body, error = await self._exchange("v1/groups" if attempt.is_group else "v1/samples", attempt.arguments)
        samples = body.get("samples") if isinstance(body, dict) else None
        if samples is None and error is not None:
            raise error
        kinds = (*OUTPUTS.values(), *([] if error is None else [type(None)]))
        if not isinstance(samples, list) or not all(isinstance(sample, kinds) for sample in samples):
            raise BadReply(f"the reply holds no list of samples: {body!r:.200}")
        return Reply(samples, error)

    async def request(self, route: str, value: Any = None) -> Any:
        """A GET if there is no value."""
        body, error = await self._exchange(route, value)
        if error is not None:
            raise error
        return body

    async def _exchange(self, route: str, value: Any) -> tuple[Any, RolloutError | None]:
        content, media_type = await asyncio.to_thread(pack, value)
        headers = {"Content-Type": media_type, DIGEST: await asyncio.to_thread(digest_of, content)}
        options: dict[str, Any] = {} if value is None else {"content": content, "headers": headers}
        error = None
        try:
            async with asyncio.timeout(self._timeout):
                while True:
                    response = await self._http.request("POST" if options else "GET", route, **options)
                    body = await asyncio.to_thread(_read, response)
                    error = None if response.is_success else read_error(response.status_code, body)
                    if not isinstance(error, Busy):
                        return body, error
                    await asyncio.sleep(RETRY_AFTER_SECONDS)
        except TimeoutError:
            self._metrics.count("timeouts")
            raise AttemptTimeout(
                f"no reply within {self._timeout} s (timeout){f': {error}' if error else ''}"
            ) from None
        except httpx.HTTPError as fault:
            raise UnavailableError(f"cannot reach {self.url.copy_with(userinfo=b'')}: {fault!r}") from None


def _read(response: httpx.Response) -> Any:
    try:
        return unpack(response.content, response.headers.get("content-type"))
    except InputError as error:
        if response.is_success:
            raise BadReply(f"the reply's {error}") from None
        return response.text
