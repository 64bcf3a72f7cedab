"""A chat in the terminal, with a model in this process or behind a server."""

import base64
import mimetypes
import os
import select
import stat
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from sluice.cli.terminal import print_error, print_generated, print_note
from sluice.errors import Error, RequestError
from sluice.text.template import Message

PromptArgument = Annotated[
    str | None, typer.Argument(help="What to answer, with any piped text; - is that text alone.")
]
SystemFlag = Annotated[str | None, typer.Option(help="A system message.")]
ThinkingFlag = Annotated[
    bool | None, typer.Option(help="Whether the model reasons first, if it can do both.")
]
ImageFlag = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True, dir_okay=False, help="An image for the first message. Can be repeated."
    ),
]
SpeedFlag = Annotated[bool, typer.Option(help="Show the speed of each reply.")]

_HELP = """\
/clear        forget the conversation
/undo         forget the last question and its answer
/image FILE   add an image to the next message
/speed        show or hide the speed of each reply
/exit         leave, as Ctrl-D does
Alt-Enter starts a new line, the arrows recall messages, and Ctrl-C stops an answer."""
_FULL_CONTEXT = (
    "The context is full. /clear starts afresh and /undo drops the last turn; for a longer "
    "context, start the model with a higher --max-model-len."
)
_OVERFLOW_WORDS = ("prompt is too long", "context length", "context size")


@dataclass
class Piece:
    text: str
    tokens: int  # in the reply so far
    is_cut: bool = False  # by a limit on its length


Pieces = Generator[Piece, None, None]


def with_piped_text(prompt: str) -> str:
    if prompt != "-" and not _has_piped_text():
        whole = prompt
    else:
        piped = sys.stdin.read()
        whole = piped if prompt == "-" else "\n\n".join(filter(None, [prompt, piped]))
    if not whole:
        raise RequestError("the prompt is empty")
    return whole


def _has_piped_text() -> bool:
    if sys.stdin is None or stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        return False
    if select.select([sys.stdin], [], [], 2)[0]:
        return True
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # mpirun makes a pipe even of a terminal
        return False
    print_note("(waiting for the end of standard input; add </dev/null if none is to come)")
    return True


def show(pieces: Pieces, *, with_speed: bool) -> Piece:
    """Prints the text as it comes, and returns all of it."""
    whole, times = Piece("", 0), [time.monotonic()]
    first_tokens = 0
    try:
        with closing(pieces):
            for piece in pieces:
                print_generated(piece.text)
                whole = Piece(whole.text + piece.text, piece.tokens, whole.is_cut or piece.is_cut)
                if not first_tokens:
                    first_tokens = piece.tokens
                    times[1:] = [time.monotonic()]
    finally:
        if whole.text or whole.tokens:
            print(flush=True)
    if whole.is_cut:
        print_note("(cut off by --max-tokens or the end of the context)")
    if with_speed and first_tokens:
        rate = (whole.tokens - first_tokens) / (time.monotonic() - times[1])
        wait = times[1] - times[0]
        print_note(f"({whole.tokens} tokens, first after {wait:.2f} s, then {rate:.1f} a second)")
    return whole


class Conversation:
    def __init__(
        self,
        answer: Callable[[list[Message]], Pieces],
        system: str | None,
        images: Sequence[Path] | None,
        *,
        with_speed: bool,
    ) -> None:
        self._answer = answer
        self._opening: list[Message] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._turns: list[Message] = []
        self._images = list(map(_image_part, images or ()))  # for the next message
        self._with_speed = with_speed

    def ask(self, text: str) -> None:
        images, self._images = self._images, []
        question = {
            "role": "user",
            "content": [*images, {"type": "text", "text": text}] if images else text,
        }
        reply = show(
            self._answer([*self._opening, *self._turns, question]), with_speed=self._with_speed
        )
        self._turns += [question, {"role": "assistant", "content": reply.text}]

    def run(self) -> None:
        """On a terminal, an error or Ctrl-C ends only its turn."""
        is_terminal = sys.stdin.isatty()
        for text in _typed_messages() if is_terminal else (line.rstrip("\n") for line in sys.stdin):
            if text.strip() in ("/exit", "/quit"):
                return
            try:
                if text.strip() and not self._obey(text.strip()):
                    self.ask(text)
            except (KeyboardInterrupt, Error) as error:
                if not is_terminal:
                    raise
                if isinstance(error, Error):
                    print_error(error)
                print_note("(this turn is left out of the conversation)")
                if any(words in str(error) for words in _OVERFLOW_WORDS):
                    print_note(_FULL_CONTEXT)

    def _obey(self, text: str) -> bool:
        """False if the text is no command."""
        match text.split(maxsplit=1):
            case ["/help" | "/?"]:
                print_note(_HELP)
            case ["/clear"]:
                self._turns, self._images = [], []
            case ["/undo"]:
                del self._turns[-2:]
            case ["/speed"]:
                self._with_speed = not self._with_speed
            case ["/image", file]:
                self._images.append(_image_part(Path(file.strip("'\"")).expanduser()))
            case _:
                return False
        return True


def _image_part(file: Path) -> dict[str, Any]:
    try:
        data = base64.b64encode(file.read_bytes()).decode()
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}") from None
    url = f"data:{mimetypes.guess_type(file)[0] or 'image/png'};base64,{data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _typed_messages() -> Iterator[str]:
    """A paste is one message, whatever its lines. The history is never written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ", key_bindings=keys, output=create_output(sys.stderr)
    )
    print_note("/help lists the commands.")
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()
