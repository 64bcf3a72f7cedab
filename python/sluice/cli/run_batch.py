"""`sluice run-batch`: a file of requests, with no server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sluice.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, ModelArgument
from sluice.cli.request_flags import CHAT_FLAGS, media_access, template_source, template_variables
from sluice.cli.terminal import print_note
from sluice.options import EngineOptions


@ENGINE_FLAGS.passed_as("engine")
@SAMPLING_FLAGS.passed_as("sampling")
@CHAT_FLAGS.passed_as("chat")
def run_batch(
    model: ModelArgument,
    *,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="A request on each line.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="For the results.")],
    chat: dict[str, Any],
    sampling: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Answer a file in OpenAI's batch format. After an interruption, the same command resumes."""
    from sluice.batch import runner
    from sluice.server.settings import Settings

    settings = Settings(
        model_names=[model],
        sampling=sampling,
        template_variables=template_variables(chat),
        media_access=media_access(chat),
        interactive=False,
    )
    runner.run_batch(
        model, engine, settings, template_source(chat), input_file, output_file, print_note
    )
