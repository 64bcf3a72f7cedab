"""The state that all routes share."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sluice import _core
from sluice.server import limits
from sluice.server.errors import overloaded
from sluice.server.health import HealthMonitor
from sluice.server.input_processor import InputProcessor
from sluice.server.metrics import Metrics
from sluice.server.request_tracker import RequestTracker
from sluice.server.settings import Settings
from sluice.text.processor import TextProcessor

T = TypeVar("T")

# Large bodies have threads of their own, so that they neither delay the rest nor add up in memory.
_LARGE_BODY = limits.MIB
_LARGE_BODY_THREADS = 2
_SMALL_BODY_THREADS = 16
_WRITER_THREADS = 2  # they hold the GIL, so more would only slow the event loop


class ServerState:
    """Must be made on the event loop."""

    def __init__(self, engine: _core.Engine, text: TextProcessor, settings: Settings) -> None:
        self.settings = settings
        self.text = text
        text.accept_images(json.loads(engine.plan_json()), settings.media_access)
        self.max_model_len = engine.max_model_len()
        self.created = int(time.time())
        self.input_processor = InputProcessor(engine, text, settings)
        self.monitor = HealthMonitor(engine, settings.stall_seconds)
        self.metrics = Metrics(engine, self.monitor, settings.model_names[0])
        self.tracker = RequestTracker(engine, self.metrics)
        self.draining = False
        self.open_requests = 0  # requests that have been accepted and not yet answered
        self.max_open_requests = (
            limits.CONNECTIONS
        )  # the listener lowers it to what it has room for
        self.writers = ThreadPoolExecutor(_WRITER_THREADS, "sluice-write")  # for large replies
        self.body_bytes = 0  # of those that are being received or prepared
        self._preparing = 0
        self._small = ThreadPoolExecutor(_SMALL_BODY_THREADS, "sluice-prepare")
        self._large = ThreadPoolExecutor(_LARGE_BODY_THREADS, "sluice-prepare-large")

    async def prepare(self, work: Callable[[], T], body_size: int) -> T:
        if self._preparing >= limits.PREPARING_REQUESTS:
            raise overloaded(f"{self._preparing} requests are already waiting to be tokenised")
        pool = self._large if body_size > _LARGE_BODY else self._small
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._preparing -= 1

    def close(self) -> None:
        """Fails the requests that are left."""
        self.tracker.close()
        self._small.shutdown(wait=False)
        self._large.shutdown(wait=False)
