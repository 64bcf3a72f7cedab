"""POST /v1/messages: writing Anthropic's reply, and its errors."""

from collections.abc import Iterator
from itertools import chain

from sluice.server.errors import ApiError, ContextOverflowError
from sluice.server.inputs import Json
from sluice.server.protocols.base import ResponseInfo, event_pieces, new_id
from sluice.server.protocols.blocks import Block, BlockWriter
from sluice.server.protocols.content import encode_thinking, read_arguments

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}


def error_body(error: ApiError) -> Json:
    message = error.message
    if isinstance(error, ContextOverflowError):  # one token is kept for the reply
        message = f"prompt is too long: {error.size} {error.unit} > {error.limit - 1} maximum"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(BlockWriter):
    def __init__(self, info: ResponseInfo, *, hide_thinking: bool) -> None:
        super().__init__(info)
        self._hide_thinking = hide_thinking
        self._content: list[Json] = []

    def start(self) -> Iterator[str]:
        message = self._snapshot()
        message["usage"] |= {"output_tokens": 0, "output_tokens_details": None}
        return event_pieces({"type": "message_start", "message": message})

    def keep_alive(self) -> Iterator[str]:
        return event_pieces({"type": "ping"})

    def end(self) -> Iterator[str]:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return chain(event_pieces(delta), event_pieces({"type": "message_stop"}))

    def fail(self, error: ApiError) -> Iterator[str]:
        return event_pieces(error_body(error))

    def _open(self, block: Block) -> Iterator[Json]:
        content: Json
        match block.kind:
            case "thinking":
                content = {"type": "thinking", "thinking": "", "signature": ""}
            case "text":
                content = {"type": "text", "text": ""}
            case "call":
                content = {"type": "tool_use", "id": new_id("toolu_"), "name": block.name}
                content["input"] = {}
        self._content.append(content)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        match block.kind:
            case "thinking" if not self._hide_thinking:
                yield _delta(block, type="thinking_delta", thinking=text)
            case "text":
                yield _delta(block, type="text_delta", text=text)
            case "call":
                yield _delta(block, type="input_json_delta", partial_json=text)

    def _close(self, block: Block) -> Iterator[Json]:
        content = self._content[-1]
        match block.kind:
            case "thinking":
                # Clients drop thinking that has no signature. Hidden thinking travels inside it.
                shown, hidden = ("", block.text) if self._hide_thinking else (block.text, "")
                content |= {"thinking": shown, "signature": encode_thinking(hidden)}
                yield _delta(block, type="signature_delta", signature=content["signature"])
            case "text":
                content["text"] = block.text
            case "call":
                content["input"] = read_arguments(block.text) or {}
        yield {"type": "content_block_stop", "index": block.index}

    def _snapshot(self) -> Json:
        return {
            "id": self._info.id,
            "type": "message",
            "role": "assistant",
            "model": self._info.model,
            "content": self._content,
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        if self._latest.finish == "stop" and isinstance(self._latest.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self._latest.stop}
        if self._latest.context_full:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[self._latest.finish], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._info.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # here the two add up to the prompt
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
