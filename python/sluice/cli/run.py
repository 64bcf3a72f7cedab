"""`sluice run`: one streamed answer, or a chat."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from sluice.api import LLM
from sluice.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, ModelArgument
from sluice.cli.terminal import print_error, print_generated, print_note
from sluice.errors import RequestError
from sluice.options import EngineOptions, SamplingParams
from sluice.outputs import CompletionOutput
from sluice.text.template import Message

Pieces = Generator[CompletionOutput, None, None]


@ENGINE_FLAGS.passed_as("engine")
@SAMPLING_FLAGS.passed_as("sampling")
def run(
    model: ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="What to answer; - reads it from standard input.")
    ] = None,
    *,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons first, if it can do both.")
    ] = None,
    raw: Annotated[bool, typer.Option(help="Continue PROMPT without the chat template.")] = False,
    sampling: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Stream an answer to PROMPT. With no PROMPT, chat in the terminal."""
    if raw and (prompt is None or system is not None or thinking is not None):
        raise RequestError("--raw needs a PROMPT, and takes neither --system nor --thinking")
    if prompt == "-":
        prompt = sys.stdin.read()
    if prompt == "":
        raise RequestError("the prompt is empty")
    params = SamplingParams(**sampling)
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    variables = {} if thinking is None else {"enable_thinking": thinking}

    with LLM(model, **engine) as llm:

        def answer(turns: list[Message]) -> str:
            return _show(llm.stream_chat(opening + turns, params, chat_template_kwargs=variables))

        if prompt is None:
            _chat(answer)
        elif raw:
            _show(llm.stream(prompt, params))
        else:
            answer([{"role": "user", "content": prompt}])


def _show(pieces: Pieces) -> str:
    """Prints the text as it comes, and returns it."""
    text, reason = "", None
    try:
        with closing(pieces):
            for piece in pieces:
                print_generated(piece.text)
                text, reason = text + piece.text, piece.finish_reason
    finally:
        if text or reason:
            print(flush=True)
    if reason == "length":
        print_note("(cut off by --max-tokens or the end of the context)")
    return text


def _chat(answer: Callable[[list[Message]], str]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
        print_note("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.")

    turns: list[Message] = []
    for line in _read_lines(">>> " if interactive else ""):
        if line.strip() == "/clear":
            turns = []
            continue
        question = {"role": "user", "content": line}
        try:
            turns += [question, {"role": "assistant", "content": answer([*turns, question])}]
        except (KeyboardInterrupt, RequestError) as error:
            if not interactive:
                raise
            if isinstance(error, RequestError):
                print_error(error)
            print_note("(this turn is left out of the conversation)")


def _read_lines(prompt: str) -> Generator[str, None, None]:
    with suppress(EOFError):
        while True:
            if (line := input(prompt)).strip():
                yield line
    if prompt:
        print()
