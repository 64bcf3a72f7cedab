"""`sluice run`: one streamed answer, or a chat."""

from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Any

import typer

from sluice.api import LLM
from sluice.cli.conversation import (
    Conversation,
    ImageFlag,
    Piece,
    Pieces,
    PromptArgument,
    SpeedFlag,
    SystemFlag,
    ThinkingFlag,
    show,
    with_piped_text,
)
from sluice.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, ModelArgument
from sluice.errors import RequestError
from sluice.options import EngineOptions, SamplingParams
from sluice.outputs import CompletionOutput
from sluice.text.template import Message


@ENGINE_FLAGS.passed_as("engine")
@SAMPLING_FLAGS.passed_as("sampling")
def run(
    model: ModelArgument,
    prompt: PromptArgument = None,
    *,
    system: SystemFlag = None,
    thinking: ThinkingFlag = None,
    image: ImageFlag = None,
    show_speed: SpeedFlag = False,
    raw: Annotated[bool, typer.Option(help="Continue PROMPT without the chat template.")] = False,
    sampling: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Stream an answer to PROMPT. With no PROMPT, chat in the terminal."""
    if raw and (prompt is None or system is not None or thinking is not None or image):
        raise RequestError("--raw needs a PROMPT, and takes no --system, --thinking or --image")
    prompt = None if prompt is None else with_piped_text(prompt)
    params = SamplingParams(**sampling)
    variables = {} if thinking is None else {"enable_thinking": thinking}

    def answer(messages: list[Message]) -> Pieces:
        return _pieces(llm.stream_chat(messages, params, chat_template_kwargs=variables))

    conversation = Conversation(answer, system, image, with_speed=show_speed)
    with LLM(model, **engine) as llm:
        if prompt is None:
            conversation.run()
        elif raw:
            show(_pieces(llm.stream(prompt, params)), with_speed=show_speed)
        else:
            conversation.ask(prompt)


def _pieces(outputs: Generator[CompletionOutput, None, None]) -> Pieces:
    tokens = 0
    with closing(outputs):
        for output in outputs:
            tokens += len(output.token_ids)
            yield Piece(output.text, tokens, output.finish_reason == "length")
