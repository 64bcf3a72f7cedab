"""/v1/completions, /v1/models and the tokenizer's routes."""

import numpy as np
import pytest

from server.harness import MODEL
from server.samples import CHAT, COMPLETIONS, HELLO, request
from server.scripted import Finish, Output
from sluice import SamplingParams
from synthetic.configs import CONTEXT
from synthetic.text import END_OF_TURN, byte_level_tokenizer

GREEDY = {"model": MODEL, "temperature": 0}
ENDLESS = {"ignore_eos": True}


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("prompt", ["hello", [5, 6, 7], ["hello", "ab"], [[5], [6, 7]]], ids=str)
def test_gives_the_text_of_the_library(server, llm, prompt):
    results = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=16, **ENDLESS))
    expected = [result.outputs[0].text for result in results for _ in range(2)]
    fields = GREEDY | {"prompt": prompt, "n": 2, "extra_body": ENDLESS}  # 16 tokens by default

    whole = server.openai.completions.create(**fields)
    assert [choice.text for choice in whole.choices] == expected
    assert [choice.index for choice in whole.choices] == list(range(len(expected)))
    assert whole.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)

    # OpenAI's chunks also have a null finish_reason, which its type for them does not allow.
    lenient = server.openai.copy()
    lenient._strict_response_validation = False
    *chunks, last = lenient.completions.create(
        stream=True, stream_options={"include_usage": True}, **fields
    )
    texts = [""] * len(expected)
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_scoring(server, llm, stream):
    body = GREEDY | {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 0}
    answers = [server.post(COMPLETIONS, body | {"stream": stream}) for _ in ("cold", "cached")]
    cold, cached = ((a.events[0] if stream else a.json)["choices"][0] for a in answers)
    assert cold == cached
    assert (cold["text"], cold["finish_reason"]) == ("&'(", "length")
    logprobs = cold["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (list("&'("), [0, 1, 2])
    rows = log_softmax(llm.logits([5, 6, 7]))
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx([rows[0, 6], rows[1, 7]], abs=1e-5)


def test_likelihoods_as_lm_eval_reads_them(server, llm):
    context = list(range(40, 200))
    [greedy] = llm.generate(context, SamplingParams(temperature=0, max_tokens=4, **ENDLESS))
    prompts = [context + greedy.outputs[0].token_ids, [*context, 9, 9, 9]]
    body = GREEDY | {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1234}
    choices = server.post(COMPLETIONS, body).json["choices"]
    for choice, prompt, is_greedy in zip(choices, prompts, [True, False], strict=True):
        scores = choice["logprobs"]["token_logprobs"][len(context) : -1]
        tops = choice["logprobs"]["top_logprobs"][len(context) : -1]
        rows = log_softmax(llm.logits(prompt))
        expected = [rows[i - 1, prompt[i]] for i in range(len(context), len(prompt))]
        assert scores == pytest.approx(expected, abs=1e-5)
        assert (scores == [max(top.values()) for top in tops]) == is_greedy


def test_echo_without_logprobs(server):
    reply = server.openai.completions.create(prompt="hello", echo=True, max_tokens=0, **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].logprobs) == ("hello", None)
    assert reply.usage.completion_tokens == 0


def test_logprobs_are_the_same_streamed_and_whole(server):
    body = GREEDY | ENDLESS | {"prompt": "hello 中", "echo": True, "logprobs": 5, "max_tokens": 20}
    whole = server.post(COMPLETIONS, body).json["choices"][0]["logprobs"]
    events = server.post(COMPLETIONS, body | {"stream": True}).events
    pieces = [event["choices"][0]["logprobs"] for event in events]
    assert {name: [x for piece in pieces for x in piece[name]] for name in whole} == whole
    assert all(len(top) in (5, 6) for top in whole["top_logprobs"][1:])


def test_max_tokens_is_clamped_to_the_context(server):
    body = request(COMPLETIONS, [5] * (CONTEXT - 3), max_tokens=10**30, **ENDLESS)
    reply = server.post(COMPLETIONS, body).json
    assert reply["usage"]["total_tokens"] == CONTEXT
    assert reply["choices"][0]["finish_reason"] == "length"


def test_split_characters(scripted):
    vocabulary = byte_level_tokenizer().get_vocab()
    tokens = [vocabulary[byte] for byte in "ðŁ¦Ģÿa"]  # U+1F980 in four bytes, 0xFF, and a letter
    scripted.engine.script = [*(Output([t]) for t in tokens), Output([END_OF_TURN], Finish.STOP)]
    events = scripted.post(COMPLETIONS, request(COMPLETIONS, stream=True)).events
    assert [text for e in events if (text := e["choices"][0]["text"])] == ["🦀", "\ufffd", "a"]


def test_a_stop_string_cancels_the_rest(scripted):
    scripted.say("one\n\ntwo", Finish.NONE, chunk=100)
    reply = scripted.openai.completions.create(prompt="a", stop=["\n\n", "never"], **GREEDY)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one", "stop", "\n\n")
    assert reply.usage.completion_tokens == 4
    assert scripted.stream().cancelled


def test_models(server):
    [model] = server.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, CONTEXT)
    assert server.openai.models.retrieve(MODEL) == model
    [described] = server.anthropic.models.list()
    assert server.anthropic.models.retrieve(MODEL).id == described.id == MODEL
    assert server.get("/v1/models/other").status == 404


def test_tokenize_and_detokenize(server):
    text = "<|im_start|>hello 中文字 🦀"
    tokens = byte_level_tokenizer().encode(text).ids
    answer = server.post("/tokenize", {"prompt": text, "add_special_tokens": False}).json
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert server.post("/detokenize", {"tokens": tokens}).json == {"prompt": text}
    assert server.get("/tokenizer_info").json["eos_token"] == "<|im_end|>"

    [choice] = server.post(CHAT, request(CHAT, return_token_ids=True)).json["choices"]
    assert (
        server.post("/tokenize", {"messages": HELLO}).json["tokens"] == choice["prompt_token_ids"]
    )
