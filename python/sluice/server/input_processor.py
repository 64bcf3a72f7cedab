"""From a request to the engine's sequences. This is the slow part, so it runs in worker threads."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sluice import _core
from sluice.errors import RequestError
from sluice.multimodal.parts import IMAGE_PARTS, VIDEO_PARTS
from sluice.options import choice_seed, fill
from sluice.output_processor import OutputProcessor
from sluice.server import limits
from sluice.server.errors import ContextOverflowError, invalid
from sluice.server.inputs import UNLIMITED, Conversation, GenerateInput, Json, Prompts
from sluice.server.protocols.content import without_billing_line
from sluice.server.settings import Settings
from sluice.text.capabilities import Effort
from sluice.text.grammar.constraints import JsonAnswer, ToolCalls, constraint_for
from sluice.text.grammar.matcher import Grammar
from sluice.text.parser import ChatParser, PlainParser
from sluice.text.processor import TextProcessor
from sluice.text.prompt import ChatPrompt

_BAN = -100.0  # as a logit bias

# What an effort means to a template that has no `reasoning_effort` of its own.
_EFFORT_BUDGETS: Mapping[Effort, int] = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": UNLIMITED,
    "max": UNLIMITED,
}


@dataclass
class EngineInputs:
    """The sequences of one request: `n` for each of its prompts in turn."""

    n: int
    requests: list[_core.Request] = field(default_factory=list)
    processors: list[OutputProcessor] = field(default_factory=list)
    prompts: list[Sequence[int]] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)  # empty without echo


class InputProcessor:
    def __init__(self, engine: _core.Engine, text: TextProcessor, settings: Settings) -> None:
        self._text = text
        self._settings = settings
        self._vocab_size = engine.vocab_size()
        self._max_model_len = engine.max_model_len()
        self._eos_tokens = [token for token in text.eos_token_ids if token < self._vocab_size]

        self._unseeded_requests = itertools.count()

    def process(self, request: GenerateInput, api_key: str = "") -> EngineInputs:
        sampling = {
            "max_tokens": request.default_max_tokens,
            **self._settings.sampling,
            **request.sampling,
            "logit_bias": request.logit_bias,
        }
        # The server's seed makes a run repeatable, not every reply the same.
        if "seed" in sampling and "seed" not in request.sampling:
            sampling["seed"] = _hash([sampling["seed"], "request", next(self._unseeded_requests)])
        salt = _hash([api_key, request.cache_salt])
        if isinstance(request.source, Conversation):
            inputs = self._chat_inputs(request, request.source, sampling, salt)
        else:
            inputs = self._plain_inputs(request, request.source, sampling)
        for sequence in inputs.requests:
            sequence.cache_salt, sequence.priority = salt, request.priority
            sequence.interactive = self._settings.interactive
        for processor, prompt in zip(inputs.processors, inputs.prompts, strict=True):
            processor.stop_tokens = sampling.get("stop_token_ids", ())
            processor.min_tokens = sampling.get("min_tokens", 0)
            processor.include_stop = request.include_stop
            if (left := self._max_model_len - len(prompt)) != sampling["max_tokens"]:
                processor.tokens_left = left
        return inputs

    def chat_prompt(self, conversation: Conversation, *, must_fit: bool = False) -> ChatPrompt:
        name = conversation.field_name
        self._check_size(_characters([conversation.messages, conversation.tools]), name)
        messages = list(conversation.messages)
        if messages[0].get("role") == "system":
            messages[0] = messages[0] | {
                "content": without_billing_line(messages[0].get("content"))
            }
        return self._text.chat_prompt(
            messages,
            _offered_tools(conversation),
            self._variables(conversation),
            continue_final_message=conversation.continues,
            check_length=partial(self._check_length, name) if must_fit else None,
        )

    def check_tokens(self, tokens: Sequence[int], name: str) -> None:
        if (highest := max(tokens, default=0)) >= self._vocab_size:
            last = self._vocab_size - 1
            raise invalid(name, f"token id {highest} is outside the vocabulary, 0 to {last}")

    def _variables(self, conversation: Conversation) -> Json:
        variables = dict(self._settings.template_variables)
        thinks = conversation.thinks_by_default
        if conversation.effort and self._text.efforts:
            variables["reasoning_effort"] = conversation.effort
            thinks = conversation.effort != "none"  # a template heeds its effort only then
        if thinks is not None:
            variables.setdefault("enable_thinking", thinks)
        return variables | conversation.variables

    def _thinking_budget(self, conversation: Conversation) -> int | None:
        budget = conversation.thinking_budget
        if budget is None and conversation.effort:
            is_the_templates = self._text.efforts and conversation.effort != "none"
            budget = None if is_the_templates else _EFFORT_BUDGETS[conversation.effort]
        budget = self._settings.thinking_budget if budget is None else budget
        return budget and min(budget, self._max_model_len)

    def _chat_inputs(
        self, request: GenerateInput, conversation: Conversation, sampling: Json, salt: int
    ) -> EngineInputs:
        kept = self._kept_tokens(request, sampling)
        prompt = self.chat_prompt(conversation, must_fit=not kept)
        prompt = prompt.truncated(kept) if kept else prompt
        self._check_fits(len(prompt.token_ids), sampling, conversation.field_name)
        _check_total_tokens([prompt.token_ids], request)
        tokenizer = self._text.require_tokenizer()
        grammar = self._grammar(request, conversation, prompt)
        if grammar:
            conversation.ignored += grammar.unenforced
            if prompt.prefill and not prompt.thinking_open and not grammar.triggers:
                raise invalid(
                    conversation.field_name, "a reply that must match a grammar cannot be begun"
                )
        biases = request.logit_bias
        opener = tokenizer.control_tokens.get(prompt.call_format.opener)
        if prompt.tools and conversation.tool_choice == "none" and opener is not None:
            biases = biases | {opener: _BAN}
        budget = self._thinking_budget(conversation)
        skipped = tokenizer.special_tokens if request.skip_special_tokens else self._eos_tokens
        images = self._text.load_images(prompt, salt)

        inputs = EngineInputs(request.n)
        for params in self._params(request, sampling | {"logit_bias": biases}):
            parser = ChatParser(
                tokenizer,
                prompt,
                stops=sampling.get("stop", ()),
                parse_calls=conversation.tool_choice != "none",
                skipped_tokens=skipped,
                thinking_budget=budget,
            )
            sequence = _core.Request(prompt.token_ids, params)
            sequence.images = images
            sequence.thinking = prompt.thinking(budget)
            if matcher := grammar.start() if grammar else None:
                matcher.constrain(sequence)
            inputs.requests.append(sequence)
            inputs.prompts.append(prompt.token_ids)
            inputs.processors.append(OutputProcessor(parser, matcher, conversation.parallel_calls))
        return inputs

    def _grammar(
        self, request: GenerateInput, conversation: Conversation, prompt: ChatPrompt
    ) -> Grammar | None:
        names = conversation.allowed_tools or list(prompt.tools)
        strict = prompt.strict_tools | (conversation.strict_tools & prompt.tools.keys())
        calls = ToolCalls(names, conversation.parallel_calls, strict)
        if conversation.tool_choice == "required":
            return self._text.grammar(prompt, calls)
        answer, asked = request.structured_outputs, conversation.answer
        if asked and answer:
            raise invalid("structured_outputs", f"it cannot go with {asked.field}")
        if asked:
            answer = JsonAnswer(asked.schema, asked.strict)
        constraint = constraint_for(answer, calls) if conversation.tool_choice == "auto" else answer
        try:
            return self._text.grammar(prompt, constraint) if constraint else None
        except RequestError as error:
            if asked is None:
                raise
            raise invalid(asked.field, str(error)) from None

    def _kept_tokens(self, request: GenerateInput, sampling: Json) -> int | None:
        """-1 leaves room for `max_tokens`, up to half of the context."""
        if request.kept_prompt_tokens != -1:
            return request.kept_prompt_tokens
        reply: int = min(sampling["max_tokens"] or 1, self._max_model_len // 2)
        return self._max_model_len - reply

    def _plain_inputs(
        self, request: GenerateInput, source: Prompts, sampling: Json
    ) -> EngineInputs:
        if len(source.items) * request.n > limits.SEQUENCES:
            raise invalid("prompt", f"prompts times n may be at most {limits.SEQUENCES}")
        self._check_size(_characters([p for p in source.items if isinstance(p, str)]), "prompt")
        stops = sampling.get("stop", ())
        tokenizer = self._text.require_tokenizer() if stops else self._text.tokenizer
        kept = self._kept_tokens(request, sampling)
        prompts = [self._encode(item, source, sampling, kept) for item in source.items]
        tokens = _check_total_tokens(prompts, request)

        each_params = self._params(request, sampling)
        scored = request.logprobs if source.echo else None
        if scored is not None and (count := tokens * (scored + 1)) > limits.PROMPT_LOGPROBS:
            limit = limits.PROMPT_LOGPROBS
            raise invalid("logprobs", f"the echo would have {count} of them; the most is {limit}")
        for params in each_params:
            params.prompt_logprobs = scored

        answer = request.structured_outputs
        grammar = self._text.grammar(ChatPrompt.plain(), answer) if answer else None

        inputs = EngineInputs(request.n)
        for item, prompt in zip(source.items, prompts, strict=True):
            if source.echo:
                inputs.echoes += [
                    item if isinstance(item, str) and not kept else self._echo(prompt)
                ] * request.n
            for params in each_params:
                inputs.requests.append(_core.Request(prompt, params))
                if matcher := grammar.start() if grammar else None:
                    matcher.constrain(inputs.requests[-1])
                inputs.prompts.append(prompt)
                parser = PlainParser(tokenizer, prompt, stops)
                inputs.processors.append(OutputProcessor(parser, matcher))
        return inputs

    def _encode(
        self, item: str | list[int], source: Prompts, sampling: Json, kept: int | None
    ) -> list[int]:
        if not item:
            raise invalid("prompt", "it is empty")
        if isinstance(item, str):
            tokenizer = self._text.require_tokenizer()
            if not kept:
                self._check_length("prompt", item)
            item = tokenizer.encode(item, add_special_tokens=source.add_special_tokens)
        item = item[-kept:] if kept else item
        self._check_fits(len(item), sampling, "prompt")
        self.check_tokens(item, "prompt")
        return item

    def _echo(self, tokens: list[int]) -> str:
        tokenizer = self._text.tokenizer
        return tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else ""

    def _params(self, request: GenerateInput, sampling: Json) -> list[_core.SamplingParams]:
        """Of each choice."""
        values = sampling | {"stop": None, "logprobs": request.logprobs}
        self.check_tokens(list(request.logit_bias), "logit_bias")
        self.check_tokens(sampling.get("stop_token_ids", ()), "stop_token_ids")
        if not sampling.get("ignore_eos"):
            values["stop_token_ids"] = [*sampling.get("stop_token_ids", ()), *self._eos_tokens]
        if sampling["max_tokens"]:
            values["max_tokens"] = min(sampling["max_tokens"], self._max_model_len)
        seeds = [choice_seed(sampling.get("seed"), index) for index in range(request.n)]
        return [fill(_core.SamplingParams(), values | {"seed": s}, RequestError) for s in seeds]

    def _check_fits(self, tokens: int, sampling: Json, name: str) -> None:
        if tokens + (sampling["max_tokens"] != 0) > self._max_model_len:
            raise ContextOverflowError(tokens, self._max_model_len, "tokens", name)

    def _check_length(self, name: str, text: str) -> None:
        if tokens := self._text.require_tokenizer().estimate_if_too_long(text, self._max_model_len):
            raise ContextOverflowError(tokens, self._max_model_len, "tokens", name)

    def _check_size(self, characters: int, name: str) -> None:
        """Refuses a text that no context could hold, before it is even rendered."""
        if characters >= limits.PROMPT_CHARACTERS:
            raise ContextOverflowError(characters, limits.PROMPT_CHARACTERS, "characters", name)


def _check_total_tokens(prompts: Sequence[Sequence[int]], request: GenerateInput) -> int:
    """Returns the tokens in the prompts of all sequences, each of which has its own copy."""
    tokens = sum(map(len, prompts)) * request.n
    if tokens > limits.BATCH_TOKENS:
        raise invalid("n", f"prompt tokens times n may be at most {limits.BATCH_TOKENS}")
    return tokens


def _hash(values: list[object]) -> int:
    """64 bits."""
    data = json.dumps(values).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        if value.get("type") in IMAGE_PARTS + VIDEO_PARTS and "field" in value:
            return 0
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _tool_name(tool: Json) -> str:
    """Empty for a malformed tool, which the text layer will refuse."""
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return ""


def _offered_tools(conversation: Conversation) -> list[Json] | None:
    """Where a grammar enforces the choice, the prompt stays as the cache has it."""
    tools, allowed = conversation.tools, conversation.allowed_tools
    if missing := set(allowed or ()) - set(map(_tool_name, tools)):
        raise invalid("tool_choice", f"tools has no function named {min(missing)!r}")
    if conversation.tool_choice == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but tools has no function")
    if conversation.tool_choice == "auto" and allowed is not None:
        return [tool for tool in tools if _tool_name(tool) in allowed]
    return tools or None
