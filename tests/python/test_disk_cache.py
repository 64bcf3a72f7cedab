"""The prefix cache's tier on disk."""

import os
import random
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accuracy import random_tokens
from server.harness import MODEL, eventually, serve
from sluice import LLM, PlanError, SamplingParams
from stand_in import Machine
from synthetic.configs import tiny_config
from synthetic.vision import picture, write_vision_model
from synthetic.weights import draft_head_tensors, random_tensors
from test_vision import user

LONG = {"max_position_embeddings": 2048}
CONFIG = tiny_config(
    num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], **LONG
)
PROMPT = random_tokens(700)
SAMPLED = SamplingParams(temperature=2, seed=1, max_tokens=6, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def folder(make_model):
    return make_model(CONFIG)


def run(model, prompt=PROMPT, **options):
    """The reply of a new engine, and how much of the prompt it did not compute."""
    with LLM(model, **{"threads": 1} | options) as llm:
        [result] = llm.generate([prompt], SAMPLED)
    return result.outputs, result.num_cached_tokens


def entries(cache):
    return sorted((cache / "sluice-cache-v1").iterdir())


@pytest.mark.parametrize(
    ("model_type", "options", "resumed"),
    [
        ("qwen3_5_moe", {"num_speculative_tokens": 0}, 699),
        ("qwen3_5_moe", {}, 698),  # the MTP head's keys depend on the next token
        ("qwen3_5_moe", {"ep_size": 4, "tp_size": 2}, 698),
        ("qwen4_exp", {"tp_size": 3}, 698),
        ("llama", {}, 640),
    ],
)
def test_a_restart_resumes_with_the_same_bits(make_model, tmp_path, model_type, options, resumed):
    config = tiny_config(model_type, **LONG)
    head = draft_head_tensors(config) if model_type != "llama" else {}
    model = make_model(config, tensors=random_tensors(config) | head)
    cold, cached = run(model, cache_dir=tmp_path, **options)
    assert cached == 0
    assert run(model, cache_dir=tmp_path, **options) == (cold, resumed)
    longer = PROMPT + random_tokens(300)
    assert run(model, longer, cache_dir=tmp_path, **options) == (run(model, longer)[0], resumed)
    assert run(model, longer, cache_dir=tmp_path, **options)[1] > 950


@pytest.mark.parametrize("length", [257, 320, 321, 322])
def test_a_prefix_may_end_anywhere_in_a_page(folder, tmp_path, length):
    cold, _ = run(folder, PROMPT[:length], cache_dir=tmp_path)
    assert run(folder, PROMPT[:length], cache_dir=tmp_path) == (cold, length - 1)


def test_other_threads_batches_and_expert_ranks_share_it(folder, tmp_path):
    cold, _ = run(folder, cache_dir=tmp_path)
    options = {"threads": 2, "max_num_batched_tokens": 50, "ep_size": 2, "expert_memory": "500KB"}
    assert run(folder, cache_dir=tmp_path, **options) == (cold, 699)


def test_what_memory_evicts_comes_back(folder, tmp_path):
    prompts = [random_tokens(700, seed) for seed in range(4)]
    with LLM(folder, cache_dir=tmp_path, max_model_len=768, max_num_seqs=2) as llm:
        first = [llm.generate([prompt], SAMPLED)[0] for prompt in prompts]
        eventually(lambda: sum(file.suffix == "" for file in entries(tmp_path)) == 44)
        again = llm.generate(prompts * 2, SAMPLED)
        assert [result.outputs for result in again] == [result.outputs for result in first] * 2
        assert {result.num_cached_tokens for result in again} == {699}
        assert llm._engine.stats().restored_tokens >= 2 * 699
        eventually(lambda: llm._engine.stats().used_pages == llm._engine.stats().used_slots == 0)


def test_another_model_or_precision_takes_nothing(make_model, tmp_path, monkeypatch):
    model = make_model(CONFIG)
    run(model, cache_dir=tmp_path)
    for options in (
        {"quantize": "w8a8"},
        {"dispatch_dtype": "fp8"},
        {"tp_size": 2},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
    ):
        assert run(model, cache_dir=tmp_path, **options)[1] == 0, options
    with monkeypatch.context() as patch:
        patch.setenv("SLUICE_CPU_ISA", "portable")
        assert run(model, cache_dir=tmp_path)[1] == 0
    assert run(model, cache_dir=tmp_path)[1] == 699

    # A fine-tune that differs in one value, in the place of the first.
    tensors = random_tensors(CONFIG)
    tensors["model.layers.0.mlp.experts.5.up_proj.weight"][9, 9] = 1
    shutil.copyfile(
        make_model(CONFIG, tensors=tensors) / "model.safetensors", model / "model.safetensors"
    )
    assert run(model, cache_dir=tmp_path)[1] == 0


def test_images_are_known_by_their_pixels(tmp_path):
    model = write_vision_model(tmp_path, **LONG)

    def ask(image):
        with LLM(model, cache_dir=tmp_path / "cache") as llm:
            [result] = llm.chat(user(image, "what is it? " * 10), SAMPLED)
            return result.outputs, result.num_cached_tokens > 0, llm._engine.stats().encoded_images

    cold, _, _ = ask(picture(128, 128))
    assert ask(picture(128, 128)) == (cold, True, 0)
    assert ask(picture(128, 128, seed=1))[1:] == (False, 1)


def test_only_the_owner_can_read_it(folder, tmp_path):
    (tmp_path / "sluice-cache-v1").mkdir(mode=0o777)
    run(folder, cache_dir=tmp_path)
    assert stat.S_IMODE((tmp_path / "sluice-cache-v1").stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in entries(tmp_path)} == {0o600}


def test_it_keeps_to_its_size_and_evicts_the_least_recently_used(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("not an entry")
    prompts = [random_tokens(700, seed) for seed in range(3)]
    run(folder, prompts[0], cache_dir=tmp_path)
    size = int(2.5 * sum(file.stat().st_size for file in entries(tmp_path)))
    options = {"cache_dir": tmp_path, "cache_dir_size": str(size)}
    for prompt in (prompts[1], prompts[0], prompts[2]):
        run(folder, prompt, **options)
        assert sum(file.stat().st_size for file in entries(tmp_path)) <= size
    assert [run(folder, prompts[index], **options)[1] for index in (0, 2, 1)] == [699, 699, 0]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("harm", ["flip", "truncate", "swap", "delete", "pipe"])
def test_a_damaged_entry_is_computed_and_written_again(folder, tmp_path, harm):
    cold, _ = run(folder, cache_dir=tmp_path)
    pages = [file for file in entries(tmp_path) if "-" not in file.name]
    [snapshot] = set(entries(tmp_path)) - set(pages)
    for victim in (pages[3], snapshot):
        contents = bytearray(victim.read_bytes())
        contents[len(contents) // 2] ^= 1
        written = {"flip": contents, "truncate": contents[:-9], "swap": pages[4].read_bytes()}
        victim.unlink()
        if harm in written:
            victim.write_bytes(written[harm])
        elif harm == "pipe":
            os.mkfifo(victim)
        assert run(folder, cache_dir=tmp_path) == (cold, 0)
        assert run(folder, cache_dir=tmp_path) == (cold, 699)


def complete(server, prompt, key="none"):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 4, "seed": 1, "logprobs": 2}
    reply = server.post("/v1/completions", body | {"temperature": 2}, {"x-api-key": key}).json
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_another_api_key_takes_nothing(folder, tmp_path):
    flags = ("--cache-dir", tmp_path, "--api-key", "one", "two")
    with serve(folder, *flags) as server:
        cold, _ = complete(server, PROMPT, "one")
        server.process.terminate()
        server.process.wait()
    with serve(folder, *flags, api_key="one") as server:
        assert complete(server, PROMPT, "two") == (cold, 0)
        assert complete(server, PROMPT, "one") == (cold, 699)
        assert server.metrics()["restored_tokens_total"] == 699


def test_a_disk_that_takes_nothing_costs_only_time(folder, tmp_path):
    with serve(folder, "--cache-dir", tmp_path, launcher=("prlimit", "--fsize=9000")) as server:
        assert complete(server, PROMPT)[0] == complete(server, PROMPT)[0]
        eventually(lambda: "cannot write to cache_dir" in server.log)
    assert entries(tmp_path) == []


def test_two_servers_that_are_killed_as_they_write_change_no_reply(folder, tmp_path):
    choices = random.Random(0)
    prompts = [random_tokens(300, index % 2) + random_tokens(300, index) for index in range(16)]
    with serve(folder) as server:
        cold = [complete(server, prompt)[0] for prompt in prompts]
    resumed = 0
    for first in range(0, len(prompts), 4):
        flags = ("--cache-dir", tmp_path, "--threads", 1)
        with (
            serve(folder, *flags) as one,
            serve(folder, *flags) as two,
            ThreadPoolExecutor(8) as pool,
        ):
            for index in range(first):
                reply, cached = complete((one, two)[index % 2], prompts[index])
                assert reply == cold[index]
                resumed += cached > 500
            before = len(entries(tmp_path))
            for prompt in prompts[first : first + 4]:
                for server in (one, two):
                    pool.submit(complete, server, prompt)
            eventually(lambda before=before: len(entries(tmp_path)) > before)
            for server in (one, two):
                time.sleep(choices.uniform(0, 0.02))
                server.process.kill()
        for victim in choices.sample(entries(tmp_path), 2):
            contents = victim.read_bytes()
            cut = choices.randrange(len(contents) + 1)
            victim.write_bytes(contents[:cut] + choices.choice([b"", b"?" + contents[cut + 1 :]]))
    assert resumed > 0


def test_an_npu_resumes_too(folder, tmp_path, monkeypatch):
    machine, results = Machine(monkeypatch, tmp_path), []
    for _ in range(2):
        with machine.load(folder, cache_dir=tmp_path / "cache") as llm:
            results += llm.generate([PROMPT[:300]], SAMPLED)
    assert [result.num_cached_tokens for result in results] == [0, 299]
    cold, resumed = (
        [entry.logprob for entry in r.outputs[0].logprobs[0].values()] for r in results
    )
    np.testing.assert_allclose(resumed, cold, atol=0.08)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir_size": "lots"}, "cache_dir_size is"),
        ({"cache_dir": None, "cache_dir_size": "1GiB"}, "needs cache_dir"),
        ({"cache_dir": ""}, "cache_dir is empty"),
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"cache_dir": "/dev/null/cache"}, "cannot use cache_dir /dev/null/cache: Not a directory"),
    ],
)
def test_refusals(folder, tmp_path, options, message):
    with pytest.raises(PlanError, match=message):
        LLM(folder, **{"cache_dir": tmp_path} | options)
