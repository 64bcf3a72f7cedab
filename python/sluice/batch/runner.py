"""Answers a batch by calling the server's routes in this process, with no socket between."""

import asyncio
import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from starlette.types import ASGIApp, Message

from sluice import _core
from sluice.batch.journal import Journal
from sluice.batch.lines import Line, read_lines
from sluice.errors import DeviceError, Error
from sluice.files import refuse_to_overwrite
from sluice.locate import locate_model
from sluice.options import EngineOptions, choice_seed, core_options
from sluice.progress import loading_bar, progress_bar
from sluice.server import limits
from sluice.server.app import make_app
from sluice.server.inputs import Json
from sluice.server.main import check_defaults
from sluice.server.settings import Settings
from sluice.server.state import ServerState
from sluice.text.processor import TextProcessor

# The options that change answers. A job may resume with other values of the rest.
_DECISIVE_OPTIONS = (
    *("revision", "quantize", "hf_overrides", "dispatch_dtype", "expert_device"),
    *("max_model_len", "language_model_only", "max_image_pixels"),
)
_TOO_BUSY = 429


def run_batch(
    model: str,
    options: EngineOptions,
    settings: Settings,
    chat_template: str | None,
    source: Path,
    output: Path,
    report: Callable[[str], None],
) -> None:
    check_defaults(settings)
    if _core.launcher_rank(core_options(options)) > 0:
        _load(locate_model(model, options), options)  # under mpirun, this serves the first rank
    refuse_to_overwrite(output, [source])
    if output.exists() and not output.is_file():
        raise Error(f"cannot write {output}: it is not a regular file")
    decisive = {name: value for name, value in options.items() if name in _DECISIVE_OPTIONS}
    described = {"model": os.path.realpath(model) if os.path.exists(model) else model, **decisive}
    described |= {
        **settings.sampling,
        **settings.template_variables,
        "chat_template": chat_template,
    }
    try:
        with closing(Journal(Path(os.path.realpath(output)))) as journal:
            journal.begin(read_lines(source), json.dumps(described, sort_keys=True))
            done, failed = journal.counts()
            if failed == journal.total:
                cause = f"; {journal.first_error()}" if failed else ""
                raise Error(f"{source} holds no request in OpenAI's batch format{cause}")
            if done > failed:
                report(f"Resuming after {done} of {journal.total} lines.")
            path = locate_model(model, options)
            text = TextProcessor(path, chat_template)
            with closing(_load(path, options)) as engine:
                asyncio.run(_answer_all(engine, text, settings, journal))
            done, failed = journal.counts()
            failures = f"; {failed} failed, first {journal.first_error()}" if failed else ""
            journal.finish()
            report(f"Wrote {done} lines to {output}{failures}")
    except sqlite3.Error as error:
        raise Error(f"cannot keep the job in {output}.partial: {error}") from None


def _load(path: Path, options: EngineOptions) -> _core.Engine:
    with loading_bar() as progress:
        return _core.Engine(os.fspath(path), core_options(options), progress)


async def _answer_all(
    engine: _core.Engine, text: TextProcessor, settings: Settings, journal: Journal
) -> None:
    plan = json.loads(engine.plan_json())
    for warning in plan["warnings"]:
        logging.getLogger(__name__).warning("%s", warning)
    sequences = plan["limits"]["max_num_seqs"] * plan["device"]["ep_size"]
    state = ServerState(engine, text, settings)
    app, done = make_app(state, on_loopback=False), journal.counts()[0]

    async def work(lines: Iterator[Line]) -> None:
        nonlocal done
        for line in lines:
            status, reply = await _answer(app, line, settings.sampling.get("seed"))
            if failure := engine.stats().failure:  # no fault of the line's, so it stays pending
                raise DeviceError(failure)
            journal.record(line, line.output(status, reply), failed=status != 200)
            done += 1
            progress(done, journal.total)

    with closing(state), progress_bar("Answering", " lines") as progress:
        lines = journal.pending()
        workers = min(2 * sequences, limits.PREPARING_REQUESTS)
        await asyncio.gather(*(work(lines) for _ in range(workers)))


async def _answer(app: ASGIApp, line: Line, seed: int | None) -> tuple[int, Json]:
    """A line's `model` may be anyone's. Its seed must not depend on the order of answering."""
    body = (line.body or {}) | {"model": None, "stream": False}
    if seed is not None and body.get("seed") is None:
        body["seed"] = choice_seed(seed, 1 + zlib.crc32(ascii(line.custom_id).encode()))
    while True:
        status, reply = await _post(app, line.url, json.dumps(body, ensure_ascii=False).encode())
        if status != _TOO_BUSY:
            return status, reply
        await asyncio.sleep(1)


async def _post(app: ASGIApp, path: str, body: bytes) -> tuple[int, Json]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await app(scope, incoming.get, send)
    start, *pieces = sent
    return start["status"], json.loads(b"".join(piece["body"] for piece in pieces))
