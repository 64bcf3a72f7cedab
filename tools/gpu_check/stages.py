"""What a stage is, and how its commands are run."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
PACKAGE = KIT / "site/sluice"

Command = Sequence[str | Path]
Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    target: str = ""
    verdict: str = ""


class StageError(Exception):
    """A command failed, or gave no usable answer."""


@dataclass(frozen=True)
class Runner:
    """Runs one stage's commands before its deadline, and adds what they print to its log."""

    log: Path
    deadline: float
    emulated: bool

    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise StageError("out of time")
        return seconds

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    @contextmanager
    def start(
        self, command: Command, environment: Mapping[str, str] | None = None
    ) -> Iterator[subprocess.Popen[bytes]]:
        """On leaving, kills whatever the command has started."""
        with self.log.open("a") as output:
            try:
                process = subprocess.Popen(
                    command,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **(environment or {})},
                    process_group=0,
                )
            except OSError as error:
                raise StageError(f"cannot run {Path(command[0]).name}: {error.strerror}") from None
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        try:
            status = process.wait(self.seconds_left())
        except subprocess.TimeoutExpired:
            raise StageError("out of time") from None
        if status != 0:
            raise StageError(f"exit status {status}")

    def run(self, command: Command, environment: Mapping[str, str] | None = None) -> None:
        with self.start(command, environment) as process:
            self.finish(process)

    def records(self) -> list[Record]:
        """The JSON objects that have been printed so far, one to a line."""
        return [json.loads(line) for line in self.lines() if line.startswith('{"')]


@dataclass(frozen=True)
class Stage:
    name: str
    title: str
    seconds: int
    run: Callable[[Runner, str], list[Row]]
    """Takes the title too."""
    needs_hardware: bool = False
