"""Accepts connections within the limit on descriptors, and closes those that bring no request.

uvicorn's own accept loop has no deadline for a request's headers, and no bound.
"""

import asyncio
import logging
import math
import os
import resource
import socket
import ssl
import time
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from sluice.server import limits

_SPARE_DESCRIPTORS = 32  # for files that the process opens later
_SWEEP_SECONDS = 0.5
_RETRY_SECONDS = 0.05

logger = logging.getLogger(__name__)


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connection_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = soft - len(os.listdir("/proc/self/fd")) - _SPARE_DESCRIPTORS
    return max(2, min(free, limits.CONNECTIONS))


class _Connection(H11Protocol):
    def __init__(self, server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.lost = asyncio.Event()
        self.idle_since = time.monotonic()
        # For the next request's headers. Until they begin, uvicorn's keep-alive timeout applies.
        self.headers_due = self.idle_since + limits.HEADER_SECONDS

    @property
    def is_busy(self) -> bool:
        if self.cycle is None:
            return False
        return not self.cycle.response_complete or self.transport.get_write_buffer_size() > 0

    def data_received(self, data: bytes) -> None:
        self.headers_due = min(self.headers_due, time.monotonic() + limits.HEADER_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.idle_since, self.headers_due = time.monotonic(), math.inf
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost.set()


class Acceptor:
    def __init__(
        self, server: uvicorn.Server, port: socket.socket, tls: ssl.SSLContext | None, limit: int
    ) -> None:
        self._server = server
        self._port = port
        self._tls = tls
        self._limit = limit
        self._open: dict[_Connection, asyncio.Task[None]] = {}  # cancelling the task closes it

    async def run(self) -> None:
        """Until it is cancelled. Connections that are open then are left to uvicorn's shutdown."""
        self._port.setblocking(False)
        await asyncio.gather(self._accept(), self._close_overdue())

    async def _accept(self) -> None:
        loop, is_failing = asyncio.get_running_loop(), False
        while True:
            while len(self._open) >= self._limit:  # newcomers wait in the kernel's backlog
                self._close_idle()
                await asyncio.sleep(_RETRY_SECONDS)
            try:
                peer, _ = await loop.sock_accept(self._port)
            except OSError as error:
                if not is_failing:
                    logger.warning("Cannot accept connections for now: %s", error)
                is_failing = True
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                is_failing = False
                connection = _Connection(self._server)
                self._open[connection] = asyncio.create_task(self._hold(connection, peer))

    async def _hold(self, connection: _Connection, peer: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            with suppress(OSError):  # a failed handshake
                await loop.connect_accepted_socket(lambda: connection, peer, ssl=self._tls)
                await connection.lost.wait()
        finally:
            del self._open[connection]
            if connection.transport and not connection.lost.is_set():
                connection.transport.abort()

    async def _close_overdue(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection, task in self._open.items():
                if connection.headers_due < now and not connection.is_busy:
                    task.cancel()

    def _close_idle(self) -> None:
        long_ago = time.monotonic() - limits.CROWDED_SECONDS
        for connection, task in self._open.items():
            if connection.idle_since < long_ago and not connection.is_busy:
                task.cancel()
