"""Output for people. Text from models, files and users is shown as text, never interpreted."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Result = dict[str, Any]  # as --json prints it

_UNLIMITED_WIDTH = 10_000

# Control characters, but for tab and newline, would let text drive the terminal.
_ESCAPES = {
    code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"
}


def printable(text: str) -> str:
    return text.translate(_ESCAPES)


def print_error(error: Exception) -> None:
    message = Text.assemble(("error: ", "bold red"), printable(str(error)))
    Console(stderr=True, soft_wrap=True).print(message)


def print_note(note: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text(printable(note), style="dim"))


def print_generated(text: str) -> None:
    """A pipe or a file gets the text exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    for title in header or [""] * len(cells[0]):
        table.add_column(title, overflow="fold")
    for row in cells:
        table.add_row(*row)
    # In a pipe or a file, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def print_result(result: Result, print_tables: Callable[[Result], None], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_tables(result)


def die_on_interrupt() -> None:
    """For commands that stay inside one long C++ call, which Python's handler would wait out."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
