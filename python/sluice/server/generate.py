"""The handler of every route that generates: it sends a job's deltas as a stream or as a whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain

from sluice.server.errors import ContextOverflowError, as_api_error
from sluice.server.events import Reply, Usage
from sluice.server.exchange import Exchange
from sluice.server.job import Job
from sluice.server.prepare import Batch
from sluice.server.protocols.base import GenerationBody, Writer
from sluice.server.protocols.encoding import json_pieces
from sluice.server.protocols.responses import ResponsesBody
from sluice.server.request import Json

_SHORTEST_GAP_SECONDS = 0.02  # between writes; tokens that come faster share one
_CHUNK_CHARACTERS = 1 << 16  # a few milliseconds of writing


async def generate(kind: type[GenerationBody], exchange: Exchange) -> None:
    service = exchange.service

    def prepare(fields: Json) -> tuple[GenerationBody, Batch | ContextOverflowError]:
        body = exchange.read(kind, fields)
        try:
            request = body.request(exchange.reading)
            request.cache_salt = body.cache_salt
            if (cap := service.settings.max_tokens_cap) and "max_tokens" in request.sampling:
                request.sampling["max_tokens"] = min(request.sampling["max_tokens"], cap)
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
        await exchange.send_piece("".join([*writer.start(), *writer.fail(batch)]), last=True)
        return

    job = service.dispatcher.submit(batch, exchange.arrival)
    try:
        send = _send_stream if body.stream else _send_whole
        await send(exchange, job, _writer(exchange, body, batch, job.usage))
    finally:
        service.dispatcher.release(job)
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
    deltas = job.backlog.by_choice()

    def pieces() -> Iterator[str]:
        yield from json_pieces(writer.whole(deltas))

    is_first = True
    async for text, is_last in _chunks(exchange, pieces(), is_short=job.backlog.is_short):
        if job.error:  # it was dropped meanwhile, so deltas are missing
            raise job.error
        if is_first and is_last:
            await exchange.send_json(text)
            return
        if is_first:
            await exchange.start_json()
            is_first = False
        await exchange.send_piece(text, last=is_last)


async def _send_stream(exchange: Exchange, job: Job, writer: Writer) -> None:
    silence = exchange.service.settings.keep_alive_seconds
    # The status is held back for a while, so that an early failure can still have its own.
    await _wait(job.news, silence)
    if job.error and job.first_token_seconds is None:
        raise job.error
    await exchange.start_events()
    try:
        await _send_events(exchange, writer.start())
        written = -silence
        while job.backlog or not job.ended.is_set():
            job.news.clear()
            is_short = job.backlog.is_short
            events = chain.from_iterable(map(writer.write, job.backlog.take()))
            if await _send_events(exchange, events, is_short=is_short):
                written = time.monotonic()
            elif time.monotonic() >= written + silence:
                await _send_events(exchange, writer.keep_alive())
                written = time.monotonic()
            if job.backlog.is_short and not job.ended.is_set():
                if not job.backlog:
                    await _wait(job.news, written + silence - time.monotonic())
                await _wait(job.ended, written + _SHORTEST_GAP_SECONDS - time.monotonic())
        exchange.error = job.error
    except Exception as error:
        exchange.error = as_api_error(error)
    await _send_events(exchange, writer.fail(exchange.error) if exchange.error else writer.end())
    await exchange.send_piece("", last=True)


async def _send_events(exchange: Exchange, pieces: Iterable[str], *, is_short: bool = True) -> bool:
    """Returns whether there were any."""
    any_sent = False
    async for text, _ in _chunks(exchange, iter(pieces), is_short=is_short):
        if text:
            await exchange.send_piece(text)
            any_sent = True
    return any_sent


async def _chunks(
    exchange: Exchange, pieces: Iterator[str], *, is_short: bool
) -> AsyncIterator[tuple[str, bool]]:
    """Text to send, and whether it is the last. The event loop itself writes only a little."""
    is_last = False
    if is_short:
        text, is_last = _gather(pieces)
        yield text, is_last
    loop = asyncio.get_running_loop()
    while not is_last:
        text, is_last = await loop.run_in_executor(exchange.service.writers, _gather, pieces)
        yield text, is_last


def _gather(pieces: Iterator[str]) -> tuple[str, bool]:
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _CHUNK_CHARACTERS:
            return "".join(taken), False
    return "".join(taken), True


async def _wait(event: asyncio.Event, seconds: float) -> None:
    if seconds > 0:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
