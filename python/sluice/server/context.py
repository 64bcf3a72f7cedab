"""One POST from its first byte to its line in the log."""

import asyncio
import logging
import string
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sluice.server import limits
from sluice.server.body import check_headers, check_size, parse_json
from sluice.server.errors import ApiError, as_api_error, overloaded, unavailable
from sluice.server.inputs import Json
from sluice.server.protocols import messages_writer, openai
from sluice.server.protocols.base import BaseRequest, new_id
from sluice.server.protocols.encoding import to_json
from sluice.server.protocols.fields import ParseState
from sluice.server.state import ServerState

T = TypeVar("T")
B = TypeVar("B", bound=BaseRequest)

CLIENT_LEFT = 499  # only in the log and the metrics
_RETRY_AFTER_SECONDS = 2
_MAX_ID_CHARACTERS = 200
_MAX_REPORTED = 16  # ignored fields

logger = logging.getLogger(__name__)


def is_anthropic(request: Request) -> bool:
    path = request.scope["path"]
    is_shared = path.startswith("/v1/models")
    return path.startswith("/v1/messages") or (is_shared and "anthropic-version" in request.headers)


def error_response(request: Request, error: ApiError, headers: Mapping[str, str]) -> Response:
    protocol = messages_writer if is_anthropic(request) else openai
    response = json_response(to_json(protocol.error_body(error)), error.status, headers)
    if given := caller_id(request):
        response.headers["x-request-id"] = given
    if error.status in (429, 503):
        response.headers["retry-after"] = str(_RETRY_AFTER_SECONDS)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def json_response(text: str, status: int, headers: Mapping[str, str]) -> Response:
    return Response(text, status, headers, media_type="application/json")


def escaped(text: str) -> str:
    """A client's text, fit for a header or the log."""
    return quote(text[:80], safe="/[]:")


def caller_id(request: Request) -> str:
    """The request's X-Request-Id. Only what could not stand in a log's field is escaped."""
    given = request.headers.get("x-request-id", "")[:_MAX_ID_CHARACTERS]
    return quote(given, safe=string.punctuation, encoding="latin-1")


class ServeContext(Response):
    """Runs a handler, which is cancelled as soon as the client leaves."""

    def __init__(
        self,
        state: ServerState,
        handler: Callable[["ServeContext"], Coroutine[Any, Any, None]],
        api_key: str,
    ) -> None:
        super().__init__()
        self.state = state
        self.api_key = api_key  # the one that the request matched; empty if the server has none
        self.arrival = time.monotonic()
        self.id = new_id("")
        self.parsing = ParseState(
            state.settings.image_placeholders,
            not state.text.image_refusal,
            dict(state.settings.media_limits),
        )
        self.notes: dict[str, object] = {}  # for the log
        self.error: ApiError | None = None
        self._handler = handler
        self._body = bytearray()
        self._has_begun = False  # the reply's status has been sent
        self._closes = False  # the connection, after the reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.state.open_requests += 1
        status = 200
        try:
            if self.state.draining:
                raise unavailable("the server is shutting down")
            if self.state.open_requests > self.state.max_open_requests:
                await self._reject()
            await self._receive_body(limits.BODY_SECONDS)
            await _unless_client_leaves(self._handler(self), receive())
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            self.error = as_api_error(error)
            if not self._has_begun:  # otherwise uvicorn breaks the reply off, as a client can tell
                await self._respond(error_response(self.request, self.error, self._reply_headers()))
        finally:
            self._release_body()
            self.state.open_requests -= 1
        self._record(self.error.status if self.error else status)

    async def prepare(self, work: Callable[[Json], T]) -> T:
        """Parses the body and gives it to `work`, both in a worker thread. Call it once."""
        body = self._body
        try:
            return await self.state.prepare(lambda: work(parse_json(body)), len(body))
        finally:
            self._release_body()

    def read(self, kind: type[B], fields: Json) -> B:
        body = kind.read(fields)
        if body.model:
            self.state.settings.check_model(body.model)
        body.check_unread(self.parsing)
        return body

    async def send_json(self, text: str) -> None:
        await self._respond(json_response(text, 200, self._reply_headers()))

    async def send_piece(self, text: str, *, last: bool = False) -> None:
        """Waits while the client has earlier pieces still to take."""
        await self._send(
            {"type": "http.response.body", "body": text.encode(), "more_body": not last}
        )

    async def start(self, own_headers: dict[str, str]) -> None:
        """Begins a reply that is sent in pieces."""
        self._has_begun = True
        headers = self._reply_headers() | own_headers
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send)

    async def _reject(self) -> None:
        """Closing a connection with its body unread would reset it, and lose the answer."""
        self._closes = True
        with suppress(ApiError):
            await self._receive_body(limits.CROWDED_SECONDS)
        limit = self.state.max_open_requests
        self.notes["connections"] = limit
        raise overloaded(f"all {limit} connections that the server has for requests are in use")

    async def _receive_body(self, seconds: float) -> None:
        check_headers(self.request.headers)
        try:
            async with asyncio.timeout(seconds):
                async for chunk in self.request.stream():
                    check_size(len(self._body) + len(chunk))
                    if self.state.body_bytes + len(chunk) > limits.PREPARING_BYTES:
                        raise overloaded("too many large requests are waiting to be tokenised")
                    self._body += chunk
                    self.state.body_bytes += len(chunk)
        except TimeoutError:
            message = f"the body did not arrive within {seconds} seconds"
            raise ApiError(message, status=408) from None

    def _release_body(self) -> None:
        self.state.body_bytes -= len(self._body)
        self._body = bytearray()

    def _ignored(self) -> str:
        names = self.parsing.ignored
        more = ["..."] if len(names) > _MAX_REPORTED else []
        return ",".join([*map(escaped, names[:_MAX_REPORTED]), *more])

    def _reply_headers(self) -> dict[str, str]:
        headers = {"request-id" if is_anthropic(self.request) else "x-request-id": self.id}
        if given := caller_id(self.request):
            headers["x-request-id"] = given
        if self.parsing.ignored:
            headers["x-sluice-ignored"] = self._ignored()
        if self._closes:
            headers["connection"] = "close"
        return headers

    def _record(self, status: int) -> None:
        route = self.request.scope["route"].path
        self.state.metrics.requests.labels(route, status).inc()
        notes = {"id": self.id, **self.notes, "seconds": f"{time.monotonic() - self.arrival:.3f}"}
        notes["request_id"] = caller_id(self.request)
        notes["ignored"] = self._ignored()
        if error := self.error:  # the message of a client's error may quote its prompt
            notes |= {"code": error.code, "field": escaped(error.field or "")}
            notes["cause"] = ascii(error.message) if status >= 500 else None
        shown = (f"{name}={value}" for name, value in notes.items() if value not in (None, ""))
        logger.info("POST %s %d %s", route, status, " ".join(shown))


async def _unless_client_leaves(work: Coroutine[Any, Any, None], leaving: Awaitable[Any]) -> None:
    working, watching = asyncio.create_task(work), asyncio.ensure_future(leaving)
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    working.result()
