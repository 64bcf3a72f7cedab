"""The port, and the HTTP server on it from ready to drained."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from sluice.errors import Error
from sluice.server import limits
from sluice.server.app import make_app
from sluice.server.connections import Acceptor, connection_limit
from sluice.server.state import ServerState

_IDLE_CONNECTION_SECONDS = 120  # longer than clients and proxies keep one, so that they close it
_LAST_WRITE_SECONDS = 2

logger = logging.getLogger(__name__)


def reserve_port(host: str, port: int) -> socket.socket:
    """A socket that keeps others off the port, and refuses connections until it is served."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        # The option lets a restart bind at once. Left on, it would let a second server bind too.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_SECONDS * 1000)
    return listener


def is_loopback(port: socket.socket) -> bool:
    address = ipaddress.ip_address(port.getsockname()[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port at the first signal, and /health with it


class Listener:
    def __init__(self, state: ServerState, port: socket.socket) -> None:
        self._state = state
        self._port = port
        self._stop_requests = 0
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """The first call lets requests finish. The second does not."""
        self._stop_requests += 1
        self._state.draining = True
        self._stopping.set()

    async def serve(self) -> None:
        """Returns some time after `stop`."""
        config = uvicorn.Config(
            make_app(self._state, on_loopback=is_loopback(self._port)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITE_SECONDS,
        )
        server, tls, limit = _Server(config), self._state.settings.tls, connection_limit()
        self._state.max_open_requests = limit - min(limits.SPARE_CONNECTIONS, limit // 2)
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.listen(config.backlog)
        host, port = self._port.getsockname()[:2]
        scheme = "https" if tls else "http"
        logger.info("Ready at %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve(sockets=[]))
            accepting = tasks.create_task(Acceptor(server, self._port, tls, limit).run())
            await self._stopping.wait()
            await self._drain()
            self._state.close()
            accepting.cancel()
            server.should_exit = True

    async def _drain(self) -> None:
        state, loop = self._state, asyncio.get_running_loop()
        seconds = state.settings.shutdown_seconds
        logger.info("Stopping: %d requests have %g seconds to finish", state.open_requests, seconds)
        deadline = loop.time() + seconds
        while state.open_requests and self._stop_requests == 1 and loop.time() < deadline:
            await asyncio.sleep(0.02)
