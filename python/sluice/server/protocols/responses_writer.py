"""POST /v1/responses: writing the reply."""

from collections.abc import Iterator
from itertools import count

from sluice._core import Logprobs
from sluice.output_processor import Delta
from sluice.server.errors import ApiError
from sluice.server.inputs import Json
from sluice.server.protocols.base import ResponseInfo, event_pieces, new_id
from sluice.server.protocols.blocks import Block, BlockWriter
from sluice.server.protocols.content import CUSTOM_INPUT, encode_thinking, read_arguments
from sluice.server.protocols.encoding import mapped
from sluice.server.protocols.openai import TokenNames, error_body
from sluice.server.protocols.responses_tools import ToolRegistry

# For each type of item: the prefix of its id, the stem of its events, and the field of its text.
_ITEMS = {
    "reasoning": ("rs_", "response.reasoning_text", "text"),
    "message": ("msg_", "response.output_text", "text"),
    "function_call": ("fc_", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "response.custom_tool_call_input", "input"),
}

_Scored = tuple[int, Logprobs]  # a token


class ResponsesWriter(BlockWriter):
    def __init__(
        self, info: ResponseInfo, settings: Json, registry: ToolRegistry, *, with_encrypted: bool
    ) -> None:
        super().__init__(info)
        self._settings = settings
        self._registry = registry
        self._with_encrypted = with_encrypted
        self._names = TokenNames(info.tokenizer)
        self._sequence = count()
        self._output: list[Json] = []  # finished items
        self._item: Json = {}  # the open one
        self._pieces: list[str] = []  # of its text, as sent
        self._sent = 0  # their total length
        self._logprobs: list[_Scored] = []  # of its tokens
        self._pending_logprobs: list[_Scored] = []  # of tokens whose text has not come out yet

    def start(self) -> Iterator[str]:
        yield from self._lifecycle("created")
        yield from self._lifecycle("in_progress")

    def keep_alive(self) -> Iterator[str]:
        # Codex times the gaps between events, and a comment is not one.
        return self._lifecycle("in_progress")

    def end(self) -> Iterator[str]:
        return self._lifecycle(self._status())

    def fail(self, error: ApiError) -> Iterator[str]:
        fields = error_body(error)["error"]
        failure = {"code": error.code or "server_error", "message": error.message}
        # The openai package raises for the first event, by its `error`; Codex reads the second.
        event = self._event("error", **failure, param=error.field, error=fields)
        yield from event_pieces(event)
        yield from self._lifecycle("failed", status="failed", error=failure)

    def _events(self, delta: Delta) -> Iterator[Json]:
        self._pending_logprobs += zip(delta.tokens, delta.logprobs, strict=False)
        return super()._events(delta)

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json
        match block.kind:
            case "thinking":
                item = {"type": "reasoning", "summary": [], "content": []}
            case "text":
                item = {"type": "message", "role": "assistant", "content": []}
            case "call":
                tool = self._registry.find(block.name)
                kind = "custom_tool_call" if tool.custom else "function_call"
                item = {"type": kind, "call_id": new_id("call_"), "name": tool.name}
                item[_ITEMS[kind][2]] = ""
                if tool.namespace:
                    item["namespace"] = tool.namespace
        self._item = item | {"id": new_id(_ITEMS[item["type"]][0]), "status": "in_progress"}
        self._pieces, self._sent, self._logprobs = [], 0, []
        yield self._event("response.output_item.added", output_index=block.index, item=self._item)
        if block.kind != "call":
            yield self._item_event("response.content_part.added", block, part=self._part(""))

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        extra = {}
        if block.kind == "text":
            extra["logprobs"] = self._entries(self._take_logprobs(text))
        elif self._item["type"] == "custom_tool_call":
            written = (read_arguments(block.text, unfinished=True) or {}).get(CUSTOM_INPUT)
            text = written[self._sent :] if isinstance(written, str) else ""
        if text:
            self._pieces.append(text)
            self._sent += len(text)
            stem = _ITEMS[self._item["type"]][1]
            yield self._item_event(f"{stem}.delta", block, delta=text, **extra)

    def _close(self, block: Block) -> Iterator[Json]:
        _, stem, field = _ITEMS[self._item["type"]]
        text = "".join(self._pieces)
        is_cut = self._latest.finish == "length"
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        extra = {"logprobs": self._entries(self._logprobs)} if block.kind == "text" else {}
        yield self._item_event(f"{stem}.done", block, **{field: text}, **extra)
        if block.kind == "call":
            item[field] = text
        else:
            item["content"] = [self._part(text)]
            yield self._item_event("response.content_part.done", block, part=self._part(text))
        if block.kind == "thinking" and self._with_encrypted:
            item["encrypted_content"] = encode_thinking(text)
        self._output.append(item)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _take_logprobs(self, text: str) -> list[_Scored]:
        """Of the latest tokens, which spell `text`. Any before them were thinking or markup."""
        taken, missing = [], len(text.encode())
        while self._pending_logprobs and missing > 0:
            taken.append(self._pending_logprobs.pop())
            missing -= len(self._names.spelling(taken[-1][0]))
        taken.reverse()
        self._pending_logprobs.clear()
        self._logprobs += taken
        return taken

    def _entries(self, tokens: list[_Scored]) -> object:
        return mapped(lambda scored: self._names.entry(*scored), tokens)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = self._entries(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self._latest.finish, "completed")

    def _snapshot(self) -> Json:
        usage, finish = self._info.usage, self._latest.finish
        return self._settings | {
            "id": self._info.id,
            "object": "response",
            "created_at": self._info.created,
            "model": self._info.model,
            "status": self._status(),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
            "output": self._output,
            "usage": finish
            and {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def _lifecycle(self, stage: str, **changes: object) -> Iterator[str]:
        return event_pieces(self._event(f"response.{stage}", response=self._snapshot() | changes))

    def _item_event(self, kind: str, block: Block, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}
