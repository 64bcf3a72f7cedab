"""Compiles constraints with llguidance."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from sluice.errors import CheckpointError, RequestError
from sluice.text.grammar.constraints import (
    Answer,
    CallsOrAnswer,
    ChoiceAnswer,
    Constraint,
    GrammarAnswer,
    JsonAnswer,
    RegexAnswer,
    StrictCalls,
    ToolCalls,
)
from sluice.text.grammar.lark import LarkWriter
from sluice.text.grammar.matcher import Grammar, Vocabulary, summary
from sluice.text.grammar.relaxing import SchemaRelaxer
from sluice.text.grammar.strings import one_of, regex
from sluice.text.prompt import ChatPrompt
from sluice.text.schema import TooComplexError
from sluice.text.tokenizer import Tokenizer

MAX_SECONDS = 20  # of the thread's own CPU time, for all the schemas of a request

# The defaults bound the work of compiling and of each mask. Verbose errors would quote the reply.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# The last comes from a deep const, for one.
_UNENFORCEABLE = (RequestError, TooComplexError, ValueError, RecursionError)

Schema = Mapping[str, Any]
Rule = Callable[[LarkWriter, Schema], str]


class _OutOfTimeError(Exception):
    pass


class Compiler:
    """For one tokenizer, whose tokens it indexes once."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> None:
        if not eos_token_ids:
            raise CheckpointError("a grammar needs an end-of-sequence token, and none is named")
        self._control_tokens = tokenizer.control_tokens
        adapter = _TokenizerAdapter(tokenizer, eos_token_ids)
        wrapper = llguidance.TokenizerWrapper(adapter)
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=list(eos_token_ids))

        tokens = adapter.tokens
        prose = [text.lstrip()[:1] not in b"<[{" for text in tokens]
        for token in eos_token_ids:
            prose[token] = True
        prose_mask = int("".join("01"[bit] for bit in reversed(prose)), 2)
        self._vocabulary = Vocabulary(tokens, adapter.byte_tokens, set(eos_token_ids), prose_mask)
        self._tokens_with = {
            char: [token for token, text in enumerate(tokens) if char.encode() in text]
            for char in ">{"
        }

    def compile(self, prompt: ChatPrompt, constraint: Constraint) -> Grammar:
        build = _Build(self._tokenizer, self._control_tokens, prompt)
        triggers: Sequence[int] = ()
        match constraint:
            case ToolCalls():
                matchers = [build.calls(constraint)]
            case CallsOrAnswer(calls, answer):
                # Apart, since one grammar cannot begin with two rules for whitespace.
                matchers = [build.calls(calls), build.answer(answer)]
            case StrictCalls():
                matchers = [build.opened_call(constraint)]
                triggers = self._tokens_with[">" if prompt.call_format.opener else "{"]
            case _:
                matchers = [build.answer(constraint)]
        return Grammar(matchers, prompt, self._vocabulary, triggers, build.unenforced)


class _Build:
    """The compiling of one constraint."""

    def __init__(
        self, tokenizer: llguidance.LLTokenizer, controls: Mapping[str, int], prompt: ChatPrompt
    ) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = controls
        self._prompt = prompt
        self._may_think = prompt.think_end is not None and not prompt.answer_begun
        self._deadline = time.thread_time() + MAX_SECONDS
        self.unenforced: list[str] = []

    def answer(self, answer: Answer) -> llguidance.LLMatcher:
        if isinstance(answer, JsonAnswer):
            return self._json_answer(answer)
        with _errors_of("structured_outputs"):
            match answer:
                case RegexAnswer(pattern):
                    lark = f"start: {regex(pattern)}"
                case ChoiceAnswer(choices):
                    lark = f"start: CHOICE\nCHOICE: {one_of(choices)}"
                case GrammarAnswer(source):
                    lark = _as_lark(source)
            # Newlines are framing only after thinking; elsewhere they would be part of the answer.
            framed = LarkWriter({}).flush("@answer", after_thinking=self._prompt.thinking_open)
            grammars = [{"lark_grammar": framed}, {"name": "answer", "lark_grammar": lark}]
            return self._compiled(json.dumps({"grammars": grammars}))

    def _json_answer(self, answer: JsonAnswer) -> llguidance.LLMatcher:
        writer = LarkWriter(self._control_tokens)
        schema = {"type": "object"} if answer.schema is None else answer.schema
        with _errors_of("the response format's schema"):
            if not answer.strict:
                schema = self._relaxed(schema, LarkWriter.json_answer, tool=None)
            rule = writer.json_answer(schema)
            return self._matcher(writer.flush(rule, after_thinking=self._may_think))

    def calls(self, calls: ToolCalls) -> llguidance.LLMatcher:
        if not calls.names:
            raise RequestError("tool_choice demands a call, but there are no tools")
        writer = LarkWriter(self._control_tokens)
        bodies = [
            self._call_body(writer, name, strict=name in calls.strict)
            for name in dict.fromkeys(calls.names)
        ]
        with _errors_of("tools: their schemas"):
            rule = writer.calls(self._prompt.call_format, bodies, parallel=calls.parallel)
            return self._matcher(writer.flush(rule, after_thinking=self._may_think))

    def opened_call(self, calls: StrictCalls) -> llguidance.LLMatcher:
        writer, call_format = LarkWriter(self._control_tokens), self._prompt.call_format
        bodies = [
            self._call_body(writer, name, strict=True)
            if name in calls.names
            else writer.free_call_body(call_format, name)
            for name in self._prompt.tools
        ]
        with _errors_of("tools: their schemas"):
            return self._matcher(writer.flush(writer.opened_call(call_format, bodies)))

    def _call_body(self, writer: LarkWriter, name: str, *, strict: bool) -> str:
        if name not in self._prompt.tools:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
        call_format, schema = self._prompt.call_format, self._prompt.tools[name]

        def body(writer: LarkWriter, schema: Schema) -> str:
            return writer.call_body(call_format, name, schema)

        with _errors_of(f"tools: the schema of {name!r}"):
            if strict:
                self._try(body, schema)
            else:
                schema = self._relaxed(schema, body, tool=name)
            return body(writer, schema)

    def _relaxed(self, schema: Schema, rule: Rule, *, tool: str | None) -> Schema:
        relaxer = SchemaRelaxer(partial(self._compiles, rule), is_tool=tool is not None)
        relaxed = relaxer.relax(schema)
        self.unenforced += [f"{tool or 'answer'}:{keyword}" for keyword in relaxer.dropped]
        return relaxed

    def _compiles(self, rule: Rule, schema: Schema) -> bool:
        try:
            self._try(rule, schema)
        except _UNENFORCEABLE:
            return False
        return True

    def _try(self, rule: Rule, schema: Schema) -> None:
        if time.thread_time() > self._deadline:
            raise _OutOfTimeError
        writer = LarkWriter(self._control_tokens)
        # The writer takes a schema apart, and relies on its being valid as a whole.
        whole = writer.flush(writer.json_answer(schema))
        if error := llguidance.LLMatcher.validate_grammar(whole, limits=_LIMITS):
            raise RequestError(summary(error))
        self._matcher(writer.flush(rule(writer, schema)))

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        return self._compiled(llguidance.LLMatcher.grammar_from_lark(grammar))

    def _compiled(self, source: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults only show here
        if matcher.is_error():
            raise RequestError(summary(matcher.get_error()))
        return matcher


class _TokenizerAdapter:
    """A tokenizer as llguidance wants it. Control tokens match only where a grammar names them."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted({*tokenizer.control_tokens.values(), *eos_token_ids})
        self.byte_tokens = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces. A normaliser must not change it."""
        token_ids = self._tokenizer.encode_plain(text.decode())
        if b"".join(self.tokens[token] for token in token_ids) == text:
            return token_ids
        return [self.byte_tokens[byte] for byte in text]


def _as_lark(source: str) -> str:
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter of GBNF raises nothing more specific
        raise RequestError(summary(str(error))) from None


@contextmanager
def _errors_of(subject: str) -> Iterator[None]:
    try:
        yield
    except TooComplexError:
        raise RequestError(f"{subject} cannot be enforced: too many alternatives") from None
    except _OutOfTimeError:
        raise RequestError(f"{subject} did not compile within {MAX_SECONDS} seconds") from None
    except _UNENFORCEABLE as error:
        raise RequestError(f"{subject} cannot be enforced: {error}") from None
