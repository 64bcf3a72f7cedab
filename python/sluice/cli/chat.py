"""`sluice chat`: the same chat as `sluice run`, with a server that is running."""

from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Any

import typer

from sluice.cli.conversation import (
    Conversation,
    ImageFlag,
    Piece,
    Pieces,
    PromptArgument,
    SpeedFlag,
    SystemFlag,
    ThinkingFlag,
    with_piped_text,
)
from sluice.cli.flags import SAMPLING_FLAGS, ApiKeyFlag, ServedModelFlag
from sluice.client import DEFAULT_URL, Client, Json
from sluice.text.prompt import THINK_END, THINK_START
from sluice.text.template import Message


@SAMPLING_FLAGS.passed_as("sampling")
def chat(
    prompt: PromptArgument = None,
    *,
    url: Annotated[str, typer.Option(help="An OpenAI-compatible server.")] = DEFAULT_URL,
    model: ServedModelFlag = None,
    api_key: ApiKeyFlag = None,
    system: SystemFlag = None,
    thinking: ThinkingFlag = None,
    image: ImageFlag = None,
    show_speed: SpeedFlag = False,
    sampling: dict[str, Any],
) -> None:
    """Chat with a running server, or ask it PROMPT."""
    client = Client(url, api_key)
    body = {"model": model or client.first_model(), **sampling}
    if thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": thinking}

    def answer(messages: list[Message]) -> Pieces:
        return _pieces(client.stream("/v1/chat/completions", body | {"messages": messages}))

    conversation = Conversation(answer, system, image, with_speed=show_speed)
    if prompt is None:
        conversation.run()
    else:
        conversation.ask(with_piped_text(prompt))


def _pieces(chunks: Generator[Json, None, None]) -> Pieces:
    """Thinking gets its tags back. Without running usage, a chunk counts as a token."""
    tokens, is_thinking = 0, False
    with closing(chunks):
        for chunk in chunks:
            [choice] = chunk.get("choices") or [{}]
            delta = choice.get("delta") or {}
            text = delta.get("reasoning_content") or delta.get("reasoning") or ""
            if text and not is_thinking:
                text, is_thinking = f"{THINK_START}\n{text}", True
            if content := delta.get("content"):
                text, is_thinking = text + f"\n{THINK_END}\n\n" * is_thinking + content, False
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens + bool(text))
            yield Piece(text, tokens, choice.get("finish_reason") == "length")
