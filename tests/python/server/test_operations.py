"""Running a server: flags, keys, the queue, health, metrics, the log and shutdown."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from server.harness import MODEL, PATIENCE_S, eventually, read_answer, serve
from server.samples import CHAT, COMPLETIONS, MESSAGES, ROUTES, request
from synthetic.configs import tiny_config
from test_mpi import MPIRUN, ON_THIS_HOST
from test_ranks import children

KEY = "open sesame"
ENDLESS = request(COMPLETIONS, max_tokens=10**6, ignore_eos=True)
VLLM_LINE = [
    *("-tp", 1, "--data-parallel-size", 2, "--enable-expert-parallel"),
    *(
        "--reasoning-parser",
        "qwen3",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "qwen3_coder",
    ),
    *("--language-model-only", "--trust-remote-code", "--enable-prefix-caching", "--dtype", "auto"),
    *("--default-chat-template-kwargs", '{"enable_thinking": false}', "--max_model_len", "100k"),
    *("--gpu-memory-utilization", 0.9, "--block-size", 128, "--generation-config", "vllm"),
    *("--override-generation-config.max_new_tokens", 2),
]


@pytest.fixture(scope="module")
def narrow(endless_model, tmp_path_factory):
    """One sequence runs and one waits. It also has a key, a template and defaults of its own."""
    template = tmp_path_factory.mktemp("template") / "own.jinja"
    template.write_text("{{ messages[0].content }}!{{ enable_thinking }}", encoding="utf-8-sig")
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 1, "--max-num-batched-tokens", 64]
    flags += ["--chat-template", template, "--no-thinking", "--served-model-name", "alias"]
    flags += ["--max-tokens", 3, "--ignore-eos", "--threads", 1]
    with serve(endless_model, *flags, api_key=KEY, env={"SLUICE_API_KEY": KEY}) as server:
        yield server


def wait_for(server, running, waiting=0):
    def reached():
        metrics = server.metrics()
        counts = metrics["sequences_running"], metrics["sequences_waiting"]
        return metrics if counts == (running, waiting) else None

    return eventually(reached)


def test_the_api_key(narrow):
    def status(path, body, **headers):
        return narrow.post(path, body, {"x-api-key": ""} | headers).status

    for path, body in [*((r, request(r)) for r in ROUTES), ("/v1/models", None), ("/tokenize", {})]:
        for wrong in ("", "Bearer", "Bearer open", "Bearer é", f"Basic {KEY}"):
            assert status(path, body, authorization=wrong) == 401
    assert status("/health", None) == status("/metrics", None) == 200
    assert narrow.openai.completions.create(**request(COMPLETIONS)).choices
    assert narrow.anthropic.messages.create(**request(MESSAGES)).usage
    assert KEY not in narrow.log


def test_names_template_and_defaults(narrow):
    assert [model.id for model in narrow.openai.models.list()] == [MODEL, "alias"]
    body = request(CHAT, "hi", max_tokens=None, model="alias", return_token_ids=True)
    reply = narrow.post(CHAT, body).json
    prompt = narrow.post("/detokenize", {"tokens": reply["choices"][0]["prompt_token_ids"]}).json
    assert (reply["model"], prompt["prompt"]) == ("alias", "hi!False")
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_leaving_cancels(narrow, stream):
    body = ENDLESS | {"stream": stream}
    with closing(narrow.send(COMPLETIONS, body)):
        wait_for(narrow, running=1)
        with closing(narrow.send(COMPLETIONS, body)):
            metrics = wait_for(narrow, running=1, waiting=1)
            assert metrics["vllm:num_requests_running"] == metrics["vllm:num_requests_waiting"] == 1
            share = metrics["kv_pages_used"] / metrics["kv_pages"]
            assert metrics["vllm:kv_cache_usage_perc"] == pytest.approx(share, abs=1e-3)
            for route in ROUTES:
                answer = narrow.post(route, request(route, stream=stream))
                assert (answer.status, answer.json["error"]["type"]) == (429, "rate_limit_error")
                assert int(answer.headers["retry-after"]) > 0
        wait_for(narrow, running=1)
    metrics = wait_for(narrow, running=0)
    assert metrics["kv_pages_used"] == metrics["state_slots_used"] == 0
    assert "POST /v1/completions 499" in narrow.log
    assert narrow.post(COMPLETIONS, request(COMPLETIONS, n=3)).status == 400  # it never could fit


def test_a_long_prefill_is_healthy_and_stops_when_the_client_leaves(narrow):
    length, before = 200_000, narrow.metrics()["computed_tokens_total"]
    with closing(narrow.send(COMPLETIONS, request(COMPLETIONS, [7] * length))):
        eventually(lambda: narrow.metrics()["computed_tokens_total"] > before + 200)
        assert narrow.get("/health").status == 200
    assert wait_for(narrow, running=0)["computed_tokens_total"] < before + length


def test_metrics_and_the_log_tell_of_a_request(server):
    secret = "a secret that is long enough to be worth a place in the cache " * 2
    body = request(CHAT, secret, max_tokens=5, ignore_eos=True)
    server.post(CHAT, body)
    before = server.metrics()
    reply = server.post(CHAT, body).json
    line, after = server.log_line(reply["id"]), server.metrics()
    prompt = reply["usage"]["prompt_tokens"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert len(secret) / 2 < cached <= int(line["matched"]) <= prompt
    told = [line[name] for name in ("status", "prompt", "cached", "output", "finish")]
    assert told == ["200", str(prompt), str(cached), "5", "length"]

    config = tiny_config()
    routed = config["num_hidden_layers"] * config["num_experts_per_tok"]
    computed = after["computed_tokens_total"] - before["computed_tokens_total"]
    expected = {
        "requests_total": 1,
        "prompt_tokens_total": prompt,
        "cached_tokens_total": cached,
        "generated_tokens_total": 5,
        "time_to_first_token_seconds_count": 1,
        "inter_token_seconds_count": 4,
        "request_seconds_count": 1,
        "expert_tokens_total": routed * computed,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected

    server.post(CHAT, request(CHAT, messages=[{"role": secret, "content": secret}]))
    server.get("/forged%0Aline")
    eventually(lambda: "GET /forged%0Aline 404" in server.log)
    assert "secret" not in server.log
    assert "Plan for limits: max_model_len=509" in server.log
    assert "Sampling, unless a request says otherwise: temperature=" in server.log


def test_vllms_metrics(server):
    def scrape():
        families = text_string_to_metric_families(server.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name.startswith("vllm:")]
        assert {(s.labels["model_name"], s.labels["engine"]) for s in samples} == {(MODEL, "0")}
        return {(s.name[5:], s.labels.get("finished_reason")): s for s in samples}

    body = request(COMPLETIONS, [11] * 100, max_tokens=5, ignore_eos=True)
    server.post(COMPLETIONS, body)
    before = scrape()
    usage = server.post(COMPLETIONS, body | {"n": 2}).json["usage"]
    after, own = scrape(), server.metrics()
    grown = {key: sample.value - before[key].value for key, sample in after.items()}
    expected = {
        "prompt_tokens_total": 200,
        "prefix_cache_queries_total": 200,
        "prefix_cache_hits_total": 2 * usage["prompt_tokens_details"]["cached_tokens"],
        "generation_tokens_total": 10,
        "request_prompt_tokens_sum": 200,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_n_sum": 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_count": 8,
        "num_requests_running": 0,
    }
    assert {name: grown[name, None] for name in expected} == expected
    assert [grown["request_success_total", why] for why in ("length", "stop")] == [2, 0]
    waits = ("time_to_first_token_seconds_sum", "request_decode_time_seconds_sum")
    total = grown["e2e_request_latency_seconds_sum", None]
    assert sum(grown[name, None] for name in waits) == pytest.approx(total)
    stages = [grown[f"request_{name}_time_seconds_sum", None] for name in ("queue", "inference")]
    assert 0 < min(stages) < sum(stages) <= total
    cache = after["cache_config_info", None].labels
    assert (cache["block_size"], int(cache["num_gpu_blocks"])) == ("64", own["kv_pages"])


def test_sigterm_lets_requests_finish(endless_model):
    flags = ["--threads", 1, "--ep-size", 2, "--max-num-seqs", 1, "--shutdown-timeout", 100]
    with serve(endless_model, *flags) as server:
        blockers = [server.send(COMPLETIONS, ENDLESS) for _ in range(2)]
        wait_for(server, running=2)
        accepted = server.send(CHAT, request(CHAT, ignore_eos=True))
        wait_for(server, running=2, waiting=1)
        for process in [*children(server.process.pid), server.process.pid]:  # as systemd does
            os.kill(process, signal.SIGTERM)
        eventually(lambda: server.get("/health").status == 503)
        refused = server.post(CHAT, request(CHAT))
        assert (refused.status, "retry-after" in refused.headers) == (503, True)
        for blocker in blockers:
            blocker.close()
        assert read_answer(accepted).json["usage"]["completion_tokens"] == 4
        assert server.process.wait(PATIENCE_S) == 0


def test_requests_that_outlast_the_shutdown_timeout_get_an_error(endless_model):
    with serve(endless_model, "--threads", 1, "--shutdown-timeout", 0.05) as server:
        whole = server.send(COMPLETIONS, ENDLESS)
        with closing(server.send(COMPLETIONS, ENDLESS | {"stream": True})) as connection:
            stream = connection.getresponse()
            wait_for(server, running=2)
            server.process.send_signal(signal.SIGINT)
            assert b"shut down before the reply was complete" in stream.read()
        assert read_answer(whole).status == 503
        assert server.process.wait(PATIENCE_S) == 0


def test_a_dead_rank_of_an_idle_server(endless_model):
    with serve(endless_model, *VLLM_LINE, "--threads", 1) as server:
        assert "--block-size has no meaning here: the plan lays out the cache" in server.log
        assert "otherwise: temperature=1.0 top_k=0 top_p=1.0 " in server.log
        capped = server.post(CHAT, request(CHAT, ignore_eos=True))
        assert (capped.json["usage"]["completion_tokens"], server.get("/health").status) == (2, 200)
        [worker] = children(server.process.pid)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: server.metrics()["rank_restarts_total"] == 1)
        eventually(lambda: server.get("/health").status == 200)
        assert server.post(CHAT, request(CHAT)).status == 200
        assert "rank 1 has died; starting a new worker" in server.log


def test_health_while_a_rank_is_replaced_and_after_that_has_failed(make_model):
    folder = make_model()
    with serve(folder, "-tp", 3, "--threads", 1) as server:
        dead, slow = children(server.process.pid)
        os.kill(slow, signal.SIGSTOP)  # the group cannot form again without it
        os.kill(dead, signal.SIGKILL)
        eventually(lambda: "has died; requests wait" in server.get("/health").text)
        assert (server.get("/health").status, server.metrics()["recovering"]) == (503, 1)
        (folder / "config.json").unlink()
        os.kill(slow, signal.SIGCONT)
        eventually(lambda: "10 times in a row" in server.get("/health").text)
        answer = server.post(CHAT, request(CHAT, stream=True))
        assert (answer.status, "config.json" in answer.text) == (503, True)
        assert server.metrics()["recovering"] == 0


def test_a_stopped_rank_is_a_stall(endless_model):
    with serve(endless_model, "--ep-size", 2, "--threads", 1, "--stall-timeout", 0.3) as server:
        [worker] = children(server.process.pid)
        with closing(server.send(COMPLETIONS, ENDLESS | {"stream": True})) as connection:
            connection.getresponse()
            os.kill(worker, signal.SIGSTOP)
            eventually(lambda: "one step has run" in server.get("/health").text)
            assert server.metrics()["step_seconds"] > 0.3
            os.kill(worker, signal.SIGCONT)
            eventually(lambda: server.get("/health").status == 200)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_under_mpirun_only_the_first_rank_listens(model, server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = request(COMPLETIONS, max_tokens=8, temperature=0)
    launcher = [*MPIRUN, *ON_THIS_HOST, "-n", 2]
    with serve(model, "--port", port, "--threads", 1, launcher=launcher) as spread:
        assert "ep_size=2" in spread.log
        one, two = (each.post(COMPLETIONS, body).json["choices"] for each in (server, spread))
        assert one == two


def test_a_taken_port_is_reported_before_the_model_is_read(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cli("serve", "no-such-model", "--port", port)
    assert (result.returncode, f"cannot listen on 127.0.0.1 port {port}" in result.stderr) == (
        1,
        True,
    )


def test_a_foreign_launcher_is_reported_before_the_model_is_read(cli):
    result = cli("serve", "no-such-model", "--port", 0, env={"PMI_SIZE": "2", "PMI_RANK": "1"})
    assert (result.returncode, "PMI_SIZE=2" in result.stderr) == (1, True)


def test_vllms_generation_config_leaves_the_checkpoints_out(make_model):
    folder = make_model()
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 3}')
    with serve(folder, "--threads", 1, "--generation-config", "vllm") as server:
        body = request(CHAT, max_tokens=None, ignore_eos=True)
        one, other = (server.post(CHAT, body).json for _ in range(2))
        assert one["usage"]["completion_tokens"] > 3
        assert one["choices"] != other["choices"]


def test_other_commands_do_not_load_the_servers_packages():
    program = "import sys, sluice.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "sluice.cli.serve" in loaded
    assert not {"fastapi", "uvicorn", "pydantic", "llguidance", "prometheus_client"} & set(loaded)
