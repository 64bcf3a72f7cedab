"""What `LLM` has in common with the server: several outputs, a least length, and grammars."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from sluice import LLM, RequestError, SamplingParams, StructuredOutputsParams, _core
from sluice.generation import MAX_WAIT
from synthetic.text import END_OF_TURN, THINK_END

HELLO = [{"role": "user", "content": "hello"}]
SAMPLED = SamplingParams(temperature=1, seed=3, max_tokens=60)
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 22]}},
    "required": ["n"],
    "additionalProperties": False,
}


def test_n_outputs_differ_and_the_first_does_not_depend_on_n(llm):
    results = llm.generate(["a", "b"], replace(SAMPLED, n=3))
    for result, alone in zip(results, llm.generate(["a", "b"], SAMPLED), strict=True):
        assert [output.index for output in result.outputs] == [0, 1, 2]
        assert len({output.text for output in result.outputs}) == 3
        assert result.outputs[:1] == alone.outputs


@pytest.mark.parametrize("drafts", [0, 3])
def test_no_stop_token_comes_before_min_tokens(make_model, drafts):
    eager = replace(SAMPLED, logit_bias={END_OF_TURN: 100, 5: 50})
    with LLM(make_model(), num_speculative_tokens=drafts) as llm:
        for least in (0, 1, 9):
            [output] = llm.generate([5] * 9, replace(eager, min_tokens=least))[0].outputs
            assert output.token_ids == [5] * least + [END_OF_TURN]


def test_no_stop_string_counts_before_min_tokens(llm):
    [letter] = llm.get_tokenizer().encode("x")
    params = replace(SAMPLED, logit_bias={letter: 100}, stop="x", min_tokens=4)
    assert llm.generate("a", params)[0].outputs[0].text == "xxxx"


def test_a_grammar_that_has_ended_outranks_min_tokens(llm):
    params = replace(SAMPLED, structured_outputs={"choice": ["ab"]}, min_tokens=20)
    [output] = llm.generate("a", params)[0].outputs
    assert (output.text, output.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]"}, r"[0-9]{3}/[a-c]"),
        ({"choice": ["yes", 'a "no"', "中"]}, 'yes|a "no"|中'),
        ({"grammar": 'root ::= "(" item ("," item)? ")"\nitem ::= [xy]'}, r"\([xy](,[xy])?\)"),
        ({"grammar": 'start: "go " WAY\nWAY: "up" | "down"'}, "go (up|down)"),
        ({"json": json.dumps(SCHEMA)}, r'\s*\{\s*"n"\s*:\s*(1|22)\s*\}'),
    ],
)
def test_structured_outputs(llm, fields, pattern):
    params = replace(
        SAMPLED, n=4, max_tokens=300, structured_outputs=StructuredOutputsParams(**fields)
    )
    for output in llm.generate("a", params)[0].outputs:
        assert re.fullmatch(pattern, output.text)
    for thinks in (False, True):
        variables = {"enable_thinking": thinks}
        [result] = llm.chat(
            HELLO, replace(params, thinking_token_budget=5), chat_template_kwargs=variables
        )
        for output in result.outputs:
            assert re.fullmatch(pattern, output.content)
            assert (THINK_END in output.token_ids[:7]) == thinks


def test_a_schema(llm):
    [result] = llm.chat(
        HELLO, replace(SAMPLED, max_tokens=300, structured_outputs={"json": SCHEMA})
    )
    jsonschema.validate(json.loads(result.outputs[0].content), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 0}, "n is 0"),
        ({"min_tokens": 61}, "min_tokens is 61"),
        ({"thinking_token_budget": 4}, "needs a chat"),
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": "a+"}, "exactly one of"),
        ({"structured_outputs": {"choice": []}}, "exactly one of"),
        ({"structured_outputs": {"json": "{"}}, "not a schema"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "cannot be enforced"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "cannot be enforced"),
        ({"structured_outputs": {"grammar": "no grammar at all"}}, "cannot be enforced"),
    ],
)
def test_bad_parameters_are_named(llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate("a", replace(SAMPLED, **fields))


def test_the_tokenizer_makes_the_prompts_that_run(llm):
    tokenizer, [result] = llm.get_tokenizer(), llm.chat(HELLO, SAMPLED)
    assert (
        tokenizer.apply_chat_template(HELLO, add_generation_prompt=True) == result.prompt_token_ids
    )
    assert tokenizer.decode(result.prompt_token_ids) == result.prompt
    assert tokenizer.apply_chat_template(HELLO, tokenize=False).endswith("hello<|im_end|>\n")


def test_the_lowest_priority_starts_first(model):
    params = _core.SamplingParams()
    params.max_tokens = 1
    requests = [_core.Request([token], params) for token in range(5)]
    for request, priority in zip(requests, [1, 0, -5, 7, 0], strict=True):
        request.priority = priority
    with LLM(model, max_num_seqs=1) as llm:
        stream, waits = llm._engine.submit(requests), {}
        while len(waits) < len(requests):
            waits |= {output.index: output.queue_seconds for output in stream.next(MAX_WAIT)}
    assert sorted(waits, key=waits.get) == [2, 1, 4, 0, 3]
