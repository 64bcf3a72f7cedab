"""Command lines that were written for vLLM. No server is started."""

import os
import shlex
from types import SimpleNamespace

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from sluice import PlanError
from sluice.cli import app, vllm_catalog
from sluice.server import main

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def launch(monkeypatch):
    """What `sluice serve LINE` would start the server with."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "API_KEY" not in k})
    started = SimpleNamespace()

    def record(model, engine, settings, **rest):
        del engine["max_queued_requests"]
        vars(started).update(model=model, engine=engine, settings=settings, **rest)

    def run(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], standalone_mode=False)
        if result.exception:
            raise result.exception
        return started

    monkeypatch.setattr(main, "serve", record)
    return run


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ("--max_num_seqs 4", {"max_num_seqs": 4}),
        ("--max_num-seqs=4", {"max_num_seqs": 4}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-model-len=25.6k", {"max_model_len": 25_600}),
        ("--max-model-len 1M", {"max_model_len": 1 << 20}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--gpu-memory-util=.5", {"gpu_memory_utilization": 0.5}),
        ("--kv-cache-memory-bytes 2G", {"cache_memory": str(2 << 30)}),
        ("--revision v1.0 --tokenizer-revision v1.0 --tokenizer m", {"revision": "v1.0"}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no-disable-prefix-caching", {"enable_prefix_caching": True}),
        ("-dp 4 -ep -tp=1 -pp 1 -dpl 4", {"ep_size": 4, "tp_size": 1}),
        ("--tensor-parallel-size 2", {"tp_size": 2}),
        ("-tp 2 -dp 4", {"ep_size": 8, "tp_size": 2}),
        ("--data_parallel_size 2", {"ep_size": 2}),
        ("""--hf-overrides '{"a_b": {"c": 1}}'""", {"hf_overrides": {"a_b": {"c": 1}}}),
        (
            "--hf_overrides.text_config.size 1k --hf-overrides.text_config.kind=yarn "
            "--hf-overrides.names+ a,b --hf-overrides.names+=c",
            {"hf_overrides": {"text_config": {"size": 1000, "kind": "yarn"}, "names": [*"abc"]}},
        ),
        (
            """--rope-scaling '{"rope_type": "yarn", "factor": 4.0}'""",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        *(
            (flags, {"num_speculative_tokens": 2})
            for flags in [
                """--speculative_config '{"method": "mtp", "num_speculative_tokens": 2}'""",
                "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2",
                "-sc.method ngram -sc.prompt_lookup_max=4 -sc.num_speculative_tokens 2",
                "--spec-method mtp --spec-tokens 2",
            ]
        ),
        ("-O3 -O 2 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 --hf-token --no-enable-lora", {}),
    ],
)
def test_spellings(launch, flags, engine):
    for line in (f"m {flags}", f"{flags} --model m"):
        started = launch(line)
        assert (started.model, started.engine) == ("m", engine)


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b --api-key k l",
        "m --served_model_name=a --served-model-name b --api-key k --api-key l",
        "--served-model-name a b m --api-key k l",
        "--model=m --served-model a b --api_key k l",
        "--api-key k l --served-model-name a b --enforce-eager m",
        "--api-key k l --served-model-name a b -- m",
    ],
)
def test_several_values(launch, line):
    started = launch(line)
    assert started.model == "m"
    assert (started.settings.model_names, started.settings.api_keys) == ([*"ab"], [*"kl"])


def test_values_are_not_respelled(launch):
    settings = launch("m --stop --max_num_seqs --stop=a=b --stop -O3 --api-key -a_b.c").settings
    assert settings.sampling["stop"] == ["--max_num_seqs", "a=b", "-O3"]
    assert settings.api_keys == ["-a_b.c"]


def test_a_line_in_the_style_of_the_tutorials(launch):
    started = launch(
        """m --host 0.0.0.0 --port 8080 --data-parallel-size 2 --tensor-parallel-size 1 --seed 1024
        --enable-expert-parallel --quantization ascend --served-model-name qwen --trust-remote-code
        --distributed-executor-backend mp --async-scheduling --no-enable-chunked-prefill
        --mm-encoder-tp-mode data --load-format fastsafetensors --reasoning-parser qwen3
        --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}' --additional-config '{}'
        --speculative-config '{"method": "qwen3_5_mtp", "enforce_eager": true}'"""
    )
    assert (started.host, started.port) == ("0.0.0.0", 8080)
    assert started.engine == {
        "ep_size": 2,
        "tp_size": 1,
        "num_speculative_tokens": 1,
        "async_scheduling": True,
    }
    assert started.settings.sampling == {"seed": 1024}
    assert len(started.notes) == 7
    assert "--no-enable-chunked-prefill has no meaning here: prompts" in "".join(started.notes)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-pp 4", "--pipeline-parallel-size 4 is not supported.*--tp-size 4"),
        ("-pp 4 --kv_cache_dtype fp8", "--pipeline-parallel-size 4 .*\n--kv-cache-dtype fp8 "),
        ("-dp 4 --ep-size 2", "disagree"),
        ("-dp 4 -dpl 2", "--data-parallel-size-local.*mpirun"),
        ("--headless", "--headless.*mpirun"),
        ("-q fp8", "--quantize w8a8"),
        ("--dtype float16", "--dtype float16"),
        ("--load-format dummy", "--load-format dummy"),
        ("-sc.method eagle", "--num-speculative-tokens 1"),
        ("-sc.model other/draft", "no second model"),
        ("-sc.method mtp -sc.num_speculative_tokens many", "no integer"),
        ("--speculative-config []", "--speculative-config: .*JSON object"),
        ("--tokenizer other", "--tokenizer other"),
        ("--tool-call-parser mistral", "qwen3_coder"),
        ("--middleware my.Auth", "--middleware"),
        ("--lora-modules a=b c=d", "--lora-modules"),
        ("--uds /run/socket", "--uds"),
        ("--allowed-origins localhost:3000", "an origin like"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--ssl-certfile absent.pem", "cannot use --ssl-certfile absent.pem"),
        ("--api-key ''", "--api-key is empty"),
    ],
)
def test_refusals_name_the_flag(launch, flags, advice):
    with pytest.raises(PlanError, match=advice):
        launch(f"m {flags}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 1.5K", "1.5K"),
        ("--hf-overrides [1]", "JSON object"),
        ("--max-num 4", "--max-num-seqs"),
        ("--enforce-eager=no", "takes no value"),
        ("--block-size", "needs a value"),
        ("--max-modle-len 4", "No such option"),
    ],
)
def test_mistakes_cannot_be_parsed(flags, cause):
    result = CliRunner(env={"COLUMNS": "400"}).invoke(app, ["serve", "m", *flags.split()])
    assert (result.exit_code, cause in result.output) == (2, True)


def test_the_catalog_hides_none_of_the_servers_flags():
    own = get_command(app).commands["serve"].specs()
    assert not own.keys() & vllm_catalog.SPECS.keys()


def test_a_config_file(launch, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(
        "model: saved\nport: 1\nmax_model_len: 4K\nserved-model-name: [a, b]\napi-key: k\n"
        "enable-prefix-caching: false\ntrust-remote-code: true\nrevision: null\n"
        "speculative-config:\n  method: mtp\n  num_speculative_tokens: 3\n"
    )
    started = launch(f"--config {file}")
    assert (started.model, started.port, started.settings.model_names) == ("saved", 1, [*"ab"])
    assert started.engine == {
        "max_model_len": 4096,
        "enable_prefix_caching": False,
        "num_speculative_tokens": 3,
    }
    started = launch(f"m --port 2 --api-key l --config={file}")
    assert (started.model, started.port, started.settings.api_keys) == ("m", 2, ["l"])
    file.write_text("prot: 1")
    with pytest.raises(PlanError, match="no flag --prot"):
        launch(f"m --config {file}")


def test_generation_configs(launch, tmp_path):
    overrides = """'{"temperature": 0.5, "top_p": 0.1, "max_new_tokens": 9, "pad_token_id": 0}'"""
    started = launch(f"m --override-generation-config {overrides} --top-p 0.9")
    assert started.settings.sampling == {"temperature": 0.5, "top_p": 0.9, "max_tokens": 9}
    assert (started.settings.max_tokens_cap, "pad_token_id" in started.notes[0]) == (9, True)

    neutral = launch("m --generation-config vllm").settings.sampling
    assert [neutral[name] for name in ("temperature", "top_k", "top_p")] == [1, 0, 1]
    (tmp_path / "generation_config.json").write_text('{"top_k": 7, "bos_token_id": 1}')
    assert launch(f"m --generation-config {tmp_path}").settings.sampling == neutral | {"top_k": 7}


def test_a_template_is_a_file_or_its_text(launch, tmp_path):
    text = "{{ messages }}" * 500
    (tmp_path / "{own}.jinja").write_text(text)
    for given in (text, tmp_path / "{own}.jinja"):
        assert launch(f"m --chat-template '{given}'").chat_template == text


@pytest.mark.parametrize(
    "flags",
    [
        """--allowed-origins '["http://a.test", "https://b.test:8443"]'""",
        "--allowed-origins HTTP://a.test:80/ https://b.test:8443",
        "--allowed-origins http://a.test,https://b.test:8443",
    ],
)
def test_origins(launch, flags):
    origins = launch(f"m {flags}").settings.allowed_origins
    assert origins == ["http://a.test", "https://b.test:8443"]


@pytest.mark.parametrize("variable", ["SLUICE_API_KEY", "VLLM_API_KEY"])
def test_a_key_from_the_environment(launch, variable):
    os.environ[variable] = "my test phrase"
    assert launch("m").settings.api_keys == ["my test phrase"]
    assert launch("m --api-key own").settings.api_keys == ["own"]
    for empty in ("", " "):
        os.environ[variable] = empty
        with pytest.raises(PlanError, match=f"{variable} is empty"):
            launch("m")


def test_the_hubs_settings(launch):
    launch("m --download-dir /models --hf-token secret")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/models", "secret")
