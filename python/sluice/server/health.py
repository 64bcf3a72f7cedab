"""Whether the engine works. Nothing here runs unless someone asks."""

import asyncio
import time
from contextlib import suppress

from sluice import _core
from sluice.errors import Error

_PROBE_WAIT_SECONDS = 0.25


class HealthMonitor:
    def __init__(self, engine: _core.Engine, stall_seconds: float) -> None:
        self._engine = engine
        self._stall_seconds = stall_seconds
        self._probe: asyncio.Task[None] | None = None
        self._probe_started = 0.0
        self.expert_load: list[list[int]] = []  # as of the latest probe

    async def probe(self) -> None:
        """Asks every rank for its experts' load. In a long step, the answer comes too late."""
        if self._probe is None:
            self._probe_started = time.monotonic()
            self._probe = asyncio.create_task(self._ask_ranks())
        await asyncio.wait([self._probe], timeout=_PROBE_WAIT_SECONDS)

    async def problem(self) -> str | None:
        stats = self._engine.stats()
        if not (stats.failure or stats.recovering or stats.step_seconds):  # a rank may be stuck
            await self.probe()
            stats = self._engine.stats()
        if stats.failure:
            return stats.failure
        if stats.recovering:
            return f"{stats.recovering}; requests wait while a new worker loads"
        if stats.step_seconds > self._stall_seconds:
            return f"one step has run for {stats.step_seconds:.1f} seconds"
        if (
            self._probe
            and (silence := time.monotonic() - self._probe_started) > self._stall_seconds
        ):
            return f"the ranks have not answered for {silence:.1f} seconds"
        return None

    async def _ask_ranks(self) -> None:
        with suppress(Error):  # the engine's stats tell of it
            self.expert_load = await asyncio.to_thread(self._engine.expert_load)
        self._probe = None
