"""Rewrites a conversation into one that a given template renders without losing anything."""

import secrets
from itertools import groupby
from typing import Any

from sluice.text.capabilities import TemplateCaps
from sluice.text.escaping import TokenEscaper
from sluice.text.messages import REASONING_FIELDS
from sluice.text.prompt import THINK_END, THINK_START

Turn = dict[str, Any]

_RESULT_START, _RESULT_END = "<tool_response>", "</tool_response>"
_CHATML_USER, _CHATML_SYSTEM = "<|im_start|>user\n", "<|im_start|>system\n"
_CHATML_END = "<|im_end|>\n"


class History:
    """One conversation on its way through a template: `adapt` before, `restore` after."""

    def __init__(self, caps: TemplateCaps, escaper: TokenEscaper) -> None:
        self._caps = caps
        self._escaper = escaper
        self._call_tags = caps.call_format.tags
        # Qwen3.5 refuses a later system message, and drops earlier thinking at each user message
        # that is not a tool's result. So a note goes through it in the guise of a result.
        marker = secrets.token_hex(8)
        self._note_start, self._note_end = _RESULT_START + marker, marker + _RESULT_END
        self._no_query = secrets.token_hex(8)  # stands in for a user turn that a template demands

    def adapt(self, messages: list[Turn]) -> list[Turn]:
        leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        turns = [self._escaped(message) for message in messages]
        if leading:
            turns[:leading] = [_merged(turns[:leading])]
        turns = [self._renderable(turn, is_first=i == 0) for i, turn in enumerate(turns)]
        if self._caps.needs_user and self._caps.shows_system and not any(map(_is_query, turns)):
            turns.insert(min(leading, 1), {"role": "user", "content": self._no_query})
        if self._caps.takes_repeated_users:
            return turns
        return [
            turn
            for role, run in groupby(turns, lambda turn: turn["role"])
            for turn in ([_merged(list(run))] if role == "user" else run)
        ]

    def restore(self, text: str) -> str:
        """Makes each disguised note a system turn in ChatML, and elsewhere a plain user turn."""
        text = text.replace(_CHATML_USER + self._no_query + _CHATML_END, "")
        text = text.replace(self._no_query, "")
        text = text.replace(_CHATML_USER + self._note_start, _CHATML_SYSTEM)
        return text.replace(self._note_start, "").replace(self._note_end, "")

    def _escaped(self, message: Turn) -> Turn:
        """Only tags that a message's author can mean as such stay tokens."""
        escape, content = self._escaper.escape, message["content"]
        turn: Turn = escape(message | {"content": ""})
        match message["role"]:
            case "system":
                tags = (THINK_START, THINK_END, _RESULT_START, _RESULT_END, *self._call_tags)
                turn["content"] = escape(content, tags)
            case "assistant":
                for name in message.keys() & REASONING_FIELDS:
                    turn[name] = escape(message[name], self._call_tags)
                thinking, answer = split_inline_thinking(message)
                turn["content"] = escape(answer, self._call_tags)
                if thinking is not None and self._caps.shows_reasoning:
                    thought = escape(thinking.strip("\n"), self._call_tags)
                    given = turn.get("reasoning_content", "")
                    both = [given] if thought.strip() in given else [given, thought]
                    turn["reasoning_content"] = "\n\n".join(filter(None, both))
                elif thinking is not None:  # the template may know what to do with it there
                    tags = (THINK_START, THINK_END, *self._call_tags)
                    turn["content"] = escape(content.removesuffix(answer), tags) + turn["content"]
            case "user" if _is_result(content):
                turn["content"] = escape(content, (_RESULT_START, _RESULT_END))
            case _:
                turn["content"] = escape(content)
        return turn

    def _renderable(self, turn: Turn, *, is_first: bool) -> Turn:
        caps = self._caps
        if turn["role"] == "system":
            if not (caps.shows_system if is_first else caps.shows_later_system):
                note = self._note_start + turn["content"] + self._note_end
                return {"role": "user", "content": note}
        elif "tool_calls" in turn and not caps.shows_calls:
            calls = [call.get("function", call) for call in turn.pop("tool_calls")]
            before = turn["content"] and turn["content"] + caps.call_format.after_text
            turn["content"] = before + caps.call_format.write(calls)
        return turn


def _merged(turns: list[Turn]) -> Turn:
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns if turn["content"])}


def _is_result(content: str) -> bool:
    return content.startswith(_RESULT_START) and content.endswith(_RESULT_END)


def _is_query(turn: Turn) -> bool:
    return turn["role"] == "user" and not _is_result(turn["content"].strip())


def split_inline_thinking(message: Turn) -> tuple[str | None, str]:
    """The thinking and the answer of a reply that was not parsed.

    The opening tag may have been in the prompt, and a length limit may have cut the closing one.
    """
    content = message["content"]
    before, _, answer = content.partition(THINK_END)
    has_start = before.lstrip().startswith(THINK_START)
    if has_start or (answer.startswith("\n") and not message.get("reasoning_content")):
        return before.lstrip().removeprefix(THINK_START), answer.lstrip("\n")
    return None, content
