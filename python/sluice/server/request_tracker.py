"""Requests in the engine. They advance when it has output, however slowly a client reads."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

from sluice import _core
from sluice.output_processor import Finish
from sluice.outputs import FinishReason
from sluice.server import limits
from sluice.server.errors import ApiError, as_api_error, unavailable
from sluice.server.input_processor import EngineInputs
from sluice.server.metrics import Metrics, SequenceStats
from sluice.server.output_collector import OutputCollector
from sluice.server.protocols.base import Usage
from sluice.text.grammar.matcher import GrammarMatcher

_NO_WAIT = timedelta(0)
_MASK_THREADS = 32  # they start on demand; with many, a few costly grammars hold up no other


class RequestTracker:
    """Submits requests, and passes the engine's output to them. It lives on the event loop."""

    def __init__(self, engine: _core.Engine, metrics: Metrics) -> None:
        self.engine = engine
        self.metrics = metrics
        self.masks = ThreadPoolExecutor(_MASK_THREADS, "sluice-mask")
        self.requests: dict[int, AsyncRequest] = {}  # until they are released, ended or not
        self._keys = count()
        self.notifier = _core.OutputNotifier()
        self._refusal: ApiError | None = None
        asyncio.get_running_loop().add_reader(self.notifier.fileno(), self._poll_ready)

    def submit(self, inputs: EngineInputs, arrival: float) -> "AsyncRequest":
        if self._refusal:
            raise self._refusal
        key = next(self._keys)
        request = self.requests[key] = AsyncRequest(self, key, inputs, arrival)
        return request

    def release(self, request: "AsyncRequest") -> None:
        """Its reply has been sent, or never will be."""
        request.stop()
        request.collector.clear()
        del self.requests[request.key]

    def close(self) -> None:
        self._refusal = unavailable("the server shut down before the reply was complete")
        for request in self.requests.values():
            request.stop(self._refusal)
        asyncio.get_running_loop().remove_reader(self.notifier.fileno())
        self.masks.shutdown(wait=False, cancel_futures=True)

    def _poll_ready(self) -> None:
        for key in self.notifier.take():
            if (request := self.requests.get(key)) and not request.ended.is_set():
                request.poll()
        unsent = self.requests.values()
        while sum(request.collector.size for request in unsent) > limits.UNSENT_BYTES:
            max(unsent, key=lambda request: request.collector.size).drop()


class AsyncRequest:
    """The sequences of one HTTP request, which it submits to the engine."""

    def __init__(
        self, tracker: RequestTracker, key: int, inputs: EngineInputs, arrival: float
    ) -> None:
        self._tracker = tracker
        self.key = key
        self._inputs = inputs
        self._stats = [SequenceStats(arrival, time.monotonic(), len(p)) for p in inputs.prompts]
        self._stream = tracker.engine.submit(inputs.requests, tracker.notifier, key)
        inputs.requests.clear()  # the engine has its own copies
        self._running = set(range(len(inputs.processors)))
        self._reuse: dict[int, tuple[int, int]] = {}  # cached and matched tokens, by prompt

        self.usage = Usage(prompt=sum(map(len, inputs.prompts[:: inputs.n])))
        self.collector = OutputCollector()
        self.first_token_seconds: float | None = None
        self.finishes: set[Finish] = set()
        self.error: ApiError | None = None
        self.updated = asyncio.Event()  # the collector has new deltas, or it has ended
        self.ended = asyncio.Event()

    def drop(self) -> None:
        """Gives up the reply, even if it is complete, to free its memory."""
        self.error = ApiError(
            f"replies that wait to be sent have filled {limits.UNSENT_BYTES // limits.MIB} MiB, "
            "and this one is the largest; stream it and keep reading, or ask for fewer choices, "
            "tokens or logprobs",
            status=422,
            code="reply_too_large",
        )
        self.stop(self.error)
        self.collector.clear()

    def stop(self, error: ApiError | None = None) -> None:
        """Cancels whatever still runs. Only the first call counts."""
        if self.ended.is_set():
            return
        for index in list(self._running):
            self._finish(index, "error" if error else "abort")
        self.error = error
        self.ended.set()
        self.updated.set()

    def poll(self) -> None:
        try:
            for output in self._stream.next(_NO_WAIT):
                if output.index in self._running:  # not computed before a stop string cancelled it
                    self._advance(output)
        except Exception as error:
            self.stop(as_api_error(error))
        if not self._running and not self.ended.is_set():
            self._tracker.metrics.complete(self._stats, self._inputs.n)
            self.stop()

    def _advance(self, output: _core.Output) -> None:
        index, reason = output.index, output.finish_reason
        if reason in (_core.FinishReason.ERROR, _core.FinishReason.CANCELLED):
            raise self._failure(output)
        processor = self._inputs.processors[index]
        if output.tokens or reason != _core.FinishReason.NONE:
            reasoning_before = processor.parser.reasoning_tokens
            deltas = processor.process(output)
            self.usage.reasoning += processor.parser.reasoning_tokens - reasoning_before
            self._count(output, sum(len(delta.tokens) for delta in deltas))
            self.collector.add(deltas)
            self.updated.set()
            if finish := deltas[-1].finish:
                self.finishes.add(finish)
                self._finish(index, "length" if finish == "length" else "stop")
                return
        if output.wants_mask and processor.matcher:
            self._request_mask(processor.matcher, output)

    def _finish(self, index: int, reason: FinishReason) -> None:
        self._running.remove(index)
        self._stream.cancel(index)
        self._tracker.metrics.finish(self._stats[index], reason)

    def _failure(self, output: _core.Output) -> ApiError:
        if output.error and not self._tracker.engine.stats().failure:
            # Such as a NaN. The same request would fail again, so the status invites no retry.
            return ApiError(output.error, status=422, code="generation_failed")
        return unavailable(output.error or "the engine has stopped")

    def _count(self, output: _core.Output, tokens: int) -> None:
        metrics, index = self._tracker.metrics, output.index
        self.usage.output += tokens
        if self._stats[index].first_token is None:
            self._stats[index].queue_seconds = output.queue_seconds
            self._count_reuse(index // self._inputs.n, output.cached_tokens, output.matched_tokens)
        metrics.advance(self._stats[index], tokens)
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self._stats[index].arrival
            metrics.first_token.observe(self.first_token_seconds)

    def _count_reuse(self, prompt: int, cached: int, matched: int) -> None:
        """Choices find each other's prefill in the cache, so the one that found least counts."""
        before = self._reuse.get(prompt)
        after = self._reuse[prompt] = min(before or (cached, matched), (cached, matched))
        self.usage.cached += after[0] - (before[0] if before else 0)
        self.usage.matched += after[1] - (before[1] if before else 0)

    def _request_mask(self, matcher: GrammarMatcher, output: _core.Output) -> None:
        loop = asyncio.get_running_loop()

        def send_mask() -> None:
            try:
                if output.index in self._running:
                    matcher.send_mask(self._stream, output)
            except Exception as error:
                loop.call_soon_threadsafe(self.stop, as_api_error(error))

        self._tracker.masks.submit(send_mask)
