"""POST /v1/chat/completions: writing the reply."""

from collections import Counter
from collections.abc import Iterator

from sluice.output_processor import Delta
from sluice.server.inputs import Json
from sluice.server.protocols.base import ResponseInfo, new_id
from sluice.server.protocols.content import function_call
from sluice.server.protocols.encoding import mapped
from sluice.server.protocols.openai import ChoicesRequest, ChoicesWriter
from sluice.text.events import CallArguments, CallStart, Reasoning, Text


class ChatWriter(ChoicesWriter):
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: ChoicesRequest, info: ResponseInfo, *, with_logprobs: bool) -> None:
        super().__init__(body, info)
        self._with_logprobs = with_logprobs
        self._calls: Counter[int] = Counter()  # begun so far, by choice

    def write(self, delta: Delta) -> Iterator[str]:
        """OpenAI's client files choices in order of arrival, so earlier ones are opened first."""
        openings = [Delta(choice) for choice in range(len(self._begun), delta.choice)]
        for each in [*openings, delta]:
            yield from super().write(each)

    def _content(self, delta: Delta, *, first: bool, whole: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        calls: list[Json] = []
        for part in delta.parts:
            match part:
                case Text(text):
                    message["content"] = message.get("content", "") + text
                case Reasoning(text):  # clients are divided over its name
                    text = message.get("reasoning", "") + text
                    message["reasoning"] = message["reasoning_content"] = text
                case CallStart(name):
                    position = {} if whole else {"index": self._calls[delta.choice]}
                    calls.append(position | function_call(new_id("call_"), name, ""))
                    self._calls[delta.choice] += 1
                case CallArguments(text) if calls:
                    calls[-1]["function"]["arguments"] += text
                case CallArguments(text):
                    index = self._calls[delta.choice] - 1
                    calls.append({"index": index, "function": {"arguments": text}})
        if calls:
            message["tool_calls"] = calls
        if whole:
            message.setdefault("content", None if calls else "")

        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": mapped(self._names.entry, delta.tokens, delta.logprobs)}
        return {"message" if whole else "delta": message, "logprobs": logprobs}
