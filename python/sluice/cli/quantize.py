"""`sluice quantize`: a W8A8 or W4A8 checkpoint, in the compressed-tensors format."""

import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from sluice import _core
from sluice.cli.flags import HUB_FLAGS, ModelArgument
from sluice.cli.terminal import printable
from sluice.locate import locate_source
from sluice.options import EngineOptions
from sluice.progress import loading_bar
from sluice.units import format_bytes


@HUB_FLAGS.passed_as("hub_options")
def quantize(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(help="The folder to make, or an empty one to fill.")],
    *,
    to: Annotated[Literal["w8a8", "w4a8"], typer.Option(help="w4a8 has 4-bit routed experts.")],
    rotate: Annotated[
        bool,
        typer.Option(help="Rotate as --quantize does: more accurate, but only for sluice."),
    ] = False,
    hub_options: EngineOptions,
) -> None:
    """Write a quantised copy of a model, which other engines read too."""
    source = locate_source(model, hub_options)
    # As exceptions, these unwind the conversion, which removes its unfinished folder.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit)
    with loading_bar("Converting") as progress:
        _core.quantize_checkpoint(source, out, to, rotate, progress)
    size = sum(shard.stat().st_size for shard in out.resolve().glob("*.safetensors"))
    print(f"Wrote {printable(str(out))}, with {format_bytes(size)} of weights.")


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)
