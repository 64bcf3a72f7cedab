"""The handler of every route that generates: it sends a job's deltas as a stream or as a whole."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

from sluice.server.errors import ContextOverflowError, as_api_error
from sluice.server.events import Delta, Reply, Usage
from sluice.server.exchange import Exchange
from sluice.server.job import Job
from sluice.server.prepare import Batch
from sluice.server.protocols.base import GenerationBody, Writer, to_json
from sluice.server.protocols.responses import ResponsesBody
from sluice.server.request import Json

_SHORTEST_GAP_SECONDS = 0.02  # between writes; tokens that come faster share one
_MOST_INLINE = 128  # deltas and logprobs that the event loop writes out by itself


async def generate(kind: type[GenerationBody], exchange: Exchange) -> None:
    service = exchange.service

    def prepare(fields: Json) -> tuple[GenerationBody, Batch | ContextOverflowError]:
        body = exchange.read(kind, fields)
        try:
            request = body.request(exchange.reading)
            request.cache_salt = body.cache_salt
            return body, service.preparer.batch(request, exchange.api_key)
        except ContextOverflowError as overflow:
            # Codex compacts its history only if it gets this error inside the stream.
            is_codex = exchange.request.headers.get("originator", "").lower().startswith("codex")
            if is_codex and body.stream and kind is ResponsesBody:
                return body, overflow
            raise

    body, batch = await exchange.prepare(prepare)
    if isinstance(batch, ContextOverflowError):
        exchange.error = batch
        writer = _writer(exchange, body, Batch(1), Usage())
        await exchange.start_events()
        await exchange.send_events(writer.start() + writer.fail(batch), last=True)
        return

    job = service.dispatcher.submit(batch, exchange.arrival)
    try:
        send = _send_stream if body.stream else _send_whole
        await send(exchange, job, _writer(exchange, body, batch, job.usage))
    finally:
        job.stop()
        exchange.notes = asdict(job.usage) | {"finish": ",".join(sorted(job.finishes))}
        if job.first_token_seconds is not None:
            exchange.notes["first_token"] = f"{job.first_token_seconds:.3f}"
    service.metrics.duration.observe(time.monotonic() - exchange.arrival)


def _writer(exchange: Exchange, body: GenerationBody, batch: Batch, usage: Usage) -> Writer:
    reply = Reply(
        id=body.ID_PREFIX + exchange.id,
        model=body.model or exchange.service.settings.model_names[0],
        created=int(time.time()),
        prompts=batch.prompts,
        echoes=batch.echoes,
        usage=usage,
        tokenizer=exchange.service.text.tokenizer,
    )
    return body.writer(reply)


async def _send_whole(exchange: Exchange, job: Job, writer: Writer) -> None:
    await job.ended.wait()
    if job.error:
        raise job.error
    await exchange.send_json(
        await _render(lambda deltas: to_json(writer.whole(deltas)), job.take())
    )


async def _send_stream(exchange: Exchange, job: Job, writer: Writer) -> None:
    silence = exchange.service.settings.keep_alive_seconds
    # The status is held back for a while, so that an early failure can still have its own.
    await _wait(job.news, silence)
    if job.error and job.first_token_seconds is None:
        raise job.error
    await exchange.start_events()
    try:
        text, written = writer.start(), -silence
        while True:
            ended = job.ended.is_set()
            text += await _render(lambda new: "".join(map(writer.write, new)), job.take())
            if ended:
                break
            if text or time.monotonic() >= written + silence:
                await exchange.send_events(text or writer.keep_alive())
                text, written = "", time.monotonic()
            await _wait(job.news, written + silence - time.monotonic())
            await _wait(job.ended, written + _SHORTEST_GAP_SECONDS - time.monotonic())
        exchange.error = job.error
    except Exception as error:
        text, exchange.error = "", as_api_error(error)
    text += writer.fail(exchange.error) if exchange.error else writer.end()
    await exchange.send_events(text, last=True)


async def _render(write: Callable[[Sequence[Delta]], str], deltas: Sequence[Delta]) -> str:
    if sum(1 + len(delta.prompt_logprobs) for delta in deltas) > _MOST_INLINE:
        return await asyncio.to_thread(write, deltas)
    return write(deltas)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if seconds > 0:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
