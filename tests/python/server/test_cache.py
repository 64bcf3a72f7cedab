"""The prefix cache and the same-bits guarantee, as a client sees them."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

from cache_sizes import cache_memory
from server.harness import eventually, serve

CHAT = "/v1/chat/completions"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
PATH = {"type": "object", "properties": {"path": {"enum": ["a.py", "b.py"]}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PATH}}]


def words(count, seed):
    return " ".join(random.Random(seed).choices(["the", "gate", "holds", "water", "and"], k=count))


def chat(server, messages, **fields):
    answer = server.post(CHAT, {"messages": messages, "max_tokens": 8} | fields)
    assert answer.status == 200, answer.text
    return answer.json


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_tokens(server, messages, **fields):
    return server.post("/tokenize", {"messages": messages} | fields).json["tokens"]


def shared_length(*token_lists):
    columns = zip(*token_lists, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


@pytest.fixture(scope="module")
def long_server(endless_model):
    with serve(endless_model, "--threads", 1, "--max-num-batched-tokens", 256) as server:
        yield server


@pytest.fixture(scope="module", params=["own", "qwen3_5_think", "qwen3"])
def agent_server(request, endless_model):
    if request.param == "own":
        yield request.getfixturevalue("long_server")
        return
    templates = request.getfixturevalue("test_data") / "published/chat_templates"
    template = templates / f"{request.param}.jinja"
    with serve(endless_model, "--threads", 1, "--chat-template", template) as server:
        yield server


@pytest.mark.parametrize("thinks", [True, False])
def test_each_turn_of_an_agent_computes_only_what_changed(agent_server, thinks):
    fields = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinks}}
    messages = [{"role": "system", "content": words(60, thinks)}]
    previous, rewrites = [], 0
    for turn in range(20):
        if turn % 5 == 0:
            messages.append({"role": "user", "content": words(20, turn)})
        tokens = prompt_tokens(agent_server, messages, **fields)
        unchanged = shared_length(tokens, previous)
        reply = chat(agent_server, messages, **fields)
        assert reply["usage"]["prompt_tokens"] == len(tokens)
        assert cached(reply) >= unchanged - 16, turn
        rewrites += unchanged < len(previous) - 100
        previous = tokens

        said = {"role": "assistant", "reasoning_content": words(30, turn) if thinks else None}
        if turn % 5 == 4:
            messages.append(said | {"content": words(10, turn)})
            continue
        call = {"name": "read", "arguments": '{"path": "a.py"}'}
        messages.append(said | {"tool_calls": [{"id": "1", "type": "function", "function": call}]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": words(25, turn)})
    assert rewrites == 3 or not thinks  # each new query dropped the thinking since the last


def test_a_reply_that_comes_back_is_not_computed_again(long_server):
    messages = [{"role": "user", "content": words(10, "call")}]
    fields = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    first = chat(
        long_server,
        messages,
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=500,
        temperature=0,
        **fields,
    )
    said = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "done"}
    second = chat(long_server, [*messages, said, result], **fields)
    assert cached(second) == first["usage"]["total_tokens"] - 1


def test_questions_share_a_system_prompt(long_server):
    system = {"role": "system", "content": words(70, "shared")}
    chats = [[system, {"role": "user", "content": words(200, seed)}] for seed in range(3)]
    shared = shared_length(*(prompt_tokens(long_server, messages) for messages in chats))
    first, *later = [cached(chat(long_server, messages)) for messages in chats]
    assert first < 20
    assert all(shared - 16 <= count <= shared for count in later)


def test_the_log_says_where_a_prompt_left_the_cache(long_server):
    texts = [words(40, seed) for seed in "xyz"]
    roles = ["system", "user", "assistant", "user"]
    before, after = (
        [{"role": r, "content": text} for r, text in zip(roles, [*texts, "Go on"], strict=True)]
        for texts in (texts, [texts[0], texts[1][:90] + "!" + texts[1][90:], texts[2]])
    )
    chat(long_server, before)
    reply = chat(long_server, after)
    line = long_server.log_line(reply["id"])
    parted = shared_length(prompt_tokens(long_server, before), prompt_tokens(long_server, after))
    assert int(line["matched"]) == parted
    assert parted - 100 < int(line["cached"]) == cached(reply) < parted


def test_a_system_note_after_a_tool_result_keeps_the_prefix(long_server):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": ""}}
    messages = [{"role": "user", "content": words(40, "notes")}]
    reply = chat(long_server, messages, tools=TOOLS, **THINKING)
    for step in range(3):
        messages += [
            {"role": "assistant", "reasoning": words(9, step), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": words(9, step)},
            {"role": "system", "content": f"{3 - step} calls are left."},
        ]
        earlier, reply = reply, chat(long_server, messages, tools=TOOLS, **THINKING)
        assert cached(reply) >= earlier["usage"]["prompt_tokens"] - 16


def test_a_retry_resumes_where_the_client_left(long_server):
    body = {"prompt": random.Random(0).choices(range(200), k=60_000), "max_tokens": 1}
    start = long_server.metrics()["computed_tokens_total"]
    for attempt in range(2):
        before = long_server.metrics()
        connection = long_server.send("/v1/completions", body)
        goal = before["computed_tokens_total"] + 500
        eventually(lambda goal=goal: long_server.metrics()["computed_tokens_total"] > goal)
        connection.close()
        eventually(lambda: not long_server.metrics()["sequences_running"])
        after = long_server.metrics()
        resumed = after["cached_tokens_total"] - before["cached_tokens_total"]
        assert not attempt or resumed == before["computed_tokens_total"] - start
    assert after["computed_tokens_total"] - start < len(body["prompt"])


def probes():
    """Greedy and seeded, with all that carries state from token to token."""
    common = {"max_tokens": 90, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    seeded = {"seed": 5, "temperature": 1.2, "frequency_penalty": 0.3, "thinking_token_budget": 70}
    return [
        {"messages": [{"role": "user", "content": words(25, seed)}], **common, **fields}
        for seed, fields in enumerate([{"temperature": 0}, seeded | THINKING] * 2)
    ]


def choices(server, body):
    return chat(server, **body)["choices"]


@pytest.fixture(scope="module")
def cold_choices(model):
    with serve(model, "--threads", 1, "--no-enable-prefix-caching") as server:
        replies = [chat(server, **body) for body in probes() * 2]
    assert not any(map(cached, replies))
    return [reply["choices"] for reply in replies[: len(probes())]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_replies_are_the_same_cold_cached_preempted_and_in_a_crowd(model, cold_choices, ranks):
    limits = ["--max-num-batched-tokens", 37, "--max-num-seqs", 6]
    limits += ["--cache-memory", cache_memory(model, {"max_num_seqs": 6}, slots=9, pages=7)]
    with serve(model, "--threads", 1, "--ep-size", ranks, *limits) as server:
        for body, expected in zip(probes(), cold_choices, strict=True):
            first, again = chat(server, **body), chat(server, **body)
            assert first["choices"] == again["choices"] == expected
            assert cached(again) >= again["usage"]["prompt_tokens"] - 16

        crowd = [
            {"messages": [{"role": "user", "content": words(3 + i, -i)}], "max_tokens": 60}
            for i in range(32)
        ]
        bodies = [body for i in range(4) for body in [*crowd[i::4], *probes()]]
        with ThreadPoolExecutor(len(bodies)) as clients:
            replies = list(clients.map(lambda body: choices(server, body), bodies))
        for body, reply in zip(bodies, replies, strict=True):
            assert body in crowd or reply == cold_choices[probes().index(body)]
        assert server.metrics()["preemptions_total"] > 0


def test_salts_and_keys_share_no_prefix(model):
    body = {"messages": [{"role": "user", "content": words(40, 9)}], "max_tokens": 1}
    turns = [("one", "a"), ("one", "a"), ("one", "b"), ("one", None), ("two", "a"), ("two", None)]
    with serve(model, "--threads", 1, "--api-key", "one", "two") as server:
        answers = [server.post(CHAT, body | {"cache_salt": s}, {"x-api-key": k}) for k, s in turns]
        hits = [cached(answer.json) > 0 for answer in answers]
        assert hits == [False, True, False, False, False, False]
        assert server.log_line(answers[-1].json["id"])["matched"] == "0"
