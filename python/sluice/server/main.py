"""The life of the serving process: load, warm up, serve, drain."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from sluice import _core
from sluice.errors import CheckpointError, PlanError, RequestError
from sluice.generation import MAX_WAIT
from sluice.locate import locate_model
from sluice.options import EngineOptions, core_options
from sluice.progress import loading_bar
from sluice.server.connections import raise_descriptor_limit
from sluice.server.errors import ApiError
from sluice.server.inputs import AnswerFormat, Conversation, GenerateInput, Json, Prompts
from sluice.server.listener import Listener, is_loopback, reserve_port
from sluice.server.protocols.fields import Sampling
from sluice.server.settings import Settings
from sluice.server.state import ServerState
from sluice.text.processor import TextProcessor
from sluice.units import format_bytes, format_parameters

_EXIT_SECONDS = 30  # for the step in flight and the worker threads, once requests have ended

logger = logging.getLogger(__name__)


def serve(
    model: str,
    options: EngineOptions,
    settings: Settings,
    *,
    host: str,
    port: int,
    chat_template: str | None,
    notes: Sequence[str] = (),
    log_level: str = "INFO",
) -> None:
    """`notes` are for the log."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("sluice").setLevel(log_level)
    logging.getLogger(Listener.__module__).setLevel(logging.INFO)  # scripts wait for "Ready"
    check_defaults(settings)
    # Under mpirun every rank runs this, and all but the first stay inside the Engine.
    is_front = _core.launcher_rank(core_options(options)) == 0
    listening = reserve_port(host, port) if is_front else None
    for note in notes if is_front else ():
        logger.info("%s", note)
    raise_descriptor_limit()

    path = locate_model(model, options)
    text = TextProcessor(path, chat_template)
    template = chat_template or text.config.chat_templates().get("default", "")
    tokenizer_info = text.config.special_tokens() | {"chat_template": template}
    settings = replace(settings, tokenizer_info=tokenizer_info)
    if is_front:
        logger.info("Loading %s", path)
    with loading_bar() as progress:
        engine = _core.Engine(os.fspath(path), core_options(options), progress)
    assert listening
    with closing(engine), listening:
        plan = json.loads(engine.plan_json())
        if plan["sampling"]["max_tokens"] and not settings.checkpoint_limits_tokens:
            no_limit = {"max_tokens": engine.max_model_len()}
            settings = replace(settings, sampling={**no_limit, **settings.sampling})
        _log_plan(plan, settings)
        if settings.allowed_hosts or not is_loopback(listening):  # others can reach it
            settings = _without_path(settings, model)
        if is_loopback(listening):
            settings = replace(settings, allowed_hosts=[*settings.allowed_hosts, host])
        elif not settings.api_keys:
            logger.warning("Anyone who can reach %s can use the model; see --api-key", host)
        asyncio.run(_run(engine, text, settings, listening))


def check_defaults(settings: Settings) -> None:
    try:
        Sampling.read(dict(settings.sampling))
    except ApiError as error:
        raise PlanError(f"the default for {error.message}") from None


def _without_path(settings: Settings, model: str) -> Settings:
    """/v1/models and /metrics show the model's name, which by default may be a local path."""
    if list(settings.model_names) != [model] or not os.path.isabs(model):
        return settings
    name = os.path.basename(os.path.normpath(model))
    logger.info("The model is listed as %s; see --served-model-name", name)
    return replace(settings, model_names=[name], unlisted_names=[model])


async def _run(
    engine: _core.Engine, text: TextProcessor, settings: Settings, port: socket.socket
) -> None:
    state = ServerState(engine, text, settings)
    _warm_up(state)
    listener = Listener(state, port)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, listener.stop)
    gc.freeze()  # what has been loaded need never be scanned again
    sys.setswitchinterval(0.001)  # so long does each write wait while a worker thread runs Python
    await listener.serve()
    signal.alarm(_EXIT_SECONDS)  # a stalled engine must not keep the process alive


def _warm_up(state: ServerState) -> None:
    """Does what the first request would otherwise pay for, and tries the server's defaults."""
    greeting = Conversation(
        messages=[{"role": "user", "content": "Hello"}], answer=AnswerFormat(None, "the format")
    )
    try:
        state.input_processor.process(GenerateInput(source=greeting, sampling={}))
    except (ApiError, CheckpointError, RequestError) as error:
        logger.warning("A short chat with a JSON answer fails: %a", str(error))

    prompt = [0] * min(16, state.max_model_len - 1)
    request = GenerateInput(source=Prompts(items=[prompt]), sampling={"max_tokens": 2})
    try:
        stream = state.tracker.engine.submit(state.input_processor.process(request).requests)
    except (ApiError, RequestError) as error:
        raise PlanError(f"a trial request was refused: {error}") from None
    finished = False
    while not finished:
        for output in stream.next(MAX_WAIT):
            finished = output.finish_reason != _core.FinishReason.NONE
            if output.error:
                logger.warning("A trial request failed: %s", output.error)


def _log_plan(plan: Json, settings: Settings) -> None:
    model = plan["model"]
    size = format_parameters(model["parameters"])
    memory = format_bytes(plan["memory"]["total_bytes"])
    logger.info("Loaded %s with %s parameters, in %s", model["type"], size, memory)
    for section in ("device", "moe", "vision", "limits"):
        if chosen := [f"{k}={v}" for k, v in plan[section].items() if v is not None]:
            logger.info("Plan for %s: %s", section, " ".join(chosen))
    if not plan["vision"]["enabled"]:
        logger.info("No images are taken: %s", plan["reasons"]["vision.enabled"])
    # The engine takes a filter to mean sampling, even if the checkpoint is greedy.
    has_filter = not settings.sampling.keys().isdisjoint({"top_k", "top_p", "min_p"})
    temperature = plan["sampling"]["temperature"] or int(has_filter)
    sampling = {**plan["sampling"], "temperature": temperature, **settings.sampling}
    defaults = (f"{name}={value!a}" for name, value in sampling.items() if value is not None)
    logger.info("Sampling, unless a request says otherwise: %s", " ".join(defaults))
    for warning in plan["warnings"]:
        logger.warning("%s", warning)
