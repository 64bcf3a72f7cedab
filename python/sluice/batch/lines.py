"""The lines of a batch's input and output."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sluice.server import limits
from sluice.server.body import parse_json
from sluice.server.errors import ApiError
from sluice.server.inputs import Json

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

# In the order in which a prompt has them.
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")
_KEY_PIECE_BYTES = 128


@dataclass
class Line:
    number: int
    custom_id: str | None = None
    url: str = ""
    body: Json | None = None
    problem: str = ""  # why it is not a request

    def prefix_key(self) -> bytes:
        """Sorting by it brings together the prompts that begin alike."""
        prompt = json.dumps([(self.body or {}).get(name) for name in _PROMPT_FIELDS]).encode()
        starts = range(0, len(prompt), _KEY_PIECE_BYTES)
        return b"".join(zlib.crc32(prompt[i : i + _KEY_PIECE_BYTES]).to_bytes(4) for i in starts)

    def output(self, status: int | None = None, reply: Json | None = None) -> str:
        """With no reply, it reports its own problem."""
        error = None
        if status != 200:
            cause = (reply or {}).get("error", {"message": self.problem})
            message = f"line {self.number}: {cause['message']}"
            error = {
                "code": cause.get("code") or "invalid_request",
                "message": message,
                "line": self.number,
            }
        name = f"batch_req_{self.number}"
        response = reply and {"status_code": status, "request_id": name, "body": reply}
        return json.dumps(
            {"id": name, "custom_id": self.custom_id, "response": response, "error": error}
        )


def read_lines(path: Path) -> Iterator[Line]:
    """All but the blank ones."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(limits.BODY_BYTES), ""), 1):
            if len(text) == limits.BODY_BYTES and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(limits.BODY_BYTES)
                yield Line(number, problem=f"it is longer than {limits.BODY_BYTES} characters")
            elif text.strip():
                yield _parse(number, text)


def _parse(number: int, text: str) -> Line:
    try:
        fields = parse_json(bytearray(text.encode(errors="surrogateescape")))
    except ApiError as error:
        return Line(number, problem=error.message.replace("the body", "it", 1))
    custom_id, url, body = map(fields.get, ("custom_id", "url", "body"))
    if not isinstance(custom_id, str):
        return Line(number, problem="custom_id must be a string")
    if str(fields.get("method", "POST")).upper() != "POST":
        return Line(number, custom_id, problem="method must be POST")
    if url not in URLS:
        return Line(number, custom_id, problem=f"url must be one of {', '.join(URLS)}")
    if not isinstance(body, dict):
        return Line(number, custom_id, problem="body must be an object")
    return Line(number, custom_id, url, body)
