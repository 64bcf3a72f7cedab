"""Compiles constraints with llguidance."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llguidance

from sluice.errors import CheckpointError, RequestError
from sluice.text.grammar.constraints import CallsOrJson, Constraint, JsonAnswer, ToolCalls
from sluice.text.grammar.guide import Grammar, summary
from sluice.text.grammar.lark import LarkWriter
from sluice.text.prompt import ChatPrompt
from sluice.text.schema import TooComplexError
from sluice.text.tokenizer import Tokenizer

# The defaults bound the work of compiling and of each mask. Verbose errors would quote the reply.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Compiler:
    """For one tokenizer, whose tokens it indexes once."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> None:
        if not eos_token_ids:
            raise CheckpointError("a grammar needs an end-of-sequence token, and none is named")
        self._control_tokens = tokenizer.control_tokens
        self._eos_token_ids = frozenset(eos_token_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, eos_token_ids))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=list(eos_token_ids))

    def compile(self, prompt: ChatPrompt, constraint: Constraint) -> Grammar:
        match constraint:
            case JsonAnswer():
                matchers = [self._answer(prompt, constraint)]
            case ToolCalls():
                matchers = [self._calls(prompt, constraint)]
            case CallsOrJson(calls, answer):
                # Apart, since one grammar cannot begin with two rules for whitespace.
                matchers = [self._calls(prompt, calls), self._answer(prompt, answer)]
        return Grammar(matchers, prompt, self._eos_token_ids)

    def _answer(self, prompt: ChatPrompt, answer: JsonAnswer) -> llguidance.LLMatcher:
        writer = LarkWriter(self._control_tokens)
        schema = {"type": "object"} if answer.schema is None else answer.schema
        with _blaming("the response format's schema"):
            return self._matcher(prompt, writer, writer.json_answer(schema))

    def _calls(self, prompt: ChatPrompt, calls: ToolCalls) -> llguidance.LLMatcher:
        if not calls.names:
            raise RequestError("tool_choice demands a call, but there are no tools")
        writer, checker = LarkWriter(self._control_tokens), LarkWriter(self._control_tokens)
        bodies = []
        for name in dict.fromkeys(calls.names):
            if name not in prompt.tools:
                raise RequestError(f"tool_choice names {name!r}, which is not among the tools")
            with _blaming(f"tools: the schema of {name!r}"):
                # The writer takes a schema apart, and relies on its being valid as a whole.
                self._check(checker.flush(checker.json_answer(prompt.tools[name])))
                bodies.append(writer.call_body(prompt.call_format, name, prompt.tools[name]))
        with _blaming("tools: their schemas"):
            answer = writer.calls(prompt.call_format, bodies, parallel=calls.parallel)
            return self._matcher(prompt, writer, answer)

    def _check(self, grammar: str) -> None:
        if error := llguidance.LLMatcher.validate_grammar(grammar, limits=_LIMITS):
            raise RequestError(summary(error))

    def _matcher(self, prompt: ChatPrompt, writer: LarkWriter, answer: str) -> llguidance.LLMatcher:
        may_think = prompt.think_end is not None and not prompt.answer_begun
        grammar = writer.flush(answer, after_thinking=may_think)
        source = llguidance.LLMatcher.grammar_from_lark(grammar)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults only show here
        if matcher.is_error():
            raise RequestError(summary(matcher.get_error()))
        return matcher


class _Vocabulary:
    """A tokenizer as llguidance wants it. Control tokens match only where a grammar names them."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_ids[0]
        self.bos_token_id = None
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted({*tokenizer.control_tokens.values(), *eos_token_ids})
        self._byte_tokens = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces. A normaliser must not change it."""
        token_ids = self._tokenizer.encode_plain(text.decode())
        if b"".join(self.tokens[token] for token in token_ids) == text:
            return token_ids
        return [self._byte_tokens[byte] for byte in text]


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except TooComplexError:
        raise RequestError(f"{subject} cannot be enforced: too many alternatives") from None
    except (RequestError, ValueError, RecursionError) as error:  # as from NaN or a deep const
        raise RequestError(f"{subject} cannot be enforced: {error}") from None
