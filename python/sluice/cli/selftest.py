"""`sluice selftest`: this machine's kernels against the reference."""

import io
import json
import platform
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from sluice import _core
from sluice.cli.flags import DEVICE_FLAGS
from sluice.cli.terminal import die_on_interrupt, print_table, printable
from sluice.errors import DeviceError, Error
from sluice.locate import locate_model
from sluice.options import EngineOptions, core_options
from sluice.progress import loading_bar

_REPORT = Path("sluice-selftest.txt")
_PATHS: dict[str, EngineOptions] = {
    "fused": {"moe": "fused"},
    "unfused, stock operators": {"moe": "unfused", "custom_kernels": False},
}


@DEVICE_FLAGS.passed_as("engine")
def selftest(
    *,
    ep_size: Annotated[
        int | None, typer.Option(help="Also check and time both MoE paths on this many ranks.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Time this model, and not four layers of the 35B's shape.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help=f"Save the results here. With --ep-size: {_REPORT}.")
    ] = None,
    engine: EngineOptions,
) -> None:
    """Check every op on this machine's device against the reference."""
    die_on_interrupt()
    engine["ep_size"] = ep_size
    results = _core.run_selftest(core_options(engine))
    with redirect_stdout(io.StringIO()) as checks:
        _print_checks(results)
    print(checks.getvalue(), end="", flush=True)
    with redirect_stdout(io.StringIO()) as timings:
        failures = _print_timings(model, engine) if ep_size else 0
    print(timings.getvalue(), end="")
    if report or ep_size:
        _core.replace_file(report or _REPORT, checks.getvalue() + timings.getvalue())
        print(printable(f"\nWrote {report or _REPORT}."), flush=True)
    count = len(results.checks)
    if failed := sum(not check.passed for check in results.checks):
        raise DeviceError(f"{failed} of {count} checks failed on {results.device}")
    if failures:
        raise DeviceError(f"{failures} of the paths could not be timed on {results.device}")
    print(f"\nAll {count} checks passed on {results.device}.")


def _print_checks(results: _core.SelftestReport) -> None:
    print(f"sluice {version('sluice')} on {platform.platform()}")
    print(printable(results.facts), end="\n\n")
    print_table(
        (
            (
                check.name,
                "" if check.failure else f"{check.error:.1e}",
                f"{check.limit:.1e}",
                "ok" if check.passed else "FAILED",
            )
            for check in results.checks
        ),
        header=("Op", "Error", "Limit", "Result"),
    )
    for check in results.checks:
        if check.failure:
            print(printable(f"\n{check.name}: {check.failure}"))


def _print_timings(model: str | None, engine: EngineOptions) -> int:
    """Returns the number of paths that failed."""
    benchmark = _core.BenchmarkOptions()
    if model is None:
        benchmark.shape, benchmark.layers = "qwen3.5-35b-a3b", 4
        engine = engine | {"quantize": "w8a8"}
    else:
        benchmark.model = locate_model(model, engine)
    rows = []
    for path, options in _PATHS.items():
        try:
            with loading_bar() as progress:
                [text] = _core.run_benchmarks([benchmark], core_options(engine | options), progress)
        except Error as error:
            print(printable(f"\n{path}: {error}"))
            continue
        result = json.loads(text)
        rows.append((path, f"{result['prefill_tok_s']:.1f}", f"{result['decode_tok_s']:.1f}"))
    print()
    print_table(rows, header=("Path", "Prefill tokens/s", "Decode tokens/s"))
    return len(_PATHS) - len(rows)
