"""What stands before every route: the API key, the limits on a body, and the watch for a client that leaves."""

import asyncio
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_rollout.base.errors import RolloutError
from omni_rollout.routes.faults import BodyTimeout, Forbidden, TooLarge, Unauthorized, error_response

KEY_VARIABLE = "OMNI_ROLLOUT_API_KEY"
OPEN_PATH = "/health"
BODY_STALL_SECONDS = 30
MAX_BODY_BYTES = 2**28
MAX_JSON_VALUES = 2**19
"""Each takes up to 200 bytes once it is parsed, however short it is. Media travel as long strings, or as tensors."""
SAFETENSORS = "application/x-safetensors"
HEADER_START = 8


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int, host: str) -> None:
        """`host` is the address that it listens on."""
        self._app, self._api_key, self._max_body_bytes, self._host = app, api_key, max_body_bytes, host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if scope["path"] != OPEN_PATH:
                self._check_caller(headers)
            body = await self._read_body(headers, receive, 0 if scope["path"] == OPEN_PATH else self._max_body_bytes)
            await asyncio.to_thread(check_json, body or b"", headers.get("content-type"))
        except RolloutError as error:
            return await error_response(error)(scope, receive, send)
        if body is not None:
            await self._serve(scope, [{"type": "http.request", "body": body}], receive, send)
        return None

    def _check_caller(self, headers: Headers) -> None:
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(key, self._api_key.encode()):
                raise Unauthorized("is missing or wrong: send it as `Authorization: Bearer KEY`", "api_key")
        # Any web page can make a browser call a loopback port, under its own origin or its own host name.
        elif "origin" in headers or not self._is_own(_host_name(headers.get("host", "localhost"))):
            raise Forbidden("is needed for a request from a web page, or to a name other than loopback's", "api_key")

    def _is_own(self, host: str | None) -> bool:
        return is_loopback(host) or host == self._host

    async def _read_body(self, headers: Headers, receive: Receive, limit: int) -> bytes | None:
        """None if the client has left."""
        chunks: list[bytes] = []
        size, declared, more = 0, int(headers.get("content-length", 0)), True
        while max(size, declared) <= limit:
            if not more:
                return b"".join(chunks)
            try:
                message = await asyncio.wait_for(receive(), BODY_STALL_SECONDS)
            except TimeoutError:
                raise BodyTimeout(f"stopped arriving for {BODY_STALL_SECONDS} s", "body") from None
            if message["type"] == "http.disconnect":
                return None
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
        raise TooLarge(f"is over the limit of {limit} bytes (--max-body-mb)", "body")

    async def _serve(self, scope: Scope, unread: list[Message], receive: Receive, send: Send) -> None:
        # With the body read, the only message left is the one that ends the exchange.
        ended = asyncio.ensure_future(receive())
        answered = False

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(ended)

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.ensure_future(self._app(scope, replay, answer))
        try:
            await asyncio.wait([work, ended], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or answered:
                await work
        finally:
            work.cancel()
            ended.cancel()


def is_safetensors(media_type: str | None) -> bool:
    return (media_type or "").partition(";")[0].strip() == SAFETENSORS


def json_in(body: bytes, media_type: str | None) -> bytes:
    """All of a body, or the header of one in safetensors."""
    if not is_safetensors(media_type):
        return body
    return body[HEADER_START : HEADER_START + int.from_bytes(body[:HEADER_START], "little")]


def check_json(body: bytes, media_type: str | None) -> None:
    """Before it is parsed. Each value follows a comma or a bracket, and a nested text may spell those as escapes."""
    text = json_in(body, media_type)
    if sum(map(text.count, (b",", b"[", b"{", b"\\u00"))) > MAX_JSON_VALUES:
        raise TooLarge(f"holds over {MAX_JSON_VALUES} JSON values; send large arrays as tensors", "body")


def _host_name(header: str) -> str | None:
    try:
        return urlsplit(f"//{header}").hostname
    except ValueError:
        return None
