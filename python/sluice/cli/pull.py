"""`sluice pull`: a download, for a later run or for another machine."""

from typing import Annotated

import typer

from sluice.cli.flags import HUB_FLAGS, ModelArgument
from sluice.locate import locate_model
from sluice.options import EngineOptions


@HUB_FLAGS.passed_as("options")
def pull(
    model: ModelArgument,
    *,
    language_model_only: Annotated[
        bool, typer.Option(help="Leave out a separate vision tower.")
    ] = False,
    options: EngineOptions,
) -> None:
    """Download a model, even one too large to run here, and print its path."""
    options["language_model_only"] = language_model_only
    options["device_memory"] = "1024TiB"
    print(locate_model(model, options))
