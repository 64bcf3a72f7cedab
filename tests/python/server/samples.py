"""Requests and replies that several tests use."""

from server.harness import MODEL

HELLO = [{"role": "user", "content": "hello"}]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]

# Small enough that a random model soon ends an instance of it.
FLAG_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
READ_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
}


def call(name, **arguments):
    """As Qwen3.5 writes it."""
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


# What follows a prompt that has opened the thinking.
AGENT_TURN = "need 中文\n</think>\n\nLooking 🦀.\n\n" + "\n".join(
    [call("read", path="007", lines=7), call("read", path="a<b")]
)
AGENT_ARGUMENTS = [{"path": "007", "lines": 7}, {"path": "a<b"}]


def request(route, text="hello", max_tokens=4, **fields):
    """The smallest body for a route."""
    turns = [{"role": "user", "content": text}]
    own = {
        CHAT: {"messages": turns, "max_tokens": max_tokens},
        COMPLETIONS: {"prompt": text, "max_tokens": max_tokens},
        RESPONSES: {"input": text, "max_output_tokens": max_tokens},
        MESSAGES: {"messages": turns, "max_tokens": max_tokens},
    }
    return {"model": MODEL, **own[route], **fields}
