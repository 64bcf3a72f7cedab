"""Requests in the engine. They advance when the engine has news, however slowly a client reads."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

from sluice import _core
from sluice.server import limits
from sluice.server.backlog import Backlog
from sluice.server.errors import ApiError, as_api_error, unavailable
from sluice.server.events import Finish, Usage
from sluice.server.metrics import Metrics, Progress
from sluice.server.prepare import Batch
from sluice.server.vllm_metrics import Ending

_NO_WAIT = timedelta(0)
_MASK_THREADS = 32  # they start on demand; with many, a few costly grammars hold up no other


class Dispatcher:
    """Submits batches, and passes the engine's news to their jobs. It lives on the event loop."""

    def __init__(self, engine: _core.Engine, metrics: Metrics) -> None:
        self.engine = engine
        self.metrics = metrics
        self.masks = ThreadPoolExecutor(_MASK_THREADS, "sluice-mask")
        self.jobs: dict[int, Job] = {}
        self._unsent: set[Job] = set()  # those that may have a backlog, ended or not
        self._keys = count()
        self._doorbell = _core.Doorbell()
        self._refusal: ApiError | None = None
        asyncio.get_running_loop().add_reader(self._doorbell.fileno(), self._ring)

    def submit(self, batch: Batch, arrival: float) -> "Job":
        if self._refusal:
            raise self._refusal
        key = next(self._keys)
        progress = [Progress(arrival, time.monotonic(), len(prompt)) for prompt in batch.prompts]
        stream = self.engine.submit(batch.requests, self._doorbell, key)
        batch.requests.clear()
        job = self.jobs[key] = Job(self, key, stream, batch, progress)
        self._unsent.add(job)
        return job

    def release(self, job: "Job") -> None:
        """Its reply has been sent, or never will be."""
        job.stop()
        job.backlog.clear()
        self._unsent.remove(job)

    def close(self) -> None:
        self._refusal = unavailable("the server shut down before the reply was complete")
        for job in list(self.jobs.values()):
            job.stop(self._refusal)
        asyncio.get_running_loop().remove_reader(self._doorbell.fileno())
        self.masks.shutdown(wait=False, cancel_futures=True)

    def _ring(self) -> None:
        for key in self._doorbell.take():
            if job := self.jobs.get(key):
                job.poll()
        while sum(job.backlog.size for job in self._unsent) > limits.BACKLOG_BYTES:
            max(self._unsent, key=lambda job: job.backlog.size).drop()


class Job:
    def __init__(
        self,
        dispatcher: Dispatcher,
        key: int,
        stream: _core.Stream,
        batch: Batch,
        progress: list[Progress],
    ) -> None:
        self._dispatcher = dispatcher
        self._key = key
        self._stream = stream
        self._batch = batch
        self._running = set(range(len(batch.choices)))
        self._unguided: list[list[int]] = [[] for _ in batch.guides]  # tokens since the last mask
        self._progress = progress
        self._reuse: dict[int, tuple[int, int]] = {}  # cached and matched tokens, by prompt

        self.usage = Usage(prompt=sum(map(len, batch.prompts[:: batch.n])))
        self.backlog = Backlog()
        self.first_token_seconds: float | None = None
        self.finishes: set[Finish] = set()
        self.error: ApiError | None = None
        self.news = asyncio.Event()  # the backlog has grown, or the job has ended
        self.ended = asyncio.Event()

    def drop(self) -> None:
        """Gives up the reply, even if it is complete, to free its memory."""
        self.error = ApiError(
            f"replies that wait to be sent have filled {limits.BACKLOG_BYTES // limits.MIB} MiB, "
            "and this one is the largest; stream it and keep reading, or ask for fewer choices, "
            "tokens or logprobs",
            status=422,
            code="reply_too_large",
        )
        self.stop(self.error)
        self.backlog.clear()

    def stop(self, error: ApiError | None = None) -> None:
        """Cancels whatever still runs. Only the first call counts."""
        if self.ended.is_set():
            return
        for index in self._running:
            self._stream.cancel(index)
            self._dispatcher.metrics.finish(self._progress[index], "error" if error else "abort")
        self._running.clear()
        del self._dispatcher.jobs[self._key]
        self.error = error
        self.ended.set()
        self.news.set()

    def poll(self) -> None:
        try:
            for output in self._stream.next(_NO_WAIT):
                if output.index in self._running:  # not computed before a stop string cancelled it
                    self._advance(output)
        except Exception as error:
            self.stop(as_api_error(error))
        if not self._running and not self.ended.is_set():
            self._dispatcher.metrics.complete(self._progress, self._batch.n)
            self.stop()

    def _advance(self, output: _core.Output) -> None:
        index, reason = output.index, output.finish_reason
        if reason in (_core.FinishReason.ERROR, _core.FinishReason.CANCELLED):
            raise self._failure(output)
        tokens = output.tokens
        if tokens or reason != _core.FinishReason.NONE:
            choice = self._batch.choices[index]
            reasoning_before = choice.reasoning_tokens
            deltas = choice.advance(output)
            self.usage.reasoning += choice.reasoning_tokens - reasoning_before
            self._count(output, sum(len(delta.tokens) for delta in deltas))
            self.backlog.add(deltas)
            self.news.set()
            if finish := deltas[-1].finish:
                self.finishes.add(finish)
                self._running.remove(index)
                self._stream.cancel(index)
                ending: Ending = "length" if finish == "length" else "stop"
                self._dispatcher.metrics.finish(self._progress[index], ending)
                return
        if self._batch.guides:
            self._unguided[index] += tokens
            if output.wants_mask:
                self._request_mask(index)

    def _failure(self, output: _core.Output) -> ApiError:
        if output.error and not self._dispatcher.engine.stats().failure:
            # Such as a NaN. The same request would fail again, so the status invites no retry.
            return ApiError(output.error, status=422, code="generation_failed")
        return unavailable(output.error or "the engine has stopped")

    def _count(self, output: _core.Output, tokens: int) -> None:
        metrics, index = self._dispatcher.metrics, output.index
        self.usage.output += tokens
        if self._progress[index].first_token is None:
            self._progress[index].queue_seconds = output.queue_seconds
            self._count_reuse(index // self._batch.n, output.cached_tokens, output.matched_tokens)
        metrics.advance(self._progress[index], tokens)
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self._progress[index].arrival
            metrics.first_token.observe(self.first_token_seconds)

    def _count_reuse(self, prompt: int, cached: int, matched: int) -> None:
        """Choices find each other's prefill in the cache, so the one that found least counts."""
        before = self._reuse.get(prompt)
        after = self._reuse[prompt] = min(before or (cached, matched), (cached, matched))
        self.usage.cached += after[0] - (before[0] if before else 0)
        self.usage.matched += after[1] - (before[1] if before else 0)

    def _request_mask(self, index: int) -> None:
        guide, tokens = self._batch.guides[index], self._unguided[index]
        self._unguided[index] = []
        loop = asyncio.get_running_loop()

        def answer() -> None:
            try:
                if index in self._running:
                    guide.answer(self._stream, index, tokens)
            except Exception as error:
                loop.call_soon_threadsafe(self.stop, as_api_error(error))

        self._dispatcher.masks.submit(answer)
