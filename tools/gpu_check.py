"""Builds the CUDA back end, checks it and times it on this machine's GPU, and prints one table.

Needs nvcc, CMake, PyTorch and the nlohmann-json headers, and no network. The exit status is 1 if
the build or a check fails. A benchmark that fails or misses its target shows only in the table.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

CHECKS = {
    "ops": ("Ops against the reference", ["ops"]),
    "memcheck": ("Ops under compute-sanitizer", ["ops"]),
    "model-tiny": ("Tiny model against the CPU", ["model", "tiny"]),
    "model-full": ("Four 35B layers against the CPU", ["model", "full"]),
    "moe-tiny": ("Tiny MoE layer, bits across batches", ["moe", "tiny"]),
    "moe-full": ("35B MoE layer, bits across batches", ["moe", "full"]),
    "ranks": ("35B MoE layer, bits across ranks", ["ranks", "full"]),
}

LEAST_MOE_SPEEDUP = 1.5
LEAST_SHARE_OF_BANDWIDTH = 0.7
MOST_BANDWIDTH_BOUND_TOKENS = 512

Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    target: str = ""
    verdict: str = ""


class StepError(Exception):
    """A command failed, or gave no usable answer."""


def telling_lines(log: list[str]) -> list[str]:
    """The first of the failed checks, sanitizer reports and compiler errors, or else the end."""
    marks = ("FAIL  ", "========= ", "error:")
    return [line for line in log if any(mark in line for mark in marks)][:15] or log[-15:]


class Runner:
    """Runs commands within one overall time limit, and keeps what each prints."""

    def __init__(self, build: Path, logs: Path, seconds: float) -> None:
        self.build = build
        self.logs = logs
        self.deadline = time.monotonic() + seconds

    def run(self, step: str, command: Sequence[str | Path]) -> list[str]:
        """Returns the lines of output."""
        log = self.logs / f"{step}.log"
        start = time.monotonic()
        with log.open("w") as output:
            failure = self.execute(command, output.fileno())
        lines = log.read_text(errors="replace").splitlines()
        status = f"{step}: {failure or 'done'} ({time.monotonic() - start:.0f} s)\n"
        evidence = telling_lines(lines) if failure else []
        # In one write, since steps run side by side.
        print(status + "".join(f"  {line[:200]}\n" for line in evidence), end="", flush=True)
        if failure:
            raise StepError(f"{failure}; see {log.name}")
        return lines

    def execute(self, command: Sequence[str | Path], output: int) -> str | None:
        """Returns what went wrong, if anything did."""
        if time.monotonic() >= self.deadline:
            return "no time left"
        try:
            process = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
        except OSError as error:
            return f"cannot run {Path(command[0]).name}: {error.strerror}"
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return f"exit status {status}" if status != 0 else None

    def run_for_json(self, step: str, command: Sequence[str | Path]) -> Record:
        text = "\n".join(["", *self.run(step, command)])
        try:
            report: Record = json.JSONDecoder().raw_decode(text, text.index("\n{") + 1)[0]
        except ValueError:
            raise StepError(f"no JSON in {step}.log") from None
        return report


def build(runner: Runner, json_include: Path | None) -> list[Row]:
    start = time.monotonic()
    configure: list[str | Path] = ["cmake", "-S", ROOT, "-B", runner.build]
    configure += ["-DSLUICE_BUILD_GPU_CHECK=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    if shutil.which("ninja"):
        configure.append("-GNinja")
    if json_include:
        configure.append(f"-DCMAKE_INCLUDE_PATH={json_include.resolve()}")
    runner.run("configure", configure)
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    targets = ["--target", "sluice_gpu_check", "sluice_cuda_moe_bench"]
    runner.run("build", ["cmake", "--build", runner.build, jobs, *targets])
    return [Row("Build", f"{time.monotonic() - start:.0f} s", verdict="ok")]


def check(runner: Runner, step: str) -> list[Row]:
    title, arguments = CHECKS[step]
    command: list[str | Path] = [runner.build / "sluice_gpu_check", *arguments]
    if step == "memcheck":
        command = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", *command]
    counts = [line for line in runner.run(step, command) if line.endswith(" passed")]
    if not counts:
        raise StepError(f"nothing was checked; see {step}.log")
    return [Row(title, counts[-1], "all", "ok")]


def against_target(name: str, result: str, value: float, least: float, style: str) -> Row:
    return Row(name, result, style.format(least), "met" if value >= least else "MISSED")


def speedup_row(ours: Record, baselines: list[Record]) -> Row:
    name = f"MoE layer, {ours['format']}, {ours['tokens']} tokens"
    own_time = f"{ours['microseconds']:.1f} us"
    rivals = [
        record
        for record in baselines
        if (record["format"], record["tokens"]) == (ours["format"], ours["tokens"])
    ]
    timed = [record for record in rivals if "microseconds" in record]
    if not timed:
        return Row(name, f"{own_time}; no baseline ran", verdict="UNKNOWN")
    best = min(timed, key=lambda record: record["microseconds"])
    speedup = best["microseconds"] / ours["microseconds"]
    result = f"{own_time}, {speedup:.2f}x {best['variant']} ({best['microseconds']:.1f} us)"
    result += "".join(f"; {record['variant']} failed" for record in rivals if record not in timed)
    return against_target(name, result, speedup, LEAST_MOE_SPEEDUP, "{}x")


def time_moe_layer(runner: Runner) -> list[Row]:
    report = runner.run_for_json("moe-speed", [runner.build / "sluice_cuda_moe_bench"])
    rows = []
    baselines = []
    try:
        script = ROOT / "benchmarks/cuda/moe_baseline.py"
        baselines = runner.run_for_json("moe-baseline", [sys.executable, script])["results"]
    except StepError as error:
        rows.append(Row("PyTorch and Triton baselines", str(error), verdict="FAILED"))
    for ours in report["results"]:
        rows.append(speedup_row(ours, baselines))
        if ours["tokens"] <= MOST_BANDWIDTH_BOUND_TOKENS:
            share = ours["share_of_limit"]
            name = "  share of the bandwidth limit"
            rows.append(
                against_target(name, f"{share:.0%}", share, LEAST_SHARE_OF_BANDWIDTH, "{:.0%}")
            )
    return rows


def time_model(runner: Runner, step: str, **settings: int) -> Record:
    arguments = [f"{name}={value}" for name, value in settings.items()]
    command = [str(runner.build / "sluice_gpu_check"), "bench", "quantize=w8a8", *arguments]
    return runner.run_for_json(step, command)


def rate_row(name: str, report: Record, phase: str, least: int) -> Row:
    rate = report[f"{phase}_tok_s"]
    result = f"{rate:,.0f} tokens/s, {report[f'{phase}_share_of_limit']:.0%} of the limit"
    return against_target(name, result, rate, least, "{:,}")


def time_one_stream(runner: Runner) -> list[Row]:
    report = time_model(runner, "one-stream", prefill=8192, decode=128, depth=128)
    return [
        Row("Device", f"{report['isa']}, {report['bandwidth_gb_s']:,.0f} GB/s"),
        rate_row("W8A8 prefill, 8192 tokens", report, "prefill", 45_000),
        rate_row("W8A8 decode, 1 stream", report, "decode", 350),
    ]


def time_many_streams(runner: Runner) -> list[Row]:
    report = time_model(runner, "many-streams", prefill=0, decode=64, depth=128, batch=100)
    return [rate_row("W8A8 decode, 100 streams", report, "decode", 5000)]


BENCHMARKS = {
    "moe-speed": ("MoE layer", time_moe_layer),
    "one-stream": ("W8A8 prefill and decode", time_one_stream),
    "many-streams": ("W8A8 decode, 100 streams", time_many_streams),
}


def rows_of(title: str, step: Callable[[], list[Row]]) -> list[Row]:
    try:
        return step()
    except StepError as error:
        return [Row(title, str(error), verdict="FAILED")]


def all_passed(rows: list[Row]) -> bool:
    return all(row.verdict == "ok" for row in rows)


def print_table(rows: list[Row]) -> None:
    lines = [astuple(row) for row in [Row("Step", "Result", "Target", "Verdict"), *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def parse_arguments() -> argparse.Namespace:
    steps = [*CHECKS, *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu-check")
    parser.add_argument("--logs", type=Path, help="by default, logs/ in the build folder")
    parser.add_argument("--json-include", type=Path, help="a folder that holds nlohmann/json.hpp")
    parser.add_argument("--time-limit", type=float, default=480, help="in seconds, for everything")
    parser.add_argument(
        "--only", nargs="*", choices=steps, default=steps, help="what to do after the build"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    logs = arguments.logs or arguments.build / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    runner = Runner(arguments.build.resolve(), logs, arguments.time_limit)

    rows = rows_of("Build", partial(build, runner, arguments.json_include))
    if not all_passed(rows):
        print_table(rows)
        return 1
    # The checks share the GPU. Each benchmark then has it alone.
    with ThreadPoolExecutor(len(CHECKS)) as pool:
        running = [
            pool.submit(rows_of, title, partial(check, runner, step))
            for step, (title, _) in CHECKS.items()
            if step in arguments.only
        ]
    rows += [row for future in running for row in future.result()]
    correct = all_passed(rows)
    for step, (title, benchmark) in BENCHMARKS.items():
        if step in arguments.only:
            rows += rows_of(title, partial(benchmark, runner))
    print_table(rows)
    print(f"\nThe logs are in {logs}")
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
