"""vLLM's further fields and routes, and the commands that call a server."""

import json
import re

import jsonschema
import pytest

from server.harness import eventually, serve
from sluice import SamplingParams

HELLO = [{"role": "user", "content": "hello"}]
QUIET = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": QUIET}),
        ("/v1/completions", {"prompt": "hello"}),
        ("/v1/responses", {"input": "hello", "chat_template_kwargs": QUIET}),
        ("/v1/messages", {"messages": HELLO}),
    ],
)
def test_every_route_takes_structured_outputs(server, route, body):
    fields = {"structured_outputs": {"regex": "Q[0-9]{3}Z"}, "max_tokens": 16, "priority": -1}
    answer = server.post(route, body | fields)
    assert re.search(r'"(text|content)":"Q\d{3}Z"', answer.text)
    assert answer.ignored == [""]


def test_the_server_and_the_library_agree(server, llm):
    fields = {"n": 3, "seed": 4, "temperature": 1, "min_tokens": 5, "max_tokens": 30, "stop": ["a"]}
    choices = server.post("/v1/completions", {"prompt": "hello", **fields}).json["choices"]
    [result] = llm.generate("hello", SamplingParams(**fields))
    assert [choice["text"] for choice in choices] == [output.text for output in result.outputs]


def test_a_prompt_can_be_cut_to_its_end(server):
    def prompt_of(route, **body):
        answer = server.post(route, {"max_tokens": 9, "return_token_ids": True, **body})
        return answer.json["choices"][0]["prompt_token_ids"]

    tokens = [index % 250 for index in range(900)]
    assert prompt_of("/v1/completions", prompt=tokens, truncate_prompt_tokens=7) == tokens[-7:]
    assert prompt_of("/v1/completions", prompt=tokens, truncate_prompt_tokens=-1) == tokens[-500:]
    whole = prompt_of("/v1/chat/completions", messages=HELLO)
    assert prompt_of("/v1/chat/completions", messages=HELLO, truncate_prompt_tokens=5) == whole[-5:]


def test_version_and_openapi(server, cli):
    assert cli("--version").stdout == f"sluice {server.get('/version').json['version']}\n"
    document = server.get("/openapi.json").json
    assert {"/health", "/version", "/v1/models", "/v1/messages"} <= document["paths"].keys()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    schema = document | body["content"]["application/json"]["schema"]
    jsonschema.validate({"messages": HELLO, "n": 2}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"messages": HELLO, "n": 0}, schema)


@pytest.mark.parametrize(
    ("route", "given", "shown"),
    [
        ("/v1/messages", "job/7:a=b", "job/7:a=b"),
        ("/v1/chat/completions", "a b\t\x9b", "a%20b%09%9B"),
    ],
)
def test_a_callers_id_is_echoed_and_logged(server, route, given, shown):
    headers = {"x-request-id": given}
    answer = server.post(route, {"messages": HELLO, "max_tokens": 1}, headers)
    assert (
        answer.headers["x-request-id"] == server.log_line(answer.json["id"])["request_id"] == shown
    )
    assert server.post(route, {}, headers).headers["x-request-id"] == shown


def test_a_higher_log_level_leaves_requests_out(model):
    with serve(model, "--log-level", "WARNING") as server:
        assert server.post("/v1/completions", {"prompt": "a"}).status == 200
        eventually(lambda: server.metrics().get("requests_total"))
        assert "POST" not in server.log


def test_chat_talks_to_a_server(server, cli, llm):
    flags = ["--url", f"{server.url}/v1/", "--temperature", 0, "--max-tokens", 8, "--no-thinking"]
    result = cli("chat", *flags, stdin="hello\nagain\n", env={"no_proxy": "*"})
    params, chat = SamplingParams(temperature=0, max_tokens=8), list(HELLO)
    for _ in range(2):
        [reply] = llm.chat(chat, params, chat_template_kwargs=QUIET)
        chat += [
            {"role": "assistant", "content": reply.outputs[0].content},
            {"role": "user", "content": "again"},
        ]
    assert result.stdout == f"{chat[1]['content']}\n{chat[3]['content']}\n"
    refused = cli("chat", "hi", "--model", "other", *flags, env={"no_proxy": "*"})
    assert "status 404: The model 'other' does not exist" in refused.stderr


@pytest.mark.parametrize(("dataset", "requests"), [("random", 5), ("agent", 15)])
def test_bench_serve_counts_what_the_server_counts(server, cli, dataset, requests):
    flags = f"--dataset-name {dataset} --num-prompts 5 --turns 3 --input-len 30 --output-len 7"
    flags += (
        f" --prefix-len 40 --max-concurrency 2 --request-rate 500 --base-url {server.url} --json"
    )
    before = server.metrics()
    result = json.loads(cli("bench", "serve", *flags.split(), env={"no_proxy": "*"}).stdout)
    after = server.metrics()
    counted = {name: after[name] - before.get(name, 0) for name in after}
    assert (result["completed"], result["total_output_tokens"]) == (requests, 7 * requests)
    assert counted["queue_seconds_count"] == requests + 1  # with the trial
    assert counted["inter_token_seconds_count"] == 6 * requests
    assert counted["cached_tokens_total"] == result["total_cached_tokens"] > 0
    assert 0 < result["median_ttft_ms"] <= result["p99_ttft_ms"] <= result["p99_e2el_ms"]
