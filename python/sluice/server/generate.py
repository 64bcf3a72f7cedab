"""The handler of every route that generates: it sends a request's deltas, streamed or whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain

from sluice.server.context import ServeContext
from sluice.server.errors import ContextOverflowError, as_api_error
from sluice.server.input_processor import EngineInputs
from sluice.server.inputs import Json
from sluice.server.protocols.base import GenerationRequest, ResponseInfo, Usage, Writer
from sluice.server.protocols.encoding import json_pieces
from sluice.server.protocols.responses import ResponsesRequest
from sluice.server.request_tracker import AsyncRequest

_MIN_GAP_SECONDS = 0.02  # between writes; tokens that come faster share one
_CHUNK_CHARACTERS = 1 << 16  # a few milliseconds of writing
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # nginx would hold events back
}


async def generate(kind: type[GenerationRequest], ctx: ServeContext) -> None:
    state = ctx.state

    def prepare(fields: Json) -> tuple[GenerationRequest, EngineInputs | ContextOverflowError]:
        body = ctx.read(kind, fields)
        try:
            source = body.whole_input(ctx.parsing)
            if (cap := state.settings.max_tokens_cap) and "max_tokens" in source.sampling:
                source.sampling["max_tokens"] = min(source.sampling["max_tokens"], cap)
            return body, state.input_processor.process(source, ctx.api_key)
        except ContextOverflowError as overflow:
            # Codex compacts its history only if it gets this error inside the stream.
            is_codex = ctx.request.headers.get("originator", "").lower().startswith("codex")
            if is_codex and body.stream and kind is ResponsesRequest:
                return body, overflow
            raise

    body, inputs = await ctx.prepare(prepare)
    if isinstance(inputs, ContextOverflowError):
        ctx.error = inputs
        writer = _writer(ctx, body, EngineInputs(1), Usage())
        await ctx.start(_EVENT_HEADERS)
        await ctx.send_piece("".join([*writer.start(), *writer.fail(inputs)]), last=True)
        return

    request = state.tracker.submit(inputs, ctx.arrival)
    try:
        send = _send_stream if body.stream else _send_whole
        await send(ctx, request, _writer(ctx, body, inputs, request.usage))
    finally:
        state.tracker.release(request)
        ctx.notes = asdict(request.usage) | {"finish": ",".join(sorted(request.finishes))}
        if request.first_token_seconds is not None:
            ctx.notes["first_token"] = f"{request.first_token_seconds:.3f}"
    state.metrics.duration.observe(time.monotonic() - ctx.arrival)


def _writer(
    ctx: ServeContext, body: GenerationRequest, inputs: EngineInputs, usage: Usage
) -> Writer:
    info = ResponseInfo(
        id=body.ID_PREFIX + ctx.id,
        model=body.model or ctx.state.settings.model_names[0],
        created=int(time.time()),
        prompts=inputs.prompts,
        echoes=inputs.echoes,
        usage=usage,
        tokenizer=ctx.state.text.tokenizer,
    )
    return body.writer(info)


async def _send_whole(ctx: ServeContext, request: AsyncRequest, writer: Writer) -> None:
    await request.ended.wait()
    if request.error:
        raise request.error
    deltas = request.collector.by_choice()

    def pieces() -> Iterator[str]:
        yield from json_pieces(writer.whole(deltas))

    is_first = True
    async for text, is_last in _chunks(ctx, pieces(), is_short=request.collector.is_short):
        if request.error:  # it was dropped meanwhile, so deltas are missing
            raise request.error
        if is_first and is_last:
            await ctx.send_json(text)
            return
        if is_first:
            await ctx.start({"content-type": "application/json"})
            is_first = False
        await ctx.send_piece(text, last=is_last)


async def _send_stream(ctx: ServeContext, request: AsyncRequest, writer: Writer) -> None:
    silence = ctx.state.settings.keep_alive_seconds
    # The status is held back for a while, so that an early failure can still have its own.
    await _wait(request.updated, silence)
    if request.error and request.first_token_seconds is None:
        raise request.error
    await ctx.start(_EVENT_HEADERS)
    try:
        await _send_events(ctx, writer.start())
        written = -silence
        while request.collector or not request.ended.is_set():
            request.updated.clear()
            is_short = request.collector.is_short
            events = chain.from_iterable(map(writer.write, request.collector.take()))
            if await _send_events(ctx, events, is_short=is_short):
                written = time.monotonic()
            elif time.monotonic() >= written + silence:
                await _send_events(ctx, writer.keep_alive())
                written = time.monotonic()
            if request.collector.is_short and not request.ended.is_set():
                if not request.collector:
                    await _wait(request.updated, written + silence - time.monotonic())
                await _wait(request.ended, written + _MIN_GAP_SECONDS - time.monotonic())
        ctx.error = request.error
    except Exception as error:
        ctx.error = as_api_error(error)
    await _send_events(ctx, writer.fail(ctx.error) if ctx.error else writer.end())
    await ctx.send_piece("", last=True)


async def _send_events(ctx: ServeContext, pieces: Iterable[str], *, is_short: bool = True) -> bool:
    """Returns whether there were any."""
    any_sent = False
    async for text, _ in _chunks(ctx, iter(pieces), is_short=is_short):
        if text:
            await ctx.send_piece(text)
            any_sent = True
    return any_sent


async def _chunks(
    ctx: ServeContext, pieces: Iterator[str], *, is_short: bool
) -> AsyncIterator[tuple[str, bool]]:
    """Text to send, and whether it is the last. The event loop itself writes only a little."""
    is_last = False
    if is_short:
        text, is_last = _gather(pieces)
        yield text, is_last
    loop = asyncio.get_running_loop()
    while not is_last:
        text, is_last = await loop.run_in_executor(ctx.state.writers, _gather, pieces)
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
