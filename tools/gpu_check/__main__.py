"""Checks and times the CUDA back end on this machine's GPU, and writes one table.

It runs from the folder that `make gpu-kit` prepares, and needs no network and no compiler. Each
stage has its own deadline, and a failure stops no other. The exit status is 1 if a stage fails. A
missed target shows only in the table.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import astuple
from pathlib import Path

from http_server import check_server
from speed import time_model, time_moe_layer
from stages import PACKAGE, Command, Row, Runner, Stage, StageError

EMULATED_SLOWDOWN = 10
MEMCHECK = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
# The driver then compiles the sm_80 PTX, so that a Hopper runs the other GPUs' kernels.
SM80 = {"CUDA_FORCE_PTX_JIT": "1"}


def check(
    *commands: str, under: Command = (), environment: Mapping[str, str] | None = None
) -> Callable[[Runner, str], list[Row]]:
    """Of sluice_gpu_check. An emulated GPU takes the tiny size in place of the full one."""

    def run(runner: Runner, title: str) -> list[Row]:
        for command in commands:
            words = (command.replace("full", "tiny") if runner.emulated else command).split()
            runner.run([*under, PACKAGE / "sluice_gpu_check", *words], environment)
        passed = sum(line.startswith("ok ") for line in runner.lines())
        return [Row(title, f"{passed} passed", "all", "ok")]

    return run


# The most telling come first.
STAGES = [
    Stage("ops", "Ops against the reference", 30, check("ops")),
    Stage("model", "Tiny model against the CPU", 20, check("model tiny")),
    Stage("eager", "  with no graphs", 20, check("model tiny --enforce-eager")),
    Stage("serial", "  with no overlap", 20, check("model tiny --no-overlap-launches")),
    Stage("serving", "Speculation, prefix cache and switches", 20, check("serving")),
    Stage("model-35b", "Four 35B layers against the CPU", 120, check("model full"), True),
    Stage("speed", "W8A8", 120, time_model),
    Stage("http", "HTTP server against the CPU's", 40, check_server),
    Stage("batches", "MoE layer, bits across batches", 30, check("moe tiny", "moe full")),
    Stage("ranks", "MoE layer, bits across ranks", 40, check("ranks full")),
    Stage("ipc", "Two processes on one GPU", 30, check("ipc")),
    Stage("memcheck", "Ops under compute-sanitizer", 90, check("ops", under=MEMCHECK), True),
    Stage("sm80", "The sm80 kernels", 90, check("ops", "model tiny", environment=SM80), True),
    Stage("moe-speed", "MoE layer", 150, time_moe_layer, True),
]


def telling_lines(log: list[str]) -> list[str]:
    """The first of the failed checks and sanitizer reports, or else the end."""
    return [line for line in log if line.startswith(("FAIL ", "========= "))][:10] or log[-10:]


def run_stage(stage: Stage, folder: Path, emulated: bool) -> list[Row]:
    start = time.monotonic()
    seconds = stage.seconds * (EMULATED_SLOWDOWN if emulated else 1)
    runner = Runner(folder / f"{stage.name}.log", start + seconds, emulated)
    runner.log.write_text("")
    evidence = []
    try:
        rows = stage.run(runner, stage.title)
    except Exception as error:
        if not isinstance(error, StageError):
            with runner.log.open("a") as log:
                traceback.print_exc(file=log)
        rows = [Row(stage.title, f"{error}; see {runner.log.name}", verdict="FAILED")]
        evidence = telling_lines(runner.lines())
    heading = f"{stage.name}: {time.monotonic() - start:.0f} s"
    print(heading, *(line[:200] for line in evidence), sep="\n  ", flush=True)
    return rows


def format_table(rows: list[Row]) -> str:
    lines = [astuple(row) for row in [Row("Stage", "Result", "Target", "Verdict"), *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def main() -> int:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(prog="python3 KIT", description=__doc__)
    parser.add_argument("folder", type=Path, help="for table.txt, and a log of each stage")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the stages to run")
    parser.add_argument("--emulated", action="store_true", help="for `make gpu-rehearsal`")
    arguments = parser.parse_args()
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    rows: list[Row] = []
    for stage in STAGES:
        if stage.name in arguments.only and not (stage.needs_hardware and arguments.emulated):
            rows += run_stage(stage, arguments.folder, arguments.emulated)
            (arguments.folder / "table.txt").write_text(format_table(rows))
    print("\n" + format_table(rows), end="")
    return 1 if any(row.verdict == "FAILED" for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
