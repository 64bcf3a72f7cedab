"""The `sluice` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sluice.cli.argument_parser import FlexibleCommand
from sluice.cli.balance import balance
from sluice.cli.bench import bench
from sluice.cli.bench_moe import bench_moe
from sluice.cli.bench_serve import bench_serve
from sluice.cli.chat import chat
from sluice.cli.eval import evaluate
from sluice.cli.plan import plan
from sluice.cli.pull import pull
from sluice.cli.quantize import quantize
from sluice.cli.run import run
from sluice.cli.run_batch import run_batch
from sluice.cli.selftest import selftest
from sluice.cli.serve import serve
from sluice.cli.serve_args import ServeCommand
from sluice.cli.terminal import print_error
from sluice.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
for command in (
    run,
    chat,
    serve,
    run_batch,
    plan,
    pull,
    quantize,
    balance,
    bench,
    bench_moe,
    selftest,
):
    app.command(cls=ServeCommand if command is serve else FlexibleCommand)(command)
app.command("bench serve", cls=FlexibleCommand)(bench_serve)
app.command("eval", cls=FlexibleCommand)(evaluate)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"sluice {version('sluice')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run Qwen3.5-class models straight from their published checkpoints."""


def main() -> None:
    # A model can write any character, whatever the locale can show.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # A prompt saved on Windows must not bring its byte-order mark and carriage returns along.
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    words = sys.argv[1:]
    if words[:2] == ["bench", "serve"]:
        words[:2] = ["bench serve"]
    try:
        app(words, prog_name="sluice")
    except (Error, OSError, UnicodeDecodeError) as error:
        print_error(error)
        sys.exit(1)
