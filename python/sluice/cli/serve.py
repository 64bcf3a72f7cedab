"""`sluice serve`: OpenAI's and Anthropic's APIs over HTTP."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from sluice.cli.flags import ENGINE_FLAGS, MODEL_HELP, SAMPLING_FLAGS
from sluice.cli.vllm_flags import VLLM_FLAGS, translate
from sluice.errors import PlanError
from sluice.files import read_text
from sluice.options import EngineOptions


class Images(StrEnum):
    REFUSE = "refuse"
    PLACEHOLDER = "placeholder"


@VLLM_FLAGS.passed_as("vllm")
@ENGINE_FLAGS.passed_as("engine")
@SAMPLING_FLAGS.passed_as("sampling")
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="SLUICE_API_KEY", help="A key that clients need. Can be repeated."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in the API, instead of MODEL. Can be repeated."),
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use instead of the checkpoint's template.")
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first, unless a request says.")
    ] = None,
    thinking_budget: Annotated[
        int | None, typer.Option(min=0, help="The most thinking tokens, unless a request says.")
    ] = None,
    images: Annotated[
        Images, typer.Option(help="Refuse requests with images, or put a note in place of each.")
    ] = Images.REFUSE,
    max_queued_requests: Annotated[
        int, typer.Option(min=0, max=1 << 20, help="Sequences that may wait; more get a 429.")
    ] = 1024,
    stall_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds of one step after which /health fails.")
    ] = 300,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests have to finish after SIGTERM.")
    ] = 30,
    sampling: dict[str, Any],
    engine: EngineOptions,
    vllm: dict[str, Any],
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Sampling flags set the defaults of requests."""
    variables = translate(vllm, engine)
    if thinking is not None:
        variables["enable_thinking"] = thinking
    if not all(map(str.strip, api_key or ())):
        raise PlanError("--api-key is empty")
    engine["max_queued_requests"] = max_queued_requests
    template = None if chat_template is None else read_text(chat_template)

    from sluice.server import main
    from sluice.server.settings import Settings

    settings = Settings(
        model_names=served_model_name or [model],
        api_keys=[key.strip() for key in api_key or ()],
        image_placeholders=images == Images.PLACEHOLDER,
        sampling=sampling,
        template_variables=variables,
        thinking_budget=thinking_budget,
        stall_seconds=stall_timeout,
        shutdown_seconds=shutdown_timeout,
    )
    main.serve(model, engine, settings, host=host, port=port, chat_template=template)
